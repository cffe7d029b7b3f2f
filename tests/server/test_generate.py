"""vLLM's route for token ids, with depths in and out."""

import json
import shutil

import pytest

from tests.checkpoints import DEMO
from tests.episodes import PROMPT, REPLY, TRACE, params
from tests.server.harness import SUM, WORKING, events, joined

ROUTE = "/inference/v1/generate"
SETTINGS = {"temperature": 1.5, "seed": 3, "max_tokens": 5, "ignore_eos": True, "exit_trace": TRACE}


def test_an_episode_over_http_is_that_of_the_python_api(demo, make_llm):
    llm = make_llm()
    (first,) = llm.generate([PROMPT], params())
    prompt = first.continuation(REPLY)
    (second,) = llm.generate(prompt, params(n=2, prompt_logprobs=0))

    answer = demo.post(
        ROUTE, {"token_ids": PROMPT, "sampling_params": SETTINGS, "request_id": "r1", "priority": 0}
    ).json
    (choice,) = answer["choices"]
    assert (answer["request_id"], answer["usage"]["total_tokens"]) == ("r1", 6 + 5)
    assert choice == {
        "index": 0,
        "token_ids": first.outputs[0].token_ids,
        "exit_depths": TRACE[:5],
        "logprobs": None,
        "finish_reason": "length",
        "stop_reason": None,
        "weight_versions": [{"version": 0, "start": 0, "end": 5}],
    }

    body = {"token_ids": prompt["prompt_token_ids"], "prompt_exit_depths": prompt["prompt_exit_depths"]}
    settings = SETTINGS | {"logprobs": 1, "skip_special_tokens": False, "detokenize": False}
    answer = demo.post(ROUTE, body | {"sampling_params": settings | {"n": 2}}).json
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 6 + 4}
    for choice, sample in zip(answer["choices"], second.outputs, strict=True):
        entries = choice["logprobs"]["content"]
        assert choice["token_ids"] == [entry["token_id"] for entry in entries] == sample.token_ids
        assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in sample.token_ids]
        assert [entry["logprob"] for entry in entries] == pytest.approx(sample.token_logprobs, abs=1e-4)
        assert {len(entry["top_logprobs"]) for entry in entries} == {1}

    streamed = {"sampling_params": settings, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(demo.post(ROUTE, body | streamed | {"cache_salt": "other"}).data)
    assert (joined(chunks, "token_ids"), joined(chunks, "exit_depths")) == (second.outputs[0].token_ids, TRACE[:5])
    assert chunks[-1]["choices"][0]["finish_reason"] == "length" and last["request_id"] == chunks[0]["request_id"]
    assert (last["choices"], last["usage"]["prompt_tokens_details"]) == ([], {"cached_tokens": 0})

    answer = demo.post(ROUTE, body | {"sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}}).json
    token = body["token_ids"][8]
    assert "prompt_logprobs" not in answer["choices"][0]
    assert answer["prompt_logprobs"][8][str(token)]["logprob"] == pytest.approx(
        first.outputs[0].token_logprobs[2], abs=1e-4
    )

    both = {"prompt": [PROMPT, body["token_ids"]], "prompt_exit_depths": [[0] * 6, body["prompt_exit_depths"]]}
    choices = demo.post("/v1/completions", both | SETTINGS | {"logprobs": 0}).json["choices"]
    for choice, output in zip(choices, (first, second), strict=True):
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(output.outputs[0].token_logprobs, abs=1e-4)


def test_the_defaults_are_the_checkpoints_and_the_rest_of_the_context(serve, tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 1000, "top_k": 1}))
    server = serve(folder, engine={"generation_config": "auto", "max_model_len": 30})
    body = {"token_ids": list(SUM.encode())}
    assert bytes(server.post(ROUTE, body).json["choices"][0]["token_ids"][:-1]).decode() == WORKING
    answer = server.post(ROUTE, body | {"sampling_params": {"top_k": 0, "seed": 1, "ignore_eos": True}}).json
    assert answer["usage"]["total_tokens"] == 30
    assert answer["choices"][0]["token_ids"][: len(WORKING)] != list(WORKING.encode())


def test_bad_bodies_are_refused_by_field(serve):
    server, good = serve(max_open_tokens=1000), {"token_ids": [49, 50], "sampling_params": {"max_tokens": 1}}
    for change, param in [
        ({"token_ids": None}, "token_ids"),
        ({"token_ids": "12"}, "token_ids"),
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**6]}, "token_ids"),
        ({"prompt_exit_depths": [0]}, "prompt_exit_depths"),
        ({"prompt_exit_depths": [0, 2]}, "prompt_exit_depths"),
        ({"prompt_exit_depths": [0, 2**70]}, "prompt_exit_depths"),
        ({"prompt_exit_depths": {"a": 1}}, "prompt_exit_depths"),
        ({"temperature": 0}, "temperature"),
        ({"priority": 1}, "priority"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"sampling_params": {"logprobs": True}}, "sampling_params.logprobs"),
        ({"sampling_params": {"stream": True}}, "stream"),
        ({"sampling_params": {"prompt_logprobs": 0}, "stream": True}, "prompt_logprobs"),
        ({"sampling_params": {"n": 100, "max_tokens": 10}}, "n"),
    ]:
        answer = server.post(ROUTE, good | change)
        assert (answer.status, answer.error["param"]) == (400, param), change
    for prompt, depths in (("12", [0, 0]), ([[49], [50]], [0]), ([49], 0)):
        answer = server.post("/v1/completions", {"prompt": prompt, "prompt_exit_depths": depths})
        assert (answer.status, answer.error["param"]) == (400, "prompt_exit_depths")
    assert [server.post(ROUTE, good | change).status for change in ({"model": "other"}, {})] == [404, 200]


def test_a_turn_ends_at_the_token_that_its_continuation_names(demo):
    ids, end, greedy = list(SUM.encode()), {"end_of_turn_ids": [ord("-")]}, {"temperature": 0}
    for path, body in (
        (ROUTE, {"token_ids": ids, "sampling_params": greedy}),
        ("/v1/completions", {"prompt": ids} | greedy),
    ):
        (choice,) = demo.control(path, body | end | {"return_token_ids": True})["choices"]
        assert (bytes(choice["token_ids"]), choice["finish_reason"]) == (b"245-", "stop")
        assert demo.post(path, body | {"end_of_turn_ids": "-"}).error["param"] == "end_of_turn_ids"
    assert demo.post("/v1/completions", {"prompt": SUM} | end).error["param"] == "end_of_turn_ids"
