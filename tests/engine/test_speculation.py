"""Speculation changes how many ticks a sample takes, and nothing else."""

from itertools import cycle
from random import Random

import pytest
import torch

from loopserve import ConfigError, SamplingParams
from tests.checkpoints import OURO_RANDOM
from tests.driving import assert_same, finish, write_unchecked

PROMPTS = ["96+149-30=", "512+333+101-7=", "how many loops?!", "96+149+4="]
SETTINGS = [
    {"temperature": 0, "exit_threshold": 1.0},
    {"temperature": 0, "exit_threshold": 0.2},
    {"temperature": 1.3, "top_p": 0.9, "top_k": 9, "logprobs": 3, "n": 2},
    {"temperature": 0.7, "frequency_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {49: 2.0}},
    {"temperature": 0, "exit_trace": [4, 4, 1, 1, 4, 1, 2, 4, 1, 3], "logprobs": 1},
    {"temperature": 0, "stop": ["-3"], "exit_delay": 1, "exit_threshold": 0.2},
    {"temperature": 0, "stop_token_ids": [61], "exit_threshold": 1.0},
    {"temperature": 2.0, "max_tokens": 2, "max_loops": 3},
]


def speculating(make_llm, *arguments, widths=(4,), **options):
    llm = make_llm(*arguments, speculate=True, **options)
    llm.engine.scheduler.speculation.forced = cycle(widths)
    return llm


def assert_nothing_is_left(engine):
    stats = engine.stats()
    assert 0 < stats.guesses_accepted < stats.guesses_made
    assert stats.records_free + stats.records_cached == stats.records_total
    assert not engine.scheduler.kv.drafts.count


@pytest.mark.parametrize(("layout", "widths"), [("alias", (4,)), ("alias", (4, 2, 3, 4, 1, 4, 4)), ("copy", (3, 4, 4))])
def test_every_kind_of_request_gives_the_same_output(make_llm, device, layout, widths):
    params = [SamplingParams(**{"max_tokens": 14, "seed": 3} | change) for change in SETTINGS for _ in PROMPTS[1:]]
    prompts = PROMPTS[1:] * len(SETTINGS)
    plain = make_llm(device=device, speculate=False)
    llm = speculating(make_llm, device=device, widths=widths, kv_layout=layout)
    for output, wanted in zip(llm.generate(prompts, params), plain.generate(prompts, params), strict=True):
        assert_same(output, wanted, device)
        for sample, other in zip(output.outputs, wanted.outputs, strict=True):
            assert [list(top) for top in sample.logprobs or ()] == [list(top) for top in other.logprobs or ()]
            assert device != "cuda" or sample == other
    assert_nothing_is_left(llm.engine)
    assert llm.engine.stats().ticks_per_token < plain.engine.stats().ticks_per_token
    assert plain.engine.stats().guesses_made == 0


def test_the_demo_needs_at_most_2_6_ticks_for_a_token(make_llm, device):
    """Alone, at full depth, with the width that the engine chooses. Prompts and run-ahead count."""
    random, llm, tokens = Random(0), make_llm(device=device, speculate=True), 0
    for terms in (5, 6, 5, 6):
        numbers = [random.randrange(100, 1000) for _ in range(terms)]
        (output,) = llm.generate("+".join(map(str, numbers)) + "=", SamplingParams(temperature=0, exit_threshold=1.0))
        assert output.outputs[0].text.endswith(f"={sum(numbers)}")
        assert set(output.outputs[0].exit_depths) == {4}
        tokens += len(output.outputs[0].token_ids)
    stats = llm.engine.stats()
    assert stats.ticks / tokens <= 2.6
    assert stats.decoded_tokens == tokens - 4
    assert stats.eager_ticks == 0 or device == "cpu"


@pytest.mark.parametrize("mode", ["persist", "offload", "recompute"])
@pytest.mark.parametrize("keep_graphs", [True, False])
def test_a_suspend_inside_a_draft_window_loses_nothing(make_llm, make_gpu, gpu_name, mode, keep_graphs):
    params = [SamplingParams(**{"max_tokens": 20, "seed": 1, "ignore_eos": True} | change) for change in SETTINGS[:5]]
    pool = {"kv_cache_memory_bytes": 2**22}
    wanted = make_llm("demo", make_gpu(), speculate=False, **pool).generate([PROMPTS[1]] * 5, params)
    engine, done = speculating(make_llm, "demo", make_gpu(), **pool).engine, {}
    for index, settings in enumerate(params):
        engine.add_request(str(index), PROMPTS[1], settings)
    for _ in range(3):
        held = 0
        while held < 2:
            assert engine.has_unfinished_requests()
            done |= {output.request_id: output for output in engine.step() if output.finished}
            engine._wait_for_ticks()
            held = engine.scheduler.kv.drafts.count
        engine.suspend(mode, keep_graphs=keep_graphs)
        assert engine.scheduler.kv.drafts.count == (0 if mode == "recompute" else held)
        engine.resume()
        engine.audit()
    done |= finish(engine)
    for index, output in enumerate(wanted):
        assert_same(done[str(index)], output, gpu_name)
    assert_nothing_is_left(engine)


def test_an_abort_returns_the_draft_records_at_once(make_llm, device):
    engine = speculating(make_llm, device=device).engine
    engine.add_request("a", PROMPTS[1], SamplingParams(temperature=0, exit_threshold=1.0))
    while not (engine.scheduler.kv.drafts.count and engine.stats().guesses_accepted > 3):
        assert engine.has_unfinished_requests()
        engine.step()
    engine.abort_request("a")
    assert_nothing_is_left(engine)


def test_a_weight_update_drops_the_drafts_that_ran_under_the_old_weights(make_llm, device):
    engine = speculating(make_llm, device=device).engine
    for prompt in PROMPTS:
        engine.add_request(prompt, prompt, SamplingParams(temperature=0, exit_threshold=1.0, max_tokens=16))
    while engine.scheduler.kv.drafts.count < 2:
        assert engine.has_unfinished_requests()
        engine.step()
        engine._wait_for_ticks()
    engine.update_weights({"model.norm.weight": engine.worker.spec.stages[0].norm * 1.01})
    accepted, first = engine.stats().guesses_accepted, engine.scheduler.schedule()
    with engine.worker.platform.active():
        engine.executor.launch(first)
    engine._wait_for_ticks()
    assert (first.width, engine.scheduler.kv.drafts.count, engine.stats().guesses_accepted) == (1, 0, accepted)
    finish(engine)
    assert engine.stats().guesses_accepted > accepted


def test_drafts_give_way_in_a_small_pool(make_llm, device):
    params = SamplingParams(max_tokens=30, ignore_eos=True, seed=2, exit_threshold=1.0)
    wanted = make_llm(device=device, speculate=False).generate(PROMPTS, params)
    llm = speculating(make_llm, device=device, kv_cache_memory_bytes=330 * 2048)
    for output, reference in zip(llm.generate(PROMPTS, params), wanted, strict=True):
        assert_same(output, reference, device)
    assert llm.engine.stats().preemptions
    assert_nothing_is_left(llm.engine)


def test_logits_that_are_not_finite_after_a_rejected_draft_fail_nothing(make_llm):
    params = SamplingParams(temperature=0, max_tokens=10, exit_threshold=1.0, ignore_eos=True)
    llm = speculating(make_llm, OURO_RANDOM)
    (wanted,) = llm.generate([5, 6, 7], params)
    embedding = llm.engine.worker.spec.embedding.clone()
    used = {5, 6, 7, *wanted.outputs[0].token_ids}
    embedding[[token for token in range(len(embedding)) if token not in used]] = torch.nan
    write_unchecked(llm.engine, "model.embed_tokens.weight", embedding)
    llm.engine.add_request("a", [5, 6, 7], params)
    state, spoilt, last = llm.engine.worker.runner.state, False, None
    while llm.engine.has_unfinished_requests():
        last = (llm.engine.step() or [last])[0]
        spoilt |= bool(state.logits[: int(state.report.logit_rows)].isnan().any())
    assert spoilt
    assert_same(last, wanted)


@pytest.mark.parametrize(("family", "reason"), [("granite", "Mamba"), ("llama", "one loop")])
def test_a_model_that_cannot_speculate_refuses_or_runs_without(make_llm, model, reason):
    with pytest.raises(ConfigError, match=f"speculate cannot be turned on: .*{reason}"):
        make_llm(model, speculate=True)
    llm = make_llm(model, "simulated")
    llm.generate([5, 6, 7], SamplingParams(max_tokens=4, ignore_eos=True))
    assert (llm.engine.stats().guesses_made, llm.engine.stats().decoded_tokens) == (0, 3)


def test_the_default_speculates_on_a_gpu_only(make_llm, device):
    llm = make_llm(device=device)
    llm.generate(PROMPTS[0], SamplingParams(temperature=0))
    assert (llm.engine.stats().guesses_made > 0) == (device != "cpu")
