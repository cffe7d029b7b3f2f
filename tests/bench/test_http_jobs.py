"""The benchmark's `http` suite and its client."""

import json
import logging
from dataclasses import replace
from functools import partial

import pytest

from loopserve.bench import http_client, http_jobs, workloads
from loopserve.bench.floor import Ceilings
from loopserve.bench.shapes import OURO_1_4B, OURO_SMALL, SHAPES
from loopserve.bench.suites import measure, prepared
from loopserve.errors import ConfigError, LoopserveError
from loopserve.llm import LLM
from loopserve.models import model_from_config

job = partial(workloads.Workload, waves=1)
SERVED = [
    *job("short", 6, 5, 1).at(2, 3),
    job("chat", 4, 3, 2, logprobs=2),
    job("tools", 4, 6, 2),
    job("episodes", 8, 3, 2, shared=4, logprobs=0),
    job("choices", 12, 1, 3, shared=2, answers=2, prompt_logprobs=1),
]


def rows_of(monkeypatch, served, repeats=1, **options):
    monkeypatch.setitem(SHAPES, "tiny", OURO_SMALL | {"num_hidden_layers": 1, "vocab_size": 1024})
    monkeypatch.setitem(workloads.PRESETS, "cpu", replace(workloads.PRESETS["cpu"], shape="tiny", served=served))
    monkeypatch.setattr("loopserve.bench.suites.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with prepared({"device": "cpu", **options}, "cpu", [], [], repeats) as (setup, _):
        return list(measure("http", setup))


def test_the_server_is_given_the_same_work_as_python(monkeypatch):
    offline, sent = [], []
    generate, checked = LLM.generate, http_client._checked

    def recorded_generate(llm, *arguments):
        outputs = generate(llm, *arguments)
        offline.extend((len(output.prompt_token_ids), len(output.outputs[0].token_ids)) for output in outputs)
        return outputs

    def recorded_check(calls, replies):
        sent.append([json.loads(reply) if reply.startswith(b"{") else reply for reply in replies])
        return checked(calls, replies)

    monkeypatch.setattr(LLM, "generate", recorded_generate)
    monkeypatch.setattr(http_client, "_checked", recorded_check)
    monkeypatch.setattr(http_jobs, "TOOLS", 1)
    monkeypatch.setattr(http_jobs, "TURNS", 2)
    monkeypatch.setattr(http_jobs, "ECHO_PROMPTS", 4)
    rows = rows_of(monkeypatch, SERVED, hf_overrides={"total_ut_steps": 3}, enable_prefix_caching=False)

    assert [(row["workload"], row["concurrency"], row["route"]) for row in rows] == [
        *(("short", count, route) for count in (2, 3) for route in ("completions", "completions, streamed")),
        ("chat", 2, "chat"),
        ("tools", 2, "chat"),
        ("episodes", 2, "generate"),
        ("choices", 3, "completions, echo"),
    ]
    for row in rows:
        assert row["share_of_offline"] == pytest.approx(row["http_tokens_per_s"] / row["offline_tokens_per_s"])
    streams = [reply for replies in sent for reply in replies if isinstance(reply, bytes)]
    texts = [json.loads(line[6:])["choices"][0]["text"] for each in streams[-3:] for line in each.split(b"\n\n")[:-2]]
    assert len("".join(texts)) >= 2 * 3 * 5  # the server has decoded the three answers of five tokens

    chats, tools, turns, choices = sent[-7::2]  # a warm-up comes before each
    for reply in (*chats, *tools, *turns):
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) in offline
    assert {len(entry["top_logprobs"]) for entry in chats[0]["choices"][0]["logprobs"]["content"]} == {2}
    assert tools[0]["usage"]["prompt_tokens"] > 100 + chats[0]["usage"]["prompt_tokens"]
    assert [reply["usage"]["prompt_tokens"] for reply in turns] == [8, 8, 14, 14]
    scored = [[len(choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]] for reply in choices]
    assert scored == [[13] * 4, [13] * 2]


def test_a_job_that_the_model_cannot_run_is_left_out(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING, "loopserve.bench"):
        rows = rows_of(monkeypatch, [SERVED[3], SERVED[2]], repeats=2, model="demo", max_model_len=64)
    assert [row["workload"] for row in rows] == ["chat"]
    assert "tools is left out" in caplog.text and "max_model_len is 64" in caplog.text
    with pytest.raises(ConfigError, match="none of the chosen workloads"):
        rows_of(monkeypatch, [SERVED[3]], model="demo", max_model_len=64)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([{"error": {"message": "the engine has failed"}}], "the engine has failed"),
        ([{"choices": [{"index": 0, "exit_depths": [4]}]}], "not those of its trace"),
        ([{"choices": [{"index": index, "exit_depths": []} for index in (0, 1)]}], "not those of its trace"),
    ],
)
def test_a_run_does_not_count_if_an_answer_is_missing_or_short(answers, cause):
    requests = job("short", 2, 1, 2, mix=workloads.FULL_DEPTH).requests(model_from_config(OURO_1_4B).shape)
    reply = b"".join(b"data: %b\n\n" % json.dumps(answer).encode() for answer in answers)
    with pytest.raises(LoopserveError, match=cause):
        http_client._checked([http_client.completion(requests, stream=True)], [reply])
