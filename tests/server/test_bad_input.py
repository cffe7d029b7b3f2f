import socket

import openai
import pytest
from tokenizers.processors import TemplateProcessing

from loopserve import InvalidRequestError
from loopserve.server.responses import ApiError, naming_fields
from loopserve.server.settings import MAX_BODY_BYTES, MAX_N, MAX_PROMPTS, MAX_TOKENIZE
from tests.checkpoints import OURO_RANDOM
from tests.server.harness import PATIENCE, SUM, WORKING

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": SUM},
    CHAT: {"messages": [{"role": "user", "content": SUM}]},
    "/tokenize": {"prompt": SUM},
    "/detokenize": {"tokens": [1]},
}
BAD_FIELDS = {
    COMPLETIONS: {
        "prompt": [None, "", [], [[]], 7, {"messages": []}, ["a", 1], [1, "a"], [264], [-1], [True], "1" * 2048],
        "temperature": ["1", -1, float("nan"), float("inf"), True, 10**400],
        "n": [0, 1.5, MAX_N + 1],
        "max_tokens": [0, -1, "5"],
        "top_p": [0, 2],
        "seed": [2**64],
        "stop": [5, [""], [1], ["a"] * 257, "a" * 4097],
        "stop_token_ids": [[264], "1"],
        "logit_bias": [{"x": 1}, {"264": 1}, {"1": 101}, {"1": float("nan")}, [1], {"9" * 5000: 1}],
        "logprobs": [21, True],
        "presence_penalty": [3],
        "exit_threshold": [1.5],
        "max_loops": [5],
        "min_loops": [5],
        "exit_trace": [[4, 9], "4"],
        "stream": ["yes"],
        "stream_options": [5],
        "best_of": [2],
        "suffix": ["x"],
        "min_tokens": [-1, "3", 2**40],
        "allowed_token_ids": [[], [264], [1.5], 3, [1] * 1025],
        "prompt_logprobs": [-1, 21, "1"],
        "guided_regex": ["a+"],
        "guided_decoding_backend": ["xgrammar"],
        "use_beam_search": [True],
        "temprature": [0],
        "request_id": [5, "a" * 1025],
        "cache_salt": [5, "a" * 1025],
    },
    CHAT: {
        "messages": [
            None,
            [],
            "hi",
            ["hi"],
            [{"role": "user"}],
            [{"role": "user", "content": [{"type": "image_url"}]}],
        ],
        "tools": [[{"type": "function", "function": {"name": "f g"}}], [{"type": "custom"}], [1], {}, [{}] * 129],
        "tool_choice": ["required", "any", 1, {"type": "function"}],
        "parallel_tool_calls": ["no"],
        "response_format": [
            *("json", {}, {"type": "yaml"}, {"type": ["text"]}, {"type": "json_schema"}),
            {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "text"}}},
            {"type": "json_schema", "json_schema": {"name": "n", "schema": {"title": "x" * 2**19}}},
        ],
        "structured_outputs": [{"regex": "("}, {"regex": "a", "choice": ["a"]}, {"choice": []}, "a"],
        "reasoning_effort": ["utmost", 3],
        "top_logprobs": [2],
        "max_completion_tokens": [0],
        "chat_template_kwargs": [{"messages": []}, []],
    },
    "/tokenize": {"prompt": [None, 5, "a" * (MAX_TOKENIZE + 1)]},
    "/detokenize": {"tokens": [[264], [-1], "1", [2**70]]},
}


def test_a_bad_field_is_named(demo):
    for path, fields in BAD_FIELDS.items():
        for name, values in fields.items():
            for value in values:
                answer = demo.post(path, GOOD[path] | {name: value})
                assert (answer.status, answer.error["param"]) == (400, name), (value, answer.data)
                assert answer.error["type"] == "invalid_request_error"
    assert demo.complete(SUM).choices[0].text == WORKING


def test_the_client_raises_its_own_error_before_a_stream_starts(demo):
    with pytest.raises(openai.BadRequestError, match=r"prompt is empty \(at index 1\)") as caught:
        demo.complete([SUM, ""], stream=True)
    assert caught.value.param == "prompt"
    assert demo.thread.stats.ticks == 0


def test_a_bad_body_is_refused(demo):
    deep = b'{"prompt": "1", "user": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"prompt": "\\ud800"}', b'{"\\udc00": 1}', b"{}{}", deep]
    for path in GOOD:
        for body in bodies:
            answer = demo.post(path, body)
            assert answer.status == 400 and "JSON" in answer.error["message"], body[:30]


def test_null_and_neutral_values_are_accepted(demo):
    neutral = {"logit_bias": {}, "user": "u", "min_tokens": 0, "response_format": {"type": "text"}, "guided_json": None}
    nulls = dict.fromkeys(["n", "top_p", "seed", "stop", "logprobs", "stream", "stream_options", "max_tokens"])
    assert demo.complete(SUM, extra_body=neutral | nulls | {"best_of": 1, "suffix": ""}).choices[0].text == WORKING
    answer = demo.chat(SUM, extra_body=neutral | nulls | {"tools": [], "tool_choice": "auto", "store": False})
    assert answer.choices[0].message.content == WORKING


def test_fields_that_do_nothing_here_are_accepted(demo):
    hints = {"prompt_cache_retention": "24h", "prompt_cache_options": {}, "spaces_between_special_tokens": False}
    assert demo.complete(SUM, extra_body=hints).choices[0].text == WORKING
    defaults = {"verbosity": "medium", "include_reasoning": True, "separate_reasoning": True}
    assert demo.chat(SUM, extra_body=hints | defaults).choices[0].message.content == WORKING
    assert demo.post("/tokenize", GOOD[CHAT] | {"continue_final_message": False, "tools": []}).status == 200


def test_add_special_tokens_decides_whether_text_gets_a_bos(demo):
    demo.engine.tokenizer._backend.post_processor = TemplateProcessing("B $A", special_tokens=[("B", 256)])
    for prompt, adds, expected in ((SUM, True, [256]), (SUM, False, []), ([*SUM.encode()], True, [])):
        extra = {"add_special_tokens": adds, "return_token_ids": True}
        (choice,) = demo.complete(prompt, echo=True, logprobs=0, max_tokens=0, extra_body=extra).choices
        assert (choice.text, choice.prompt_token_ids) == (SUM, [*expected, *SUM.encode()])
        assert choice.logprobs.text_offset == [0] * len(expected) + [*range(len(SUM))]
    assert demo.post(COMPLETIONS, {"prompt": "", "add_special_tokens": False}).error["param"] == "prompt"


def test_calls_past_a_limit_are_refused(demo):
    for fields, param in (
        ({"prompt": ["1"] * (MAX_PROMPTS + 1)}, "prompt"),
        ({"prompt": ["1"] * 17, "n": MAX_N}, "n"),
        ({"prompt": ["1"] * 1024, "exit_trace": [1] * 1025}, "exit_trace"),
    ):
        answer = demo.post("/v1/completions", fields)
        assert (answer.status, answer.error["param"]) == (400, param)


def test_a_huge_body_is_refused_whether_or_not_its_length_is_declared(demo):
    with socket.create_connection(("127.0.0.1", demo.port), PATIENCE) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99999999999\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    answer = demo.post("/v1/completions", iter([b" " * (MAX_BODY_BYTES // 4)] * 5))
    assert answer.status == 413 and str(MAX_BODY_BYTES) in answer.error["message"]


def test_unknown_routes_have_the_same_shape(demo):
    assert demo.get("/v1/embeddings").error["type"] == "not_found_error"
    wrong_method = demo.get("/v1/completions")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")


def test_a_checkpoint_without_a_tokenizer_says_so(serve):
    server = serve(OURO_RANDOM)
    for path, body in GOOD.items():
        assert "tokenizer" in server.post(path, body).error["message"]
    assert server.get("/tokenizer_info").status == 404


def test_an_errors_param_does_not_depend_on_its_words():
    errors = {InvalidRequestError("the model has no seed"): "prompt", InvalidRequestError("too many", "seed"): "seed"}
    for error, param in errors.items():
        with pytest.raises(ApiError) as caught, naming_fields({"prompt", "model", "seed"}, "prompt"):
            raise error
        assert caught.value.param == param
