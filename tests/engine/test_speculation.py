"""Speculation changes how many ticks a sample takes, and nothing else."""

from random import Random

import pytest
import torch

from loopserve import ConfigError, SamplingParams
from loopserve.sampling_params import StructuredOutputsParams
from tests.checkpoints import OURO_RANDOM
from tests.driving import assert_same, finish, force_drafts, write_unchecked

PROMPTS = ["96+149-30=", "512+333+101-7=", "how many loops?!", "96+149+4="]
SETTINGS = [
    {"temperature": 0, "exit_threshold": 1.0},
    {"temperature": 0, "exit_threshold": 0.2},
    {"temperature": 1.3, "top_p": 0.9, "top_k": 9, "logprobs": 3, "n": 2},
    {"temperature": 0.7, "frequency_penalty": 1.5, "repetition_penalty": 1.3, "logit_bias": {49: 2.0}},
    {"temperature": 0, "exit_trace": [4, 4, 1, 1, 4, 1, 2, 4, 1, 3], "logprobs": 1},
    {"temperature": 0, "stop": ["-3"], "exit_delay": 1, "exit_threshold": 0.2},
    {"temperature": 0, "stop_token_ids": [61], "exit_threshold": 1.0},
    {"temperature": 0, "exit_rule": "entropy", "exit_threshold": 0.3},
    {"temperature": 2.0, "max_tokens": 2, "max_loops": 3},
]


def speculating(make_llm, *arguments, block=2, **options):
    return force_drafts(make_llm(*arguments, speculate=True, **options), block)


def has_drafts(engine):
    """Whether a slot holds records of several open positions."""
    return (engine.scheduler.kv.open._held.any(2).sum(1) > 1).any()


def assert_nothing_is_left(engine):
    stats = engine.stats()
    assert 0 < stats.guesses_accepted < stats.guesses_made
    assert stats.records_free + stats.records_cached == stats.records_total
    assert not engine.scheduler.kv.open


@pytest.mark.parametrize(("layout", "block"), [("alias", 1), ("alias", None), ("copy", 3)])
def test_every_kind_of_request_gives_the_same_output(make_llm, device, layout, block):
    params = [SamplingParams(**{"max_tokens": 14, "seed": 3} | change) for change in SETTINGS for _ in PROMPTS[1:]]
    prompts = PROMPTS[1:] * len(SETTINGS)
    plain = make_llm(device=device, speculate=False)
    llm = speculating(make_llm, device=device, block=block, kv_layout=layout)
    for output, wanted in zip(llm.generate(prompts, params), plain.generate(prompts, params), strict=True):
        assert_same(output, wanted, device)
        for sample, other in zip(output.outputs, wanted.outputs, strict=True):
            assert [list(top) for top in sample.logprobs or ()] == [list(top) for top in other.logprobs or ()]
            assert device != "cuda" or sample == other
    assert_nothing_is_left(llm.engine)
    assert block != 1 or llm.engine.stats().ticks_per_token < plain.engine.stats().ticks_per_token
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
        held = None
        while held is None:
            assert engine.has_unfinished_requests()
            done |= {output.request_id: output for output in engine.step() if output.finished}
            engine._wait_for_ticks()
            held = len(engine.scheduler.kv.open) if has_drafts(engine) else None
        engine.suspend(mode, keep_graphs=keep_graphs)
        assert len(engine.scheduler.kv.open) == (0 if mode == "recompute" else held)
        engine.resume()
        engine.audit()
    done |= finish(engine)
    for index, output in enumerate(wanted):
        assert_same(done[str(index)], output, gpu_name)
    assert_nothing_is_left(engine)


def test_an_abort_returns_the_draft_records_at_once(make_llm, device):
    engine = speculating(make_llm, device=device).engine
    engine.add_request("a", PROMPTS[1], SamplingParams(temperature=0, exit_threshold=1.0))
    while not (has_drafts(engine) and engine.stats().guesses_accepted > 3):
        assert engine.has_unfinished_requests()
        engine.step()
    engine.abort_request("a")
    assert_nothing_is_left(engine)


def test_a_weight_update_drops_the_drafts_that_ran_under_the_old_weights(make_llm, device):
    engine = speculating(make_llm, device=device).engine
    for prompt in PROMPTS:
        engine.add_request(prompt, prompt, SamplingParams(temperature=0, exit_threshold=1.0, max_tokens=16))
    while not has_drafts(engine):
        assert engine.has_unfinished_requests()
        engine.step()
        engine._wait_for_ticks()
    engine.update_weights({"model.norm.weight": engine.worker.spec.stages[0].norm * 1.01}, keep_kv=True)
    assert engine.scheduler.kv.open and not has_drafts(engine)
    before, first = engine.stats(), engine.scheduler.schedule()
    with engine.worker.platform.active():
        engine.executor.launch(first)
    engine._wait_for_ticks()
    assert first.drops_drafts and engine.stats().guesses_made == before.guesses_made
    accepted = engine.stats().guesses_accepted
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


def test_each_row_has_room_for_its_penalties_if_slots_outnumber_the_rows_for_drafts(make_llm, device, monkeypatch):
    monkeypatch.setattr("loopserve.planning.shapes.DRAFT_ROWS", 16)
    engine = speculating(make_llm, device=device, block=1, max_num_seqs=32).engine
    state, used = engine.worker.runner.state, set()
    engine.add_request("a", PROMPTS[0], SamplingParams(n=10, max_tokens=6, repetition_penalty=1.1, temperature=0))
    while engine.has_unfinished_requests():
        engine.step()
        engine.worker.platform.synchronize()
        used.update(state.rows.penalised_row[: int(state.counts.scheduled)].tolist())
    assert min(used) >= 0
    assert 32 + 16 <= max(used) < len(state.penalised_logits)


def test_logits_that_are_not_finite_after_a_rejected_draft_fail_nothing(make_llm, device):
    """The values of such a draft reach the earlier positions of its block, which then run again alone."""
    params = SamplingParams(temperature=0, max_tokens=10, exit_threshold=1.0, ignore_eos=True)
    llm = speculating(make_llm, OURO_RANDOM, device, block=3)
    (wanted,) = llm.generate([5, 6, 7], params)
    embedding = llm.engine.worker.spec.embedding.clone()
    used = {5, 6, 7, *wanted.outputs[0].token_ids}
    embedding[[token for token in range(len(embedding)) if token not in used]] = torch.nan
    write_unchecked(llm.engine, "model.embed_tokens.weight", embedding)
    llm.engine.add_request("a", [5, 6, 7], params)
    state, spoilt, repeated, last = llm.engine.worker.runner.state, False, False, None
    while llm.engine.has_unfinished_requests():
        last = (llm.engine.step() or [last])[0]
        spoilt |= bool(state.logits[: int(state.report.logit_rows)].isnan().any())
        repeated |= bool(state.slots.runs_alone[0])
    assert spoilt and repeated
    assert_same(last, wanted, device)


@pytest.mark.parametrize("family", ["llama", "qwen3", "hrm_text", "dory"])
def test_drafts_are_copied_from_the_context(make_llm, model, device):
    """The bias leaves two tokens, so the text soon repeats itself."""
    params = [
        SamplingParams(max_tokens=30, seed=seed, logit_bias={5: 40, 6: 38}, logprobs=1, ignore_eos=True, max_loops=1)
        for seed in range(3)
    ]
    prompts, llm = [[5, 5, 6, 5, 5, 5, 7]] * 3, make_llm(model, device, speculate=True)
    wanted = make_llm(model, device, speculate=False).generate(prompts, params)
    for output, reference in zip(llm.generate(prompts, params), wanted, strict=True):
        assert_same(output, reference, device)
    assert llm.engine.stats().ticks_per_token < 0.9
    assert_nothing_is_left(llm.engine)


@pytest.mark.parametrize("family", ["ouro", "huginn"])
def test_a_text_is_scored_under_an_exit_rule_in_blocks(make_llm, model, device):
    params = SamplingParams(exit_rule="state_change", exit_threshold=0.4, max_loops=4, logprobs=1)
    texts = [Random(seed).choices(range(3, 16), k=48) for seed in range(2)]
    llm, plain = (make_llm(model, device, speculate=each, kv_cache_memory_bytes=2**24) for each in (True, False))
    for output, wanted in zip(*(each.score([[5, 6]], texts, params) for each in (llm, plain)), strict=True):
        assert_same(output, wanted, device)
    stats = llm.engine.stats()
    assert stats.guesses_made == stats.guesses_accepted > 70
    assert stats.decode_ticks < plain.engine.stats().decode_ticks / 4


def test_the_tokens_that_a_grammar_forces_share_a_tick(make_llm, device):
    fixed = StructuredOutputsParams(regex=r"[0-9]\+1234567=[0-9]\+7654321=[0-9]\+1357=[0-9]")
    params = SamplingParams(structured_outputs=fixed, seed=1, max_loops=1, logprobs=2)
    options = {"device": device, "async_scheduling": False, "logprobs_mode": "processed"}
    llm, plain = (make_llm(speculate=speculate, **options) for speculate in (True, False))
    assert_same(llm.generate(PROMPTS[0], params)[0], plain.generate(PROMPTS[0], params)[0], device)
    stats = llm.engine.stats()
    assert stats.guesses_made == stats.guesses_accepted >= 10


@pytest.mark.parametrize("family", ["granite"])
def test_a_model_that_cannot_speculate_refuses_or_runs_without(make_llm, model):
    with pytest.raises(ConfigError, match=r"speculate cannot be turned on: .*Mamba"):
        make_llm(model, speculate=True)
    llm = make_llm(model, "simulated")
    llm.generate([5, 6, 7], SamplingParams(max_tokens=4, ignore_eos=True))
    assert (llm.engine.stats().guesses_made, llm.engine.stats().decoded_tokens) == (0, 3)


def test_the_default_speculates_on_a_gpu_only(make_llm, device):
    llm = make_llm(device=device)
    llm.generate(PROMPTS[0], SamplingParams(temperature=0))
    assert (llm.engine.stats().guesses_made > 0) == (device != "cpu")
