import json
import math
from itertools import combinations_with_replacement, starmap

import numpy as np
import pytest

from loopserve import SamplingParams
from loopserve.engine.logprobs import LazyLogprobs, PromptLogprobs, equal_entries, read_numbers
from loopserve.scheduler.prompt_scores import entry_type
from loopserve.server.responses import encode, event
from tests.checkpoints import OURO_RANDOM
from tests.families import write_family
from tests.server.harness import SUM, WORKING, ask, events


def test_a_completion_has_text_depths_and_usage(serve, make_llm, device):
    expected = make_llm().generate(SUM, SamplingParams(temperature=0))[0].outputs[0]
    server = serve(device=device)
    first, second = server.complete(SUM), server.complete(SUM)
    (choice,) = first.choices
    assert (first.object, first.model, choice.text, choice.finish_reason) == (
        "text_completion",
        "demo",
        WORKING,
        "stop",
    )
    assert choice.exit_depths == expected.exit_depths
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (10, 11, 21)
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in (first, second)] == [0, 9]
    assert server.complete(SUM, extra_body={"cache_salt": "x"}).usage.prompt_tokens_details.cached_tokens == 0
    assert first.id != second.id


def test_models_are_listed_under_the_served_name(serve):
    server = serve(served_model_name="team/sums")
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len, model.num_loops, model.exit_threshold) == ("team/sums", 2048, 4, 0.5)
    assert server.client.models.retrieve("team/sums") == model
    assert server.complete(SUM).model == "team/sums"
    refused = server.post("/v1/completions", {"model": "demo", "prompt": SUM})
    assert (refused.status, refused.error["code"]) == (404, "model_not_found")


@pytest.mark.parametrize("spell", [str, lambda text: list(text.encode())], ids=["text", "ids"])
def test_a_batch_gives_n_choices_for_each_prompt_in_order(demo, spell):
    answer = demo.complete([spell(SUM), spell("12+34=")], n=2)
    assert [(choice.index, choice.text) for choice in answer.choices] == [*enumerate([WORKING, WORKING, "46", "46"])]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (16, 28)
    assert demo.complete(spell(SUM)).choices[0].text == WORKING


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"seed": 6},
        {"top_p": 0.1},
        {"top_k": 2},
        {"min_p": 0.6},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.3},
        {"logit_bias": {7: 100}},
        {"exit_threshold": 0.0},
        {"min_loops": 4},
        {"max_loops": 2},
        {"exit_delay": 1},
        {"exit_trace": [4, 1, 2, 3, 4, 1]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_setting_reaches_the_engine(serve, make_llm, setting):
    """This checkpoint has no tokenizer, so it also shows that ids alone are enough."""
    usual = {"temperature": 1, "seed": 5, "max_tokens": 12, "ignore_eos": True, "exit_threshold": 0.5}
    outputs = make_llm(OURO_RANDOM).generate(
        [[1, 2, 3]] * 2, [SamplingParams(**usual | change) for change in ({}, setting)]
    )
    without, expected = ((output.outputs[0].token_ids, output.outputs[0].exit_depths) for output in outputs)
    (choice,) = serve(OURO_RANDOM).complete([1, 2, 3], extra_body=usual | setting | {"return_token_ids": True}).choices
    assert (choice.token_ids, choice.exit_depths) == expected != without
    assert (choice.prompt_token_ids, choice.text) == ([1, 2, 3], "")


def test_stops_and_special_tokens(demo):
    def ending(**fields):
        (choice,) = demo.complete(SUM, extra_body=fields).choices
        return choice.text, choice.finish_reason, choice.stop_reason

    assert ending(stop="30=") == ("245-", "stop", "30=")
    assert ending(stop=["a", "b", "c", "d", "-3x", "=2"]) == ("245-30", "stop", "=2")
    assert ending(stop_token_ids=[ord("-")]) == ("245", "stop", ord("-"))
    assert ending(max_tokens=2) == ("24", "length", None)
    assert ending(max_tokens=11, ignore_eos=True, skip_special_tokens=False)[0] == WORKING + "<|endoftext|>"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "30="}, "245-30="),
        ({"stop_token_ids": [ord("-")]}, "245-"),
        ({"stop": "5-x", "max_tokens": 4}, "245-"),
        ({}, WORKING),
        ({"skip_special_tokens": False}, WORKING + "<|endoftext|>"),
    ],
)
def test_the_stop_is_kept_when_asked(demo, fields, text):
    extra = fields | {"include_stop_str_in_output": True}
    assert demo.complete(SUM, extra_body=extra).choices[0].text == text
    assert "".join(chunk.choices[0].text for chunk in demo.complete(SUM, stream=True, extra_body=extra)) == text
    assert demo.chat(SUM, extra_body=extra).choices[0].message.content == text


@pytest.mark.parametrize("fields", [{}, {"stop": ["\ufffd\ufffd\ufffda", "e"]}, {"echo": True}], ids=str)
def test_joined_deltas_equal_the_whole_answer(serve, byte_model, fields):
    server = serve(byte_model, "simulated")
    fields = fields | {"temperature": 1.5, "seed": 3, "n": 3, "max_tokens": 60, "logprobs": 2}
    prompts = ["h\u00e9llo \U0001f600", "x"]
    whole = server.complete(prompts, **fields)
    *chunks, last = server.complete(prompts, stream=True, stream_options={"include_usage": True}, **fields)
    assert len({choice.text for choice in whole.choices}) == 6
    assert len(chunks) > 6 and len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [depth for part in parts for depth in part.exit_depths] == choice.exit_depths
        for name in ("tokens", "text_offset", "token_logprobs"):
            streamed = [item for part in parts for item in getattr(part.logprobs, name)]
            assert streamed == pytest.approx(getattr(choice.logprobs, name), abs=1e-3)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_stream_is_ascii_and_has_usage_only_when_asked(demo):
    body = {"prompt": "\u2028\x85", "echo": True, "stream": True, "temperature": 0}
    plain = demo.post("/v1/completions", body)
    assert plain.data.isascii() and plain.headers.get_content_type() == "text/event-stream"
    assert not any("usage" in chunk for chunk in events(plain.data))
    chunks = events(demo.post("/v1/completions", body | {"stream_options": {"continuous_usage_stats": True}}).data)
    seen = 0
    for chunk in chunks:
        seen += len(chunk["choices"][0]["exit_depths"])
        assert chunk["usage"]["completion_tokens"] == seen


def test_an_event_escapes_any_text_and_nested_iterators_become_arrays():
    text = 'a\\\u00e9\x85\u2028"\U0001f600\u4e2d\x7f\n'
    data = event({text: ({"each": iter([text, number])} for number in (1, 2)), "none": iter(())})
    assert data.isascii() and data.count(b"\n") == 2
    assert json.loads(data.removeprefix(b"data: ")) == {text: [{"each": [text, 1]}, {"each": [text, 2]}], "none": []}


def test_only_an_iterator_is_encoded_as_an_array_of_its_items():
    for count in (1, 32, 33, 100):
        assert json.loads(encode(iter(range(count)))) == list(range(count))
    assert encode([np.str_("gate")]) == b'["gate"]'
    with pytest.raises(TypeError, match="ndarray"):
        encode(np.zeros(2))


@pytest.mark.parametrize("top", [0, 2])
def test_bare_numbers_are_those_of_the_entries(top):
    rows = [(5, -1, 2, [6, 5], [-0.5, -1]), (5, -math.inf, 9, [6, 7], [-1, -1]), (5, 0, 1, [5, 5], [0, -math.inf])]
    table = np.array([(*row[:3], row[3][:top], row[4][:top]) for row in rows], entry_type(top))
    scores = PromptLogprobs(None, table)
    wanted = [entry and [(token, each.logprob) for token, each in entry.items()] for entry in scores]
    raw = LazyLogprobs(None, [(*row[:3], *row[3][:top], *row[4][:top]) for row in rows])
    for source, entries in ((scores, wanted), (scores[:], wanted), (raw, wanted[1:])):
        for span in starmap(slice, combinations_with_replacement(range(5), 2)):
            assert [entry and list(entry.items()) for entry in read_numbers(source, span)] == entries[span]


def test_echo_scores_a_prompt_as_an_evaluator_asks(demo, make_llm):
    """The prompt is cached by then, and the new token is EOS."""
    ids = list((SUM + WORKING).encode())
    scores = make_llm().generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0))[0].prompt_logprobs
    demo.complete([ids])
    (choice,) = demo.complete([ids], echo=True, logprobs=1, max_tokens=1, seed=1234).choices
    found = choice.logprobs
    assert (choice.text, found.tokens) == (SUM + WORKING, [*SUM, *WORKING, "<|endoftext|>"])
    assert (found.token_logprobs[0], found.top_logprobs[0], found.text_offset) == (None, None, list(range(21)))
    expected = [score[token].logprob for token, score in zip(ids[1:], scores[1:], strict=True)]
    assert found.token_logprobs[1:-1] == pytest.approx(expected, abs=1e-4)
    pairs = zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
    greedy = [logprob == max(top.values()) for logprob, top in pairs]
    assert all(greedy[9:]) and not all(greedy[:9])


@pytest.mark.parametrize("as_ids", [False, True])
def test_prompts_that_start_alike_each_echo_their_own_scores(demo, as_ids):
    texts = [SUM + "245", SUM + "246", SUM + "2", SUM + "2", SUM + "2\u4e2d", SUM + "2\u4e2e", "1" + SUM[1:], "1", "2"]
    prompts = [list(text.encode()) for text in texts] if as_ids else texts
    fields = {"echo": True, "logprobs": 2, "max_tokens": 1}
    together = demo.complete(prompts, n=2, **fields).choices
    assert len(together) == 2 * len(prompts)
    for choice in together:
        (alone,) = demo.complete([prompts[choice.index // 2]], **fields).choices
        found, wanted = choice.logprobs, alone.logprobs
        assert (choice.text, found.tokens, found.text_offset) == (alone.text, wanted.tokens, wanted.text_offset)
        assert found.token_logprobs == pytest.approx(wanted.token_logprobs, abs=1e-3)
        assert found.top_logprobs == [top and pytest.approx(top, abs=1e-3) for top in wanted.top_logprobs]


def test_equal_tokens_with_other_scores_are_not_equal_entries():
    """A weight update can come between two prompts of a call."""
    table = np.array([(5, -1, 2, [6], [-0.5])] * 4, entry_type(1))
    first, second = PromptLogprobs(None, table), PromptLogprobs(None, table.copy())
    assert (equal_entries(first, second), equal_entries(first, PromptLogprobs(None, table[:1]))) == (5, 2)
    second.scores["top_logprobs"][2] = -0.25
    assert (equal_entries(first, second), equal_entries(first, None)) == (3, 0)


def test_echo_with_no_new_tokens_only_scores(demo):
    answer = demo.complete(SUM + WORKING, echo=True, logprobs=0, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, choice.exit_depths, choice.finish_reason) == (SUM + WORKING, [], "length")
    assert (len(choice.logprobs.token_logprobs), answer.usage.completion_tokens) == (20, 0)


def test_tokens_with_the_same_text_do_not_hide_the_likelier(serve, byte_model):
    server, fields = serve(byte_model), {"logprobs": 20, "temperature": 2, "seed": 0}
    server.engine.tokenizer._all_pieces.update(dict.fromkeys(range(128, 256), "\ufffd".encode()))
    by_text = server.complete("x", **fields).choices[0].logprobs.top_logprobs
    by_id = server.complete("x", extra_body={"return_tokens_as_token_ids": True}, **fields).choices[0].logprobs
    for named, numbered in zip(by_text, by_id.top_logprobs, strict=True):
        broken = [value for name, value in numbered.items() if 128 <= int(name.removeprefix("token_id:")) < 256]
        assert len(broken) > 1 and named["\ufffd"] == pytest.approx(max(broken), abs=1e-4)


def test_tokenize_and_detokenize(demo):
    text = "\u00e9+1<|endoftext|>"
    found = demo.control("/tokenize", {"prompt": text, "add_special_tokens": False, "return_token_strs": True})
    assert (found["tokens"], found["count"], found["token_strs"][2]) == ([195, 169, 43, 49, 256], 5, "+")
    assert demo.control("/detokenize", {"tokens": found["tokens"]}) == {"prompt": text}
    assert demo.control("/tokenize", {"messages": [{"role": "user", "content": "1 + 2"}]})["tokens"] == [*b"1+2="]
    assert demo.get("/tokenizer_info").json["eos_token"] == "<|endoftext|>"


def test_metrics_count_what_was_served(serve):
    server = serve(device="simulated")
    depths = [depth for _ in range(2) for depth in server.complete(SUM).choices[0].exit_depths[1:]]
    server.wait_until_idle()
    found, stats = server.metrics(), server.engine.stats()
    expected = {
        "prompt_tokens_total": 20,
        "generation_tokens_total": 22,
        "samples_finished_total:stop": 2,
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 2,
        "request_latency_seconds_count": 2,
        "prefix_cache_queries_total": 20,
        "prefix_cache_hits_total": 9,
        "kv_records:cached": 40,
        "kv_cache_usage_ratio": 0,
        "graph_replays_total": stats.graph_replays,
        "guesses_made_total": stats.guesses_made,
        "guesses_accepted_total": stats.guesses_accepted,
        "decoded_tokens_total": 20,
        "ticks_per_token": found["decode_ticks_total"] / 20,
        "exit_depth_sum": sum(depths),
        **{f"exit_depth_bucket:{most}.0": sum(depth <= most for depth in depths) for most in (1, 2, 3, 4)},
    }
    assert {name: found[name] for name in expected} == expected
    assert min(stats.graph_replays, stats.guesses_accepted) > 0


def test_a_model_may_run_more_loops_than_its_default(serve, tmp_path):
    server = serve(write_family("huginn", tmp_path))
    (model,) = server.client.models.list()
    assert model.num_loops < model.loop_limit
    (choice,) = server.complete(
        SUM, max_tokens=3, extra_body={"max_loops": model.loop_limit, "ignore_eos": True}
    ).choices
    assert choice.exit_depths == [model.loop_limit] * 3
    found = server.metrics()
    assert [found[f"exit_depth_bucket:{model.loop_limit - less}.0"] for less in (1, 0)] == [0, 2]
    assert (
        server.post("/v1/completions", {"prompt": SUM, "max_loops": model.loop_limit + 1}).error["param"] == "max_loops"
    )


def test_health_answers_a_probe_that_sends_head(demo):
    assert ask(demo.port, "HEAD", "/health").status == 200
