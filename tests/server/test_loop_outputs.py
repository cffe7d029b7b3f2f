"""Per-loop outputs, exit rules and scoring over HTTP."""

import json
import math

import pytest

from loopserve import SamplingParams
from loopserve.outputs import Logprob, LoopOutput, SampleData
from loopserve.server.logprobs import IMPOSSIBLE, LogprobFormatter
from loopserve.server.responses import encode
from tests.families import write_family
from tests.server.harness import SUM, WORKING, events, joined

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TURN = [{"role": "user", "content": "96+149-30"}]


@pytest.fixture
def demo(serve):
    """On a CPU, a prompt from the prefix cache may be rounded differently."""
    return serve(engine={"enable_prefix_caching": False})


def choice_of(server, path, **body):
    answer = server.post(path, {"temperature": 0} | body)
    assert answer.status == 200, answer.data
    return answer.json["choices"][0]


@pytest.mark.parametrize(("path", "prompt"), [(COMPLETIONS, {"prompt": SUM}), (CHAT, {"messages": TURN})])
def test_loop_outputs_are_the_engines_streamed_or_not(demo, make_llm, path, prompt):
    settings = {"temperature": 0, "loop_logprobs": 2, "exit_rule": "kl", "exit_threshold": 1.5, "max_tokens": 16}
    sample = make_llm().generate(SUM, SamplingParams(**settings))[0].outputs[0]
    choice = choice_of(demo, path, **prompt, **settings)
    assert [len(loops) for loops in choice["loop_outputs"]] == choice["exit_depths"] == sample.exit_depths
    assert len(set(sample.exit_depths)) > 1
    for token, sent, loops in zip(sample.token_ids, choice["loop_outputs"], sample.loop_outputs, strict=True):
        assert [loop["exit_signal"] for loop in sent] == [None, *(loop.exit_signal for loop in loops[1:])]
        assert [loop["logprobs"] for loop in sent] == [
            [
                {"token_id": each, "token": score.decoded_token, "logprob": score.logprob, "rank": score.rank}
                for each, score in loop.logprobs.items()
            ]
            for loop in loops
        ]
        assert {loop["logprobs"][0]["token_id"] for loop in sent} == {token}
    chunks = events(demo.post(path, prompt | settings | {"stream": True}).data)
    assert joined(chunks, "loop_outputs") == choice["loop_outputs"]
    assert "loop_outputs" not in choice_of(demo, path, **prompt)


def test_a_token_that_waits_for_a_stop_string_takes_its_loops_along(demo):
    body = {"prompt": SUM, "temperature": 0, "loop_logprobs": 0, "logprobs": 0, "stop": "5-30x", "stream": True}
    parts = [chunk["choices"][0] for chunk in events(demo.post(COMPLETIONS, body).data)]
    assert "".join(part["text"] for part in parts) == WORKING
    for part in parts:
        assert [loops[0]["logprobs"][0]["token"] for loops in part["loop_outputs"]] == part["logprobs"]["tokens"]


def test_the_sdks_stream_helper_ends_with_every_tokens_loops(demo):
    call = {"model": demo.model, "messages": TURN, "temperature": 0, "n": 2}
    call["extra_body"] = {"loop_logprobs": 1}
    whole = demo.client.chat.completions.create(**call)
    with demo.client.chat.completions.stream(**call) as stream:
        final = stream.get_final_completion()
    for got, expected in zip(final.choices, whole.choices, strict=True):
        indexed = [{"index": at, "loops": loops} for at, loops in enumerate(expected.loop_outputs)]
        assert got.message.loop_outputs == expected.message.loop_outputs == indexed and len(indexed) > 1


def test_part_of_a_character_is_named_by_its_bytes(demo):
    choice = choice_of(demo, COMPLETIONS, prompt=SUM, completion="\u4e2d", loop_logprobs=0)
    names = [loops[-1]["logprobs"][0]["token"] for loops in choice["loop_outputs"]]
    assert (choice["text"], names) == ("\u4e2d", [r"bytes:\xe4", r"bytes:\xb8", r"bytes:\xad"])


def test_numbers_that_json_cannot_hold_are_replaced():
    loops = [LoopOutput({2: Logprob(0.0, 1)}, signal, None) for signal in (math.nan, math.inf)]
    data = SampleData(token_ids=[7], loop_outputs=[loops])
    (sent,) = json.loads(encode(LogprobFormatter(None, False).loops(data, slice(0, 1))), parse_constant=pytest.fail)
    assert [loop["exit_signal"] for loop in sent] == [None, None]
    assert sent[0]["logprobs"][0] == {"token_id": 7, "token": "token_id:7", "logprob": IMPOSSIBLE, "rank": None}


def test_scoring_an_answer_gives_its_own_numbers(demo):
    asked = {"prompt": SUM, "logprobs": 1, "loop_logprobs": 1, "return_token_ids": True}
    drawn = choice_of(demo, COMPLETIONS, **asked)
    assert choice_of(demo, COMPLETIONS, **asked, completion=drawn["token_ids"]) == drawn
    long = "1234567890" * 2  # longer than the default of max_tokens
    body = {"prompt": [SUM, "1+2="], "completion": [long, [51]], "logprobs": 0}
    first, second = demo.post(COMPLETIONS, body).json["choices"]
    assert (first["text"], second["text"]) == (long, "3")
    assert sum(first["logprobs"]["token_logprobs"]) < -10 < -0.1 < second["logprobs"]["token_logprobs"][0]
    assert choice_of(demo, CHAT, messages=TURN, completion="777")["message"]["content"] == "777"


def test_loops_and_completions_count_against_the_budget(serve):
    server = serve(max_open_logprobs=2 * 120, max_open_tokens=2 * 64)
    assert server.get("/v1/models").json["data"][0]["max_logprobs_per_call"] == 120
    fits = {"prompt": SUM, "max_tokens": 10, "loop_logprobs": 2}  # 10 tokens x 4 loops x 3
    for more, status in (
        ({}, 200),
        ({"max_tokens": 11}, 400),
        ({"logprobs": 0}, 400),
        ({"n": 2}, 400),
        ({"n": 2, "max_loops": 2}, 200),
        ({"completion": "1" * 11}, 400),
        ({"completion": "1" * 60, "loop_logprobs": None}, 400),
    ):
        answer = server.post(COMPLETIONS, fits | more)
        assert answer.status == status and (status == 200 or answer.error["code"] == "reply_too_large"), more


def test_bad_fields_are_refused_by_name(demo):
    for body, param, words in (
        ({"loop_hidden_states": True}, "loop_hidden_states", "for Python only"),
        ({"loop_logprobs": 21}, "loop_logprobs", "20"),
        ({"exit_rule": "luck"}, "exit_rule", "entropy"),
        ({"exit_rule": "confidence", "exit_threshold": 2}, "exit_threshold", "1"),
        ({"completion": ""}, "completion", "empty"),
        ({"completion": 46}, "completion", "must be a string"),
        ({"completion": [9999]}, "completion", "token id"),
        ({"completion": ["4", "6"]}, "completion", "2 for 1"),
        ({"completion": "1" * 99999}, "prompt", "too long"),
    ):
        error = demo.post(COMPLETIONS, {"prompt": SUM} | body).error
        assert error["param"] == param and words in error["message"], error
    assert "loop_hidden_states" not in demo.get("/openapi.json").data.decode()


def test_the_card_lists_the_rules_that_the_model_can_have(serve, tmp_path):
    server = serve(write_family("nanbeige", tmp_path), engine={"loop_limit": 3})
    (card,) = server.get("/v1/models").json["data"]
    assert (card["exit_rule"], card["num_loops"], card["loop_limit"]) == ("none", 2, 3)
    assert sorted(card["exit_rules"]) == ["confidence", "entropy", "kl", "state_change"]
    assert server.post(COMPLETIONS, {"prompt": SUM, "exit_rule": "gate"}).error["param"] == "exit_rule"
    choice = choice_of(server, COMPLETIONS, prompt=SUM, max_tokens=2, max_loops=3, loop_logprobs=0)
    assert [[loop["exit_signal"] for loop in loops] for loops in choice["loop_outputs"]] == [[None] * 3] * 2
