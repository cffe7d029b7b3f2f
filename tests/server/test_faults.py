"""Clients that leave or stall, a full queue, and an engine that fails."""

import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from loopserve.server.logprobs import LogprobFormatter
from tests.driving import write_unchecked
from tests.server.harness import ENDLESS, PATIENCE, SUM, WORKING, Brake, events, joined, until


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("paused", [False, True])
def test_a_disconnect_frees_every_sample(serve, stream, paused):
    server = serve(engine={"max_num_seqs": 4}, enable_control=True)
    Brake(server.engine)
    if paused:
        server.control("/pause")
    with server.send(ENDLESS | {"prompt": [SUM, SUM], "n": 3, "stream": stream}):
        until(lambda: server.metrics()["samples_waiting"] == (6 if paused else 2))
        assert server.metrics()["samples_running"] == (0 if paused else 4)
    server.wait_until_idle()
    assert server.metrics()["samples_finished_total:abort"] == 6


def test_a_stalled_reader_blocks_nobody_and_loses_nothing(demo):
    demo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = ENDLESS | {"n": 8, "max_tokens": 200, "max_loops": 1, "logprobs": 20, "stream": True}
    with demo.send(body) as stalled:
        until(lambda: demo.metrics()["samples_finished_total:length"] == 8)
        buffered = max(each.transport.get_write_buffer_size() for each in list(demo.server.server_state.connections))
        assert demo.complete(SUM).choices[0].text == WORKING
        until(lambda: demo.metrics()["replies_unsent"] == 1)
        assert demo.metrics()["open_samples"] == 0
        response = http.client.HTTPResponse(stalled)
        response.begin()
        data = response.read()
    assert 2**16 <= buffered < len(data) / 4
    assert len(joined(events(data), "exit_depths")) == 8 * 200


def test_a_reader_that_catches_up_holds_nobody_up(demo, monkeypatch):
    """Formatting its backlog is made to take as long as another call does."""
    columns, started, may_end = LogprobFormatter.columns, threading.Event(), threading.Event()

    def slow_columns(self, tokens, *rest):
        if len(tokens) > 128:
            started.set()
            may_end.wait(PATIENCE)
        return columns(self, tokens, *rest)

    demo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with demo.send(ENDLESS | {"n": 4, "max_tokens": 300, "max_loops": 1, "logprobs": 20, "stream": True}) as stalled:
        until(lambda: demo.metrics()["samples_finished_total:length"] == 4)
        monkeypatch.setattr(LogprobFormatter, "columns", slow_columns)
        response = http.client.HTTPResponse(stalled)
        response.begin()
        with ThreadPoolExecutor(1) as reader:
            data = reader.submit(response.read)
            try:
                assert started.wait(PATIENCE)
                assert demo.later("/v1/completions", {"prompt": SUM}).result(PATIENCE / 4).status == 200
            finally:
                may_end.set()
    assert len(joined(events(data.result()), "exit_depths")) == 4 * 300


@pytest.mark.parametrize(
    ("fields", "on_threads"),
    [
        ({"prompt": [49] * 20, "logprobs": 1}, []),
        ({"prompt": [49] * 20, "user": "x" * 9000}, []),
        ({"prompt": [[49]] * 2, "max_tokens": 1, "exit_trace": [1] * 3000}, ["_prepare"]),
        ({"prompt": SUM, "user": "x" * 9000}, ["_prepare"]),
        ({"prompt": [49] * 20, "user": "x" * 9000, "completion": "1"}, ["_prepare"]),
        ({"prompt": [49] * 20, "user": "x" * 40_000}, ["parse", "_prepare"]),
        ({"prompt": SUM, "logprobs": 20, "max_tokens": 30, "ignore_eos": True}, ["_next_batch"]),
        ({"prompt": SUM, "logprobs": 0, "echo": True}, ["_next_batch"]),
    ],
)
def test_only_slow_work_leaves_the_event_loop(demo, monkeypatch, fields, on_threads):
    found, submit = [], ThreadPoolExecutor.submit

    def watched(pool, work, *arguments):
        found.append(getattr(work, "func", work).__name__)
        return submit(pool, work, *arguments)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", watched)
    assert demo.post("/v1/completions", fields).status == 200
    assert found == on_threads


def test_tokenising_a_huge_prompt_holds_nobody_up(demo, monkeypatch):
    """The tokenizer is made to take as long as another stream does."""
    encode, started, may_end = demo.engine.tokenizer.encode, threading.Semaphore(0), threading.Event()

    def slow_encode(text, *arguments, **options):
        if len(text) > 5000:
            started.release()
            may_end.wait(PATIENCE)
        return encode(text, *arguments, **options)

    monkeypatch.setattr(demo.engine.tokenizer, "encode", slow_encode)
    huge = [demo.later(path, {"prompt": "1" * 20_000}) for path in ("/v1/completions", "/tokenize")]
    assert all(started.acquire(timeout=PATIENCE) for _ in huge)
    assert "".join(chunk.choices[0].text for chunk in demo.complete(SUM, stream=True)) == WORKING
    assert not any(answer.done() for answer in huge)
    may_end.set()
    assert [answer.result().status for answer in huge] == [400, 200]


def test_a_full_queue_answers_429_until_there_is_room(serve):
    server = serve(max_open_samples=3)
    brake = Brake(server.engine)
    with server.send(ENDLESS | {"n": 2}):
        server.wait_until_running(2)
        with pytest.raises(openai.RateLimitError, match="the limit is 3") as caught:
            server.complete(SUM, n=2)
        assert caught.value.response.headers["retry-after"] == "1"
    server.wait_until_idle()
    brake.release()
    assert len(server.complete(SUM, n=3).choices) == 3


def test_an_engine_failure_ends_every_open_call(serve, monkeypatch):
    server = serve(enable_control=True)
    Brake(server.engine)
    whole, stream = server.later("/v1/completions", ENDLESS), server.complete(SUM, max_tokens=999, stream=True)
    server.wait_until_running(2)
    pausing = server.later("/pause?mode=wait")
    until(lambda: not server.thread.admitting)
    held = server.later("/v1/completions", ENDLESS)
    until(lambda: server.thread.held_samples == 1)
    monkeypatch.setattr(server.engine.worker.runner, "collect", lambda: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(stream)
    later = [server.post("/v1/completions", ENDLESS), server.post("/wake_up"), server.get("/health")]
    for answer in [whole.result(), held.result(), pausing.result(), *later]:
        assert answer.status == 503 and "the engine has failed" in answer.error["message"]
    assert (server.metrics()["engine_up"], server.service.samples.used) == (0, 0)


def test_logits_that_are_not_finite_fail_only_their_request(demo):
    demo.thread.call(lambda: write_unchecked(demo.engine, "lm_head.weight", torch.full((264, 128), torch.nan))).result()
    with pytest.raises(openai.InternalServerError, match="not finite"):
        demo.complete(SUM)
    with pytest.raises(openai.APIError, match="not finite"):
        list(demo.complete(SUM, stream=True))
    assert demo.get("/health").status == 200


@pytest.mark.parametrize("asleep", [False, True])
def test_what_cannot_drain_ends_with_an_error(serve, asleep):
    server = serve(enable_control=True, drain_timeout=86400 if asleep else 0)
    Brake(server.engine)
    stream = server.later("/v1/completions", ENDLESS | {"stream": True})
    server.wait_until_running(1)
    if asleep:
        server.control("/suspend")
    server.server.should_exit = True
    assert events(stream.result().data)[-1]["error"]["message"] == "the server is shutting down"
    server.stop()
    assert not server.engine.has_unfinished_requests()
