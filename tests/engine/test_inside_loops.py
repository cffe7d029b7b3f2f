"""Per-loop outputs, exit rules and scoring: their limits, and one result through everything else the engine does."""

import pickle
import shutil
from dataclasses import replace
from itertools import cycle

import pytest

from loopserve import ConfigError, InvalidRequestError, SamplingParams
from loopserve.worker import sizing
from tests.driving import assert_same, finish, force_drafts
from tests.engine.test_int8 import on
from tests.engine.test_one_result import ALONE
from tests.families import MIXED_EXITS
from tests.text import samples

PROMPT = "how many loops?!"
ASKING = {"loop_logprobs": 2, "loop_hidden_states": True}


def endless(tokens=12, **changes):
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "seed": 1, "logprobs": 2} | changes)


def mixed_requests(llm, family):
    """Generating and scoring, with and without per-loop outputs, under several rules."""
    exits, loops = {"exit_threshold": MIXED_EXITS.get(family)}, llm.engine.num_loops
    trace = [1 + 7 * index % loops for index in range(20)]
    requests = [
        (PROMPT, endless(20, **ASKING, **exits)),
        (PROMPT + "?", endless(20, n=2, loop_logprobs=0, exit_trace=trace)),
        ({"prompt": PROMPT, "completion": list(range(40, 60))}, endless(exit_trace=trace)),
        ({"prompt": PROMPT[:9], "completion": list(range(40, 55))}, endless(**ASKING, **exits)),
        ({"prompt": "7", "completion": list(range(40, 55))}, endless(**exits)),
    ]
    thresholds = {"kl": 0.2, "entropy": 2.0}.items() if loops > 1 else ()
    return requests + [(PROMPT[:12], endless(exit_rule=rule, exit_threshold=at)) for rule, at in thresholds]


@pytest.mark.parametrize("family", ["ouro", "huginn", "nanbeige", "granite", "dory"])
def test_one_result_through_preemption_and_every_suspend(make_llm, gpu_name, family, model):
    reference = make_llm(model, **on(gpu_name), **ALONE)
    requests, info = mixed_requests(reference, family), reference.engine.info
    wanted = reference.generate(*zip(*requests, strict=True))
    pool = 64 * info.record_bytes * info.shape.records_per_token
    route = "copy" if family == "nanbeige" else "mapped"
    engine = make_llm(
        model, **on(gpu_name), kv_cache_memory_bytes=pool, max_num_batched_tokens=13, command_route=route
    ).engine
    for index, request in enumerate(requests):
        engine.add_request(str(index), *request)
    found, modes = {}, cycle(["offload", "offload", "persist", "offload", "offload", "offload", "recompute"])
    while engine.has_unfinished_requests():
        for _ in range(4 * info.shape.num_loops + 3):
            found |= {output.request_id: output for output in engine.step() if output.finished}
        engine.suspend(next(modes))
        engine.resume()
    for index, output in enumerate(wanted):
        assert_same(found[str(index)], output, gpu_name)
    assert min(engine.stats().offloaded_bytes, engine.stats().preemptions) > 0 == engine.stats().eager_ticks
    assert engine.scheduler.kept_logits.num_free == engine.info.capacity.kept_logits


def test_requests_that_keep_logits_give_no_drafts(make_llm, device):
    reference, llm = make_llm(**on(device), **ALONE), make_llm(**on(device), speculate=True)
    force_drafts(llm, block=2)
    requests = mixed_requests(reference, "ouro")
    llm.generate(*requests[0])
    assert llm.engine.stats().guesses_made == 0
    llm.generate(*requests[4])
    assert llm.engine.stats().guesses_made == llm.engine.stats().guesses_accepted > 0  # a forced draft is right
    for pair in zip(*(each.generate(*zip(*requests, strict=True)) for each in (llm, reference)), strict=True):
        assert_same(*pair, device)


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("family", ["ouro", "huginn", "granite", "dory"])
def test_scoring_a_samples_own_tokens_gives_that_sample(make_llm, device, family, model, mode):
    llm = make_llm(model, **on(device), logprobs_mode=mode, speculate=False)
    params = endless(30, exit_threshold=MIXED_EXITS.get(family), top_p=0.9, repetition_penalty=1.3, prompt_logprobs=1)
    if family == "dory":
        params = replace(params, exit_rule="state_change", exit_threshold=1.22)
    (generated,) = llm.generate(PROMPT, params)
    sample = generated.outputs[0]
    assert len(set(sample.exit_depths)) > 1 or family == "granite"
    assert_same(llm.score(PROMPT, sample.token_ids, replace(params, seed=9))[0], generated, device)
    before = llm.engine.stats().ticks
    assert_same(
        llm.score(PROMPT, sample.token_ids, replace(params, exit_trace=sample.exit_depths))[0], generated, device
    )
    assert (llm.engine.stats().ticks - before < 12) == (mode == "raw")  # at given depths, all positions run together


def test_the_last_loop_is_what_was_sampled_from(make_llm, device):
    llm = make_llm(**on(device))
    sample = llm.generate(PROMPT, endless(loop_logprobs=2))[0].outputs[0]
    (last, wanted), tolerance = ([loops[-1].logprobs for loops in sample.loop_outputs], sample.logprobs), 1e-5
    for scores, other in zip(last, wanted, strict=True):
        assert [(token, each.rank, each.decoded_token) for token, each in scores.items()] == [
            (token, each.rank, each.decoded_token) for token, each in other.items()
        ]
        gap = max(abs(scores[token].logprob - other[token].logprob) for token in scores)
        assert gap <= tolerance * (device != "cuda")
    assert all(each.hidden_state is None for loops in sample.loop_outputs for each in loops)
    assert pickle.loads(pickle.dumps(sample)) == sample


def test_a_completion_is_tokenised_after_its_prompt_and_is_scored_to_its_end(make_llm):
    llm = make_llm()
    params = SamplingParams(temperature=0, max_tokens=2, stop="4", stop_token_ids=[ord("5")])
    right, wrong, ended = llm.score("96+149-30=", ["245-30=215!", "235-30=205!", [50, 256, 50, 256]], params)
    assert (right.outputs[0].token_ids, right.outputs[0].finish_reason) == (list(b"245-30=215!"), "length")
    assert right.outputs[0].text == "245-30=215!"
    assert right.outputs[0].token_logprobs[1] > -0.1 > -3 > wrong.outputs[0].token_logprobs[1]
    assert (ended.outputs[0].token_ids, ended.outputs[0].finish_reason) == ([50, 256, 50, 256], "stop")
    chat = llm.score({"messages": [{"role": "user", "content": "2 + 2"}]}, "4")[0].outputs[0]
    assert chat.token_ids == [52] and chat.cumulative_logprob > -0.1


@pytest.mark.parametrize("kind", samples.KINDS)
def test_a_completion_that_starts_inside_a_token_gains_no_space(make_llm, tiny_llama, tmp_path, kind):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "tokenizer_config.json").unlink(missing_ok=True)
    tokenizer = samples.load(folder, samples.KINDS[kind]())
    llm = make_llm(folder, load_format="dummy", hf_overrides={"vocab_size": 320})
    for prompt, completion in (("c ", "ab"), ("c a", "b c"), ("c", " ab")):
        (output,) = llm.score(prompt, completion)
        assert tokenizer.decode([*output.prompt_token_ids, *output.outputs[0].token_ids]) == prompt + completion


def test_samples_wait_for_kept_logits_and_an_abort_frees_them(make_llm, monkeypatch):
    monkeypatch.setattr(sizing, "KEPT_LOGITS_BYTES", 9 * 4 * 264)
    engine = make_llm().engine
    for name in "abc":
        engine.add_request(name, PROMPT, endless(loop_logprobs=1))
    engine.step()
    assert (engine.stats().slots_used, engine.stats().waiting, engine.scheduler.kept_logits.num_free) == (2, 1, 1)
    for _ in range(9):
        engine.step()
    aborted = engine.abort_request("a").outputs[0]
    assert list(map(len, aborted.loop_outputs)) == aborted.exit_depths != []
    engine.step()
    assert (engine.stats().slots_used, engine.stats().waiting) == (2, 0)
    assert_same(*finish(engine).values())
    assert engine.scheduler.kept_logits.num_free == 9


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("nanbeige", {"exit_rule": "gate"}, "'gate' is not possible.*no gate. It can use state_change, entropy"),
        ("huginn", {"exit_rule": "gate"}, "'gate' is not possible"),
        ("qwen3", {"exit_rule": "entropy"}, "'entropy' is not possible.*one loop"),
        ("ouro", {"max_loops": 5}, "4 at most.*loop_limit"),
        ("ouro", {"min_loops": 5}, "loop_limit"),
        ("ouro", {"n": 4000, "max_tokens": 500, **ASKING}, "per-loop outputs.*GiB.*lower max_tokens"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(make_llm, model, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        make_llm(model).generate([[5]], SamplingParams(**settings))


@pytest.mark.parametrize(
    ("prompts", "completions", "message"),
    [
        ("a", "", "completion is empty"),
        ("a", [[]], "completion is empty"),
        ("a", [999], "each token id of the completion"),
        ("a", [None], "the completion must be"),
        ("a" * 40, "b" * 40, "80 tokens with its completion"),
        (["a", "b"], ["c", "d", "e"], "2 prompts and 3 completions"),
    ],
)
def test_bad_completions_are_refused(make_llm, prompts, completions, message):
    with pytest.raises(InvalidRequestError, match=message):
        make_llm(max_model_len=64).score(prompts, completions)


def test_thresholds_and_loop_limits_are_checked(make_llm, tiny_llama):
    assert SamplingParams(exit_rule="entropy", exit_threshold=3).exit_threshold == 3
    for rule in (None, "gate", "confidence", "patience"):
        with pytest.raises(InvalidRequestError, match="exit_rule" if rule == "patience" else "exit_threshold"):
            SamplingParams(exit_rule=rule, exit_threshold=1.5)
    with pytest.raises(InvalidRequestError, match="from 0 to 1, got -1"):
        SamplingParams(exit_threshold=-1)
    for model, limit, message in (("demo", 3, "below the model's 4 loops"), (tiny_llama, 2, "needs a looped model")):
        with pytest.raises(ConfigError, match=message):
            make_llm(model, loop_limit=limit)


def test_a_higher_loop_limit_changes_only_the_requests_that_use_it(make_llm, device):
    llm, params = make_llm(**on(device), loop_limit=7), endless(exit_threshold=1)
    usual, deeper = llm.generate([PROMPT] * 2, [params, replace(params, max_loops=7)])
    assert_same(usual, make_llm(**on(device)).generate(PROMPT, params)[0], device)
    assert deeper.outputs[0].exit_depths == [7] * 12
    assert llm.engine.stats().rows_per_depth == (*[2 * 27] * 4, *[27] * 3)
