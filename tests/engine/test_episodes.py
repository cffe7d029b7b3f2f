"""Episodes with several turns: generated tokens keep their depths and their KV, and give one result without it."""

import pytest

from loopserve import LLM, InvalidRequestError, SamplingParams
from tests.checkpoints import DEMO
from tests.conftest import SMALL
from tests.driving import assert_same, finish, force_drafts
from tests.episodes import PROMPT, REPLY, TRACE, assert_same_turns, params, play

LOOPS, RECORD_BYTES = 4, 2048
HITS = [0, 6 + 4, 6 + 5 + 5 + 4]  # all but the previous turn's last token, which never ran

each_kind_of_model = pytest.mark.parametrize("family", ["ouro", "huginn", "granite", "dory"])


def hits(outputs):
    return [output.num_cached_tokens for output in outputs]


def fastest(device):
    """On a GPU, the dtype that the CUDA kernels take."""
    return {"device": device, "dtype": "bfloat16" if device == "cuda" else "float32", "kv_cache_memory_bytes": 2**22}


def assert_close(found, wanted, device="cpu"):
    assert found == pytest.approx(wanted, rel=0, abs=0 if device == "cuda" else 1e-4)


@pytest.fixture(scope="module")
def rebuilt():
    with LLM("demo", device="cpu", enable_prefix_caching=False, kv_cache_memory_bytes=2**22, **SMALL) as llm:
        return play(llm)


def test_a_continuation_is_a_plain_mapping(make_llm):
    llm = make_llm()
    (first,) = llm.generate({"prompt_token_ids": PROMPT, "cache_salt": "a"}, params(n=2))
    tokens, prompt = first.outputs[1].token_ids, first.continuation([7, 8], index=1)
    depths = [0] * 6 + TRACE[:5] + [0, 0]
    assert prompt == {"prompt_token_ids": [*PROMPT, *tokens, 7, 8], "prompt_exit_depths": depths, "cache_salt": "a"}
    second, other = llm.generate([prompt, prompt | {"cache_salt": "b"}], params(max_tokens=2))
    assert (first.prompt_exit_depths, second.prompt_exit_depths, hits([second, other])) == (None, depths, [10, 0])
    assert second.continuation()["prompt_exit_depths"] == depths + TRACE[:2]
    for arguments, message in ((("text",), "token_ids must be a list"), (([], 2), "index must be .* 0 to 1")):
        with pytest.raises(InvalidRequestError, match=message):
            first.continuation(*arguments)


@each_kind_of_model
def test_cached_and_rebuilt_turns_give_one_result(make_llm, device, family, model):
    llm = make_llm(model, **fastest(device))
    turns, loops = play(llm), llm.engine.num_loops
    assert hits(turns) == ([0, 0, 0] if family == "granite" else HITS)
    llm.reset_prefix_cache()
    (again,) = llm.generate(turns[1].continuation(REPLY[:1], index=1), params(loops, n=2, logprobs=2))
    assert again.num_cached_tokens == 0
    assert_same(again, turns[2], device)

    # Scored as one prompt, the episode gives the log-probabilities with which each of its turns was drawn.
    episode = turns[2].continuation()
    (scored,) = llm.generate(episode, params(loops, max_tokens=1, prompt_logprobs=1))
    entries = zip(scored.prompt_logprobs, episode["prompt_token_ids"], episode["prompt_exit_depths"], strict=True)
    drawn = [
        value for turn, index in zip(turns, (0, 1, 0), strict=True) for value in turn.outputs[index].token_logprobs
    ]
    assert_close([top[token].logprob for top, token, depth in entries if depth], drawn, device)
    assert all(min(entry.rank for entry in top.values()) == 1 for top in scored.prompt_logprobs[1:])


@each_kind_of_model
def test_a_turn_that_is_carried_on_equals_one_that_was_never_cut(make_llm, gpu_name, family, model):
    llm = make_llm(model, **fastest(gpu_name))
    threshold = {"huginn": 0.9, "dory": None}.get(family, 0.3)  # Dory has no exit rule of its own
    settings = {"exit_trace": None, "exit_threshold": threshold, "frequency_penalty": 1.5}
    whole = llm.generate([PROMPT], params(max_tokens=7, **settings))[0].outputs[0]
    llm.reset_prefix_cache()
    (start,) = llm.generate([PROMPT], params(max_tokens=4, **settings))
    for hit in (0 if family == "granite" else 6 + 2, 0):
        (output,) = llm.generate(start.continuation(), params(max_tokens=3, **settings))
        rest = output.outputs[0]
        assert (rest.token_ids, rest.exit_depths) == (whole.token_ids[4:], whole.exit_depths[4:])
        assert_close(rest.token_logprobs, whole.token_logprobs[4:], gpu_name)
        assert output.num_cached_tokens == hit
        llm.reset_prefix_cache()


def test_a_turn_that_is_carried_on_is_read_out_through_the_coda(make_llm, checkpoints):
    llm = make_llm(checkpoints("huginn"))
    (whole,) = llm.generate([PROMPT], params(max_tokens=4, loop_logprobs=0))
    cut = {name: entries[:-1] for name, entries in whole.continuation().items()}
    (output,) = llm.generate(cut, params(max_tokens=1, loop_logprobs=0, exit_trace=TRACE[3:]))
    token = whole.outputs[0].token_ids[-1]
    found, wanted = (
        [loop.logprobs[token].logprob for loop in result.outputs[0].loop_outputs[-1]] for result in (output, whole)
    )
    assert len(found) == TRACE[3]
    assert_close(found, wanted)


def test_a_cached_turn_computes_only_the_new_positions(make_llm):
    llm = make_llm()
    (first,) = llm.generate([PROMPT], params())
    before = llm.engine.stats()
    assert (before.records_cached, before.records_free) == (6 * LOOPS, before.records_total - 6 * LOOPS)
    assert llm.engine.scheduler.kv.prefix_cache.output_records == sum(TRACE[1:5])
    rows = [before.rows_per_depth]
    for _ in range(2):
        llm.generate(first.continuation(REPLY), params(max_tokens=1))
        rows.append((stats := llm.engine.stats()).rows_per_depth)
        assert stats.records_cached == (6 + 1 + 5) * LOOPS + sum(TRACE[1:5])
        llm.reset_prefix_cache()
    computed = [[now - then for then, now in zip(*pair, strict=True)] for pair in (rows[:2], rows[1:])]
    assert computed == [[6, 6, 6, 6], [12 + 4, 12 + 2, 12 + 1, 12 + 1]]


def test_the_same_tokens_at_other_depths_or_as_a_prompt_share_nothing(make_llm):
    llm = make_llm()
    (first,) = llm.generate([PROMPT], params(exit_trace=[4] * 5))
    prompt = first.continuation(REPLY)
    shallower = prompt | {"prompt_exit_depths": [0] * 6 + [4, 4, 4, 3, 4] + [0] * 5}
    found = [llm.generate([variant], params())[0] for variant in (prompt["prompt_token_ids"], shallower, prompt)]
    assert hits(found) == [6, 6 + 2, 6 + 4]


@pytest.mark.parametrize(
    "options",
    [{"kv_layout": "copy"}, {"max_num_batched_tokens": 3}, {"speculate": True}],
    ids=["copy", "chunked", "speculation"],
)
def test_an_engines_options_change_no_turn(make_llm, rebuilt, options):
    llm = make_llm(device="simulated", **options)
    if "speculate" in options:
        force_drafts(llm, block=2)
    turns = play(llm)
    assert hits(turns) == HITS
    assert_same_turns(turns, rebuilt)
    llm.reset_prefix_cache()
    assert_same(llm.generate(turns[1].continuation(REPLY[:1], index=1), params(n=2, logprobs=2))[0], rebuilt[2])
    assert llm.engine.stats().guesses_made or "speculate" not in options


def test_preempted_turns_give_the_same_result(make_llm):
    roomy, tight = make_llm(), make_llm(device="simulated", kv_cache_memory_bytes=36 * LOOPS * RECORD_BYTES)
    (first,) = roomy.generate([PROMPT], params())
    prompts, settings = (
        [first.continuation(REPLY), first.continuation()],
        params(n=3, max_tokens=14, exit_trace=[4] * 14),
    )
    assert_same_turns(tight.generate(prompts, settings), roomy.generate(prompts, settings))
    assert tight.engine.stats().preemptions


@pytest.mark.parametrize(("mode", "hit"), [("persist", 10), ("offload", 6), ("recompute", 0)])
def test_a_suspend_between_turns_or_within_one_changes_nothing(make_llm, rebuilt, mode, hit):
    engine = (llm := make_llm(device="simulated")).engine
    for steps, reused in ((0, hit), (2, 10)):
        engine.reset_prefix_cache()
        (first,) = llm.generate([PROMPT], params())
        engine.add_request("id", first.continuation(REPLY), params(n=2))
        for _ in range(steps):
            engine.step()
        engine.suspend(mode)
        engine.resume()
        output = finish(engine)["id"]
        assert_same(output, rebuilt[1])
        assert output.num_cached_tokens == reused


def test_no_kv_from_before_a_weight_update_is_reused(make_llm):
    engine = (llm := make_llm()).engine
    (ended,) = llm.generate([PROMPT], params())
    engine.add_request("id", PROMPT, params(seed=4))
    while not engine.step():
        pass
    engine.update_weights(DEMO, keep_kv=True)
    engine.add_request("same prompt", PROMPT, params(max_tokens=1))
    across = finish(engine)["id"]
    assert engine.scheduler.kv.prefix_cache.output_records == 0
    assert hits(llm.generate([ended.continuation(REPLY)], params())) == [6]
    assert len(across.outputs[0].weight_versions) == 2


def test_scoring_takes_a_continuation_and_gives_one(make_llm, rebuilt):
    llm, (first, second, third) = make_llm(), rebuilt
    sample = second.outputs[1]
    (scored,) = llm.score(first.continuation(REPLY), [sample.token_ids], params())
    assert_close(scored.outputs[0].token_logprobs, sample.token_logprobs)
    (output,) = llm.generate(scored.continuation(REPLY[:1]), params(n=2, logprobs=2))
    assert_same(output, third)
    assert output.num_cached_tokens == HITS[2]

    cut = {name: entries[:-2] for name, entries in scored.continuation().items()}
    rest = llm.score(cut, [sample.token_ids[-2:]], params(exit_trace=sample.exit_depths[-2:]))[0].outputs[0]
    assert (rest.token_ids, rest.exit_depths) == (sample.token_ids[-2:], sample.exit_depths[-2:])
    assert_close(rest.token_logprobs, sample.token_logprobs[-2:])


def test_min_tokens_counts_from_where_a_turn_is_carried_on(make_llm):
    llm = make_llm()
    prompt = llm.generate([PROMPT], params())[0].continuation()
    sample = llm.generate(prompt, params(min_tokens=2, stop_token_ids=[9], logit_bias={9: 100}))[0].outputs[0]
    assert (len(sample.token_ids), sample.stop_reason) == (3, 9)


def test_bad_depths_are_refused(make_llm):
    llm = make_llm()
    for depths, settings, message in [
        ([0, 4], {}, "one entry for each of the prompt's 3 tokens, and has 2"),
        ("004", {}, "prompt_exit_depths must be a list"),
        ([0, 4, True], {}, "each entry of prompt_exit_depths must be an integer"),
        ([0, 4, -1], {}, "each entry of prompt_exit_depths must be an integer"),
        ([4, 0, 0], {}, "first token is always given"),
        ([0, 4, 0], {"max_loops": 3}, r"\[1\] starts a turn at depth 4, and max_loops is 3.*keeps one max_loops"),
        ([0, 0, 2], {}, r"\[2\] starts a turn at depth 2"),
        ([0, 4, 5], {}, r"\[2\] must be at most max_loops \(4\)"),
        ([0, 4, 2], {"structured_outputs": {"regex": "1"}}, "structured_outputs cannot carry on a turn"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate({"prompt_token_ids": [1, 2, 3], "prompt_exit_depths": depths}, SamplingParams(**settings))
    with pytest.raises(InvalidRequestError, match="prompt_exit_depths needs the prompt as token ids"):
        llm.generate({"prompt": "12", "prompt_exit_depths": [0, 0]})


def test_the_audit_notices_a_wrong_key_and_a_record_under_two_prefixes(make_llm):
    engine = (llm := make_llm()).engine
    (first,) = llm.generate([PROMPT], params())
    (prompt,) = engine.scheduler.kv.prefix_cache.root.children.values()
    (output,) = prompt.children.values()
    output.tokens[0] += 1 << 32
    with pytest.raises(AssertionError, match="aliases are not its depth's"):
        engine.audit()
    output.tokens[0] -= 1 << 32

    engine.add_request("id", first.continuation(REPLY), params(n=2))
    engine.step()
    page_table, other = (allocation.page_table for allocation in engine.scheduler.kv.allocations.values())
    record, other[-1, 0] = other[-1, 0], page_table[3, 0]
    with pytest.raises(AssertionError, match="follows two different prefixes"):
        engine.audit()
    other[-1, 0] = record
