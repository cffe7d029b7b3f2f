"""A pool that is too small for everyone: who runs, who is preempted and what each position holds."""

from collections import defaultdict

import pytest

from loopserve import InvalidRequestError, SamplingParams
from tests.driving import assert_same, finish

LOOPS, RECORD_BYTES = 4, 2048
PROMPTS = [f"{number}1+27=" for number in range(1, 9)]
LENGTH = len(PROMPTS[0])

both_layouts = pytest.mark.parametrize("layout", ["alias", "copy"])


def params(**changes):
    return SamplingParams(**{"temperature": 1.5, "seed": 2, "max_tokens": 12, "ignore_eos": True} | changes)


@pytest.fixture
def with_pool(make_llm, device):
    return lambda records, **options: make_llm(device=device, kv_cache_memory_bytes=records * RECORD_BYTES, **options)


@both_layouts
def test_a_generated_position_holds_as_many_records_as_its_layout_says(with_pool, layout):
    engine = with_pool(200, kv_layout=layout, async_scheduling=False, speculate=False).engine
    engine.add_request("id", PROMPTS[0], params(exit_trace=[4, 1, 4, 2, 3, 1], max_tokens=7))
    held = []
    while engine.has_unfinished_requests():
        if any(not output.finished for output in engine.step()):
            held.append(200 - engine.stats().records_free - LENGTH * LOOPS)
    assert held == ([0, 1, 5, 7, 10, 11] if layout == "alias" else [0, 4, 8, 12, 16, 20])


def test_early_exits_let_more_requests_run_in_the_same_pool(with_pool):
    def run(depth, layout):
        engine = with_pool(320, kv_layout=layout, speculate=False).engine  # so that they end together
        for prompt in PROMPTS:
            engine.add_request(prompt, prompt, params(exit_trace=[depth] * 12))
        last_tokens = 0
        while engine.has_unfinished_requests():
            last_tokens = max(last_tokens, sum(output.finished for output in engine.step()))
        return last_tokens, engine.stats().preemptions

    assert run(1, "alias") == (8, 0)
    for together, preemptions in (run(4, "alias"), run(1, "copy")):
        assert together <= 320 // ((LENGTH + 11) * LOOPS) and preemptions


@both_layouts
@pytest.mark.parametrize("chunk", [96, 5])
def test_a_stream_neither_repeats_nor_changes_across_preemptions(make_llm, with_pool, device, layout, chunk):
    prompts, settings = PROMPTS[:4], params(n=2, logprobs=1, prompt_logprobs=0)
    wanted = make_llm(device=device).generate(prompts, settings)
    engine = with_pool(150, kv_layout=layout, max_num_batched_tokens=chunk).engine
    for prompt in prompts:
        engine.add_request(prompt, prompt, settings)
    tokens, texts, last = defaultdict(list), defaultdict(str), {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            assert output.request_id not in last or not last[output.request_id].finished
            last[output.request_id] = output
            for sample in output.outputs:
                key = output.request_id, sample.index
                tokens[key] += sample.new_token_ids
                texts[key] += sample.new_text
                assert (tokens[key], texts[key]) == (sample.token_ids, sample.text)
    assert engine.stats().preemptions >= 2
    for prompt, reference in zip(prompts, wanted, strict=True):
        assert_same(last[prompt], reference, device)
        assert all(last[prompt].prompt_logprobs[1:]) and len(last[prompt].outputs[1].logprobs) == 12


@both_layouts
def test_requests_that_each_need_the_whole_pool_take_turns(make_llm, with_pool, device, layout):
    settings = params(exit_threshold=1.0)
    records = (LENGTH + 11) * LOOPS + (
        LOOPS if layout == "copy" else 0
    )  # that layout asks for all of a position's records at once
    with pytest.raises(InvalidRequestError, match="can never fit"):
        with_pool(records - 1, kv_layout=layout).generate(PROMPTS[0], settings)
    llm = with_pool(records, kv_layout=layout)
    prompts = [PROMPTS[0], PROMPTS[0], PROMPTS[1]]
    for output, wanted in zip(
        llm.generate(prompts, settings), make_llm(device=device).generate(prompts, settings), strict=True
    ):
        assert_same(output, wanted, device)
    stats = llm.engine.stats()
    assert stats.records_peak == stats.records_total == records
    assert stats.preemptions


def test_a_flood_of_small_requests_does_not_starve_a_large_one(with_pool):
    engine = with_pool(130).engine
    small, large = params(max_tokens=4), params(max_tokens=20, exit_threshold=1.0)
    engine.add_request("older", PROMPTS[0], large)
    engine.add_request("large", PROMPTS[1], large)
    finished = []
    for step in range(250):
        if engine.stats().waiting < 4:
            engine.add_request(str(step), f"{step}=", small)
        finished += [output.request_id for output in engine.step() if output.finished]
        if "large" in finished:
            break
    assert [name for name in finished if not name.isdigit()] == ["older", "large"]
    assert engine.stats().preemptions >= 2


def test_a_preempted_request_can_be_aborted(make_llm, with_pool, device):
    engine = with_pool(80).engine
    for prompt in PROMPTS[:2]:
        engine.add_request(prompt, prompt, params())
    for _ in range(30):
        if not engine.stats().preemptions:
            engine.step()
    assert (engine.stats().preemptions, engine.stats().waiting) == (1, 1)
    cut = engine.abort_request(PROMPTS[1]).outputs[0]
    first, second = make_llm(device=device).generate(PROMPTS[:2], params())
    assert cut.token_ids and cut.token_ids == second.outputs[0].token_ids[: len(cut.token_ids)]
    assert engine.stats().waiting == 0
    assert_same(finish(engine)[PROMPTS[0]], first, device)
