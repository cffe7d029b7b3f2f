"""Prompts that share records: what is computed, what is stored and what is evicted."""

import gc
import pickle

import pytest

from loopserve import SamplingParams
from tests.driving import assert_same, finish

LOOPS, RECORD_BYTES = 4, 2048
PROMPT = "731+208-654+99-17="
LENGTH = len(PROMPT)


def params(**changes):
    return SamplingParams(**{"temperature": 1.5, "seed": 1, "max_tokens": 4, "ignore_eos": True} | changes)


def cached(llm, prompt):
    return llm.generate(prompt, params(max_tokens=1))[0].num_cached_tokens


@pytest.fixture
def uncached(make_llm, device):
    llm = make_llm(device=device, enable_prefix_caching=False)
    return lambda prompt, settings: llm.generate(prompt, settings)[0]


def test_a_hit_computes_only_what_follows_it(make_llm, device, uncached):
    llm, branch = make_llm(device=device), PROMPT[:8] + "1="
    assert [cached(llm, prompt) for prompt in (PROMPT, PROMPT, branch)] == [0, LENGTH - 1, 8]
    stats = llm.engine.stats()
    assert stats.rows_per_depth == (LENGTH + 1 + 2,) * LOOPS
    assert (stats.prefix_queried_tokens, stats.prefix_hit_tokens) == (2 * LENGTH + 10, LENGTH - 1 + 8)
    assert stats.records_cached == (LENGTH + 2) * LOOPS
    for prompt in (PROMPT, branch):
        assert_same(llm.generate(prompt, params())[0], uncached(prompt, params()), device)


def test_without_caching_nothing_is_kept_or_counted(make_llm):
    llm = make_llm(enable_prefix_caching=False)
    assert [cached(llm, PROMPT), cached(llm, PROMPT)] == [0, 0]
    stats = llm.engine.stats()
    assert (stats.records_cached, stats.prefix_queried_tokens, stats.rows_per_depth[0]) == (0, 0, 2 * LENGTH)


def test_generated_tokens_are_not_cached(make_llm):
    llm = make_llm()
    (output,) = llm.generate(PROMPT, params())
    assert llm.engine.stats().records_cached == LENGTH * LOOPS
    assert cached(llm, output.prompt_token_ids + output.outputs[0].token_ids) == LENGTH


def test_the_least_recently_used_prompt_is_evicted(make_llm, device):
    llm = make_llm(device=device, kv_cache_memory_bytes=36 * LOOPS * RECORD_BYTES)
    a, b, c, d = (digit * 10 for digit in "1234")
    assert [cached(llm, prompt) for prompt in (a, b, c, a, d)] == [0, 0, 0, 9, 0]
    assert [cached(llm, prompt) for prompt in (a, c, d)] == [9, 9, 9]
    assert 0 < cached(llm, b) <= 6


def test_shared_records_stay_until_their_last_reference_is_released(make_llm, device, uncached):
    engine = make_llm(device=device).engine
    for name in "ab":
        engine.add_request(name, PROMPT, params(max_tokens=8))
    for _ in range(6):
        engine.step()
    (shared,) = engine.scheduler.kv.prefix_cache.root.children.values()
    assert (shared.ref_count, engine.stats().records_cached) == (2, 0)
    engine.abort_request("a")
    engine.scheduler.kv.prefix_cache.evict(10**6)
    assert (shared.ref_count, engine.stats().records_cached) == (1, 0)
    assert_same(finish(engine)["b"], uncached(PROMPT, params(max_tokens=8)), device)
    assert (shared.ref_count, engine.stats().records_cached) == (0, (LENGTH - 1) * LOOPS)


@pytest.mark.parametrize("order", [(2, 4), (4, 2)])
def test_prompts_share_only_at_the_same_max_loops(make_llm, device, uncached, order):
    llm = make_llm(device=device)
    for hit in (0, LENGTH - 1):
        for loops in order:
            (output,) = llm.generate(PROMPT, params(max_loops=loops))
            assert output.num_cached_tokens == hit
            assert_same(output, uncached(PROMPT, params(max_loops=loops)), device)
    assert llm.engine.stats().records_cached == LENGTH * (2 + 4)


def test_prompts_share_only_under_the_same_salt(make_llm):
    llm = make_llm()
    hits = [cached(llm, {"prompt": PROMPT, "cache_salt": salt}) for salt in ("a", "b", None, "", "a", None)]
    assert hits == [0, 0, 0, 0, LENGTH - 1, LENGTH - 1]
    assert llm.engine.stats().records_cached == 4 * LENGTH * LOOPS


def test_prompt_scores_are_complete_when_the_prompt_is_cached(make_llm, device, uncached):
    llm, scoring = make_llm(device=device, max_num_batched_tokens=7), params(prompt_logprobs=2, n=2)
    cached(llm, PROMPT)
    (output,), wanted = llm.generate(PROMPT, scoring), uncached(PROMPT, scoring)
    assert_same(output, wanted, device)
    assert len(output.prompt_logprobs) == LENGTH and output.prompt_logprobs[0] is None
    for found, expected in zip(output.prompt_logprobs[1:], wanted.prompt_logprobs[1:], strict=True):
        found, expected = ({token: entry.logprob for token, entry in top.items()} for top in (found, expected))
        assert found == pytest.approx(expected, rel=0, abs=0 if device == "cuda" else 1e-4)
    stats = llm.engine.stats()
    assert (stats.prefix_hit_tokens, stats.records_cached) == (LENGTH - 1, LENGTH * LOOPS)


@pytest.mark.parametrize("chunk", [96, 5])
@pytest.mark.parametrize(("requests", "n"), [(1, 6), (6, 1)], ids=["samples", "requests"])
def test_equal_prompts_that_arrive_together_are_computed_and_stored_once(make_llm, device, chunk, requests, n):
    """Each further sample computes the last position again, because it draws its first token from that state."""
    llm = make_llm(device=device, max_num_batched_tokens=chunk, async_scheduling=False, speculate=False)
    llm.generate([PROMPT] * requests, params(n=n, max_tokens=5, exit_trace=[4] * 5))
    stats = llm.engine.stats()
    assert stats.rows_per_depth == (LENGTH + 5 + 6 * 4,) * LOOPS
    assert (LENGTH + 5) * LOOPS < stats.records_peak <= (LENGTH + 5 + 6 * 4) * LOOPS
    assert (stats.records_cached, stats.prefix_hit_tokens) == (LENGTH * LOOPS, 5 * (LENGTH - 1))


@pytest.mark.parametrize(("chunk", "steps", "kept"), [(96, 1, 0), (96, 3, 0), (11, 5, 11)])
def test_followers_start_again_when_their_leader_is_aborted_in_mid_prompt(
    make_llm, device, uncached, chunk, steps, kept
):
    engine = make_llm(device=device, max_num_batched_tokens=chunk, async_scheduling=False).engine
    prompts = {"leader": PROMPT, "same": PROMPT, "branch": PROMPT[:14] + "="}
    for name, prompt in prompts.items():
        engine.add_request(name, prompt, params())
    for _ in range(steps):
        assert not engine.step()
    assert engine.stats().slots_used == 3
    engine.abort_request("leader")
    stats = engine.stats()
    assert (stats.slots_used, stats.waiting) == (0, 2)
    assert stats.records_cached == stats.records_total - stats.records_free == kept * LOOPS
    for name, output in finish(engine).items():
        assert_same(output, uncached(prompts[name], params()), device)
    assert engine.stats().records_cached == (LENGTH + 1) * LOOPS


@pytest.mark.parametrize("steps", [1, 7], ids=["in the prompt", "in the output"])
def test_a_reset_leaves_running_requests_their_records(make_llm, device, uncached, steps):
    llm = make_llm(device=device, max_num_batched_tokens=32)
    engine, settings = llm.engine, params(n=2, max_tokens=6)
    cached(llm, "5+5=")
    engine.add_request("id", PROMPT, settings)
    for _ in range(steps):
        engine.step()
    free = engine.stats().records_free
    engine.reset_prefix_cache()
    assert (engine.stats().records_cached, engine.stats().records_free) == (0, free + 4 * LOOPS)
    assert_same(finish(engine)["id"], uncached(PROMPT, settings), device)
    assert engine.stats().records_free == engine.stats().records_total
    assert cached(llm, PROMPT) == 0


@pytest.mark.parametrize("family", ["ouro", "dory"])
def test_prompts_share_the_scores_of_their_common_prefix(make_llm, device, model):
    """They arrive together. The third wants more of the likeliest tokens than the first two have."""
    shared = list(range(3, 15))
    prompts = [[*shared, *rest] for rest in ([4, 5, 6], [4, 5, 7], [8, 9], [8, 10], [8, 10])]
    settings = [params(prompt_logprobs=top, max_tokens=1) for top in (1, 1, 3, 0, 2)]
    llm, alone = make_llm(model, device), make_llm(model, device, enable_prefix_caching=False)
    outputs = llm.generate(prompts, settings)
    assert [output.num_cached_tokens for output in outputs] == [0, 13, 0, 12, 12]
    for output, wanted in zip(outputs, alone.generate(prompts, settings), strict=True):
        assert_same(output, wanted, device)
    scores = outputs[1].prompt_logprobs
    assert scores == list(scores) == pickle.loads(pickle.dumps(scores)) and scores[::-7] == list(scores)[::-7]
    assert 7 in scores[-1] and not gc.is_tracked(scores[-1][7])


@pytest.mark.parametrize("steps", range(1, 5))
def test_scores_are_complete_whenever_the_prompt_that_computes_them_is_aborted(make_llm, steps):
    engine, scoring = make_llm(device="simulated").engine, params(prompt_logprobs=1)
    engine.add_request("first", PROMPT, scoring)
    engine.add_request("second", PROMPT + "1", scoring)
    for _ in range(steps):
        engine.step()
    engine.abort_request("first")
    assert_same(finish(engine)["second"], make_llm().generate(PROMPT + "1", scoring)[0])
