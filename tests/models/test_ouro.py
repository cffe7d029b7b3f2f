import pytest
import torch

from loopserve import SamplingParams
from tests.checkpoints import MODELS, OURO_RANDOM, expected, prompts_and_params
from tests.models.oracles import assert_matches


@pytest.mark.parametrize("together", [False, True], ids=["alone", "one batch"])
@pytest.mark.parametrize("name", MODELS)
def test_every_fixture_case(make_llm, device, name, together):
    cases = expected(name)["cases"]
    llm = make_llm(MODELS[name], device, max_num_batched_tokens=2048)
    prompts, params = prompts_and_params(cases)
    outputs = llm.generate(prompts, params) if together else [out for (out,) in map(llm.generate, prompts, params)]
    for output, case in zip(outputs, cases, strict=True):
        assert_matches(output, case)
    stats = llm.engine.stats()
    assert (stats.graph_replays, stats.eager_ticks) == ((0, stats.ticks) if device == "cpu" else (stats.ticks, 0))


def test_gate_and_logits_after_each_loop(make_llm, device):
    wanted = expected("ouro-random")["per_loop"]
    prompt = wanted["prompt_token_ids"]
    engine = make_llm(OURO_RANDOM, device, async_scheduling=False, enable_prefix_caching=False).engine
    state = engine.worker.runner.state
    for loops in range(1, 5):
        engine.add_request("a", prompt, SamplingParams(max_tokens=1, max_loops=loops))
        for _ in range(loops):
            engine.step()
        assert not engine.has_unfinished_requests()
        gate, logits = (
            torch.tensor(wanted["gate_logits"][loops - 1]),
            torch.tensor(wanted["last_position_logits"][loops - 1]),
        )
        torch.testing.assert_close(state.gate[: len(prompt)].cpu(), gate, atol=1e-3, rtol=0)
        torch.testing.assert_close(state.logits[0].cpu(), logits, atol=1e-3, rtol=0)


def test_a_saturated_gate_does_not_exit_at_threshold_one(make_llm, device):
    llm = make_llm("demo", device)
    llm.engine.update_weights({"model.early_exit_gate.bias": torch.tensor([1e4])})
    settings = [SamplingParams(max_tokens=4, ignore_eos=True, exit_threshold=value) for value in (1.0, 0.999)]
    off, on = llm.generate(["1+2=", "1+2="], settings)
    assert off.outputs[0].exit_depths == [4, 4, 4, 4]
    assert on.outputs[0].exit_depths == [4, 1, 1, 1]
