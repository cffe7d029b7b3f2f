"""What one call, or a few, can make the server hold and do."""

import http.client
import json
import logging
import socket
import threading

import pytest

from loopserve.server.bodies import Body
from loopserve.server.completions import CompletionCall
from loopserve.server.responses import ApiError
from loopserve.server.settings import (
    ENTRY_BYTES,
    LARGE_BODY_BYTES,
    MAX_BODY_ITEMS,
    MAX_BODY_VALUES,
    MAX_HEADER_BYTES,
    MAX_TOKENIZE,
    MAX_URL_BYTES,
)
from tests.server.harness import ENDLESS, PATIENCE, SUM, WORKING, Brake, events, joined, until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WIDE = {"prompt": "1" * 100, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 1, "max_loops": 1}
LARGE = {"prompt": SUM, "user": " " * (2 * LARGE_BODY_BYTES)}


def test_a_reply_that_could_be_huge_is_refused_before_any_work(demo):
    chat = {"messages": [{"role": "user", "content": "1+1"}], "logprobs": True, "top_logprobs": 20}
    for path, body in (
        (COMPLETIONS, WIDE | {"prompt": [49] * 2000, "n": 1024}),
        (COMPLETIONS, WIDE | {"prompt": [[49] * 2000] * 120, "n": 1, "stream": True}),
        (COMPLETIONS, ENDLESS | {"n": 1024, "logprobs": 5}),
        (CHAT, chat | {"n": 128}),
        (COMPLETIONS, {"prompt": [[49] * 2000] * 16, "n": 1024, "echo": True, "return_token_ids": True}),
    ):
        answer = demo.post(path, body)
        assert (answer.status, answer.error["code"]) == (400, "reply_too_large")
    assert demo.thread.stats.ticks == 0


@pytest.mark.parametrize("limit", [{"max_open_logprobs": 8000}, {"max_open_tokens": 4020}], ids=str)
def test_open_calls_share_a_budget(serve, limit):
    server, body = serve(**limit), ENDLESS | {"logprobs": 1}
    Brake(server.engine)
    assert server.post(COMPLETIONS, body | {"max_tokens": 2001}).status == 400
    with server.send(body), server.send(body):
        server.wait_until_running(2)
        assert server.post(COMPLETIONS, body | {"max_tokens": 1}).status == 429
        assert [server.metrics()[f"open_{name}"] for name in ("samples", "tokens", "logprobs")] == [2, 4020, 8000]
    server.wait_until_idle()
    assert server.post(COMPLETIONS, body | {"max_tokens": 1}).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_formatted_no_further_than_its_reader_came(demo, monkeypatch, stream):
    fill, filled = CompletionCall._fill, []
    monkeypatch.setattr(CompletionCall, "_fill", lambda *arguments: filled.append(fill(*arguments)))
    demo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with demo.send(WIDE | {"stream": stream}):
        until(lambda: filled and demo.metrics()["replies_unsent"] == 1)
    demo.wait_until_idle()
    assert len(filled) < WIDE["n"] / 2


def test_an_answer_in_many_batches_is_whole(demo):
    answer = demo.post(COMPLETIONS, WIDE)
    assert "content-length" not in answer.headers and answer.json["usage"]["completion_tokens"] == 64
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in answer.json["choices"]] == [101] * 64


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_never_returns_is_cut_off(demo, monkeypatch, stream):
    monkeypatch.setattr("loopserve.server.reply.STALL_SECONDS", 0.3)
    demo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with demo.send(WIDE | {"stream": stream}) as stalled:
        until(lambda: demo.metrics()["replies_dropped_total"] == 1)
        demo.wait_until_idle()
        response = http.client.HTTPResponse(stalled)
        response.begin()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_a_body_that_never_arrives_gets_408(demo, monkeypatch):
    monkeypatch.setattr("loopserve.server.intake.STALL_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", demo.port), PATIENCE) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_costly_json_is_refused_unparsed_but_text_that_looks_like_it_is_not(monkeypatch):
    class Labelled(Body):
        labels: list[str]

    labels = ["\\", '"[{,' * MAX_BODY_ITEMS, '\\"', "[" * MAX_BODY_ITEMS]
    assert Labelled.parse(json.dumps({"labels": labels}).encode()).labels == labels
    monkeypatch.setattr("loopserve.server.bodies.from_json", None)
    for item, count in (
        (b"[],", MAX_BODY_ITEMS),
        (b"{},", MAX_BODY_ITEMS),
        (b'"",', MAX_BODY_ITEMS),
        (b"1,", MAX_BODY_VALUES),
    ):
        with pytest.raises(ApiError, match="the limit is"):
            Labelled.parse(b'{"labels": ["\\\\", %b 1]}' % (item * count))


def test_text_past_the_limit_is_not_tokenised(demo, monkeypatch):
    monkeypatch.setattr(demo.engine.tokenizer, "max_token_chars", None)
    half = {"role": "user", "content": [{"type": "text", "text": "1" * (MAX_TOKENIZE // 2)}]}
    for path, body in ((COMPLETIONS, {"prompt": ["1", "1" * (MAX_TOKENIZE + 1)]}), (CHAT, {"messages": [half] * 2})):
        assert f"the limit is {MAX_TOKENIZE}" in demo.post(path, body).error["message"]


def test_large_bodies_take_turns_while_small_ones_pass(demo, monkeypatch):
    parse, entered, may_end = Body.parse.__func__, [], threading.Event()

    def slow_parse(cls, data):
        if len(data) > LARGE_BODY_BYTES:
            entered.append(cls)
            may_end.wait(PATIENCE)
        return parse(cls, data)

    monkeypatch.setattr(Body, "parse", classmethod(slow_parse))
    intake = demo.service.intake
    try:
        answers = [demo.later(COMPLETIONS, LARGE), demo.later("/tokenize", {"prompt": LARGE["user"]})]
        until(lambda: entered and intake._turn._waiters)
        assert demo.get("/health").status == 200 and demo.complete(SUM).choices[0].text == WORKING
        intake.bytes.limit = intake.bytes.used
        with demo.send(LARGE) as refused:
            assert refused.recv(4096).startswith(b"HTTP/1.1 429")
        assert len(entered) == 1
    finally:
        may_end.set()
    assert [answer.result().status for answer in answers] == [200, 200]


def test_a_forwarded_address_is_logged_only_if_it_is_one(serve, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    server = serve()
    for given in ("203.0.113.9", 'x - "GET /forged" 200\x9b2J\x85', "fe80::1%forged"):
        server.get("/v1/models", {"x-forwarded-for": given})
    logged = [record.args[0] for record in caplog.records if record.name == "uvicorn.access"]
    assert logged == ["203.0.113.9:0", "unknown:0", "fe80::1:0"]


def test_an_open_call_counts_its_body_and_each_prompts_copy_of_its_lists(demo):
    body, quota = ENDLESS | {"prompt": [SUM] * 3, "stop": ["x" * 4096, "y"], "logit_bias": {"1": 1}}, demo.service.bytes
    Brake(demo.engine)
    with demo.send(body):
        demo.wait_until_running(3)
        assert demo.metrics()["open_bytes"] == len(json.dumps(body)) + 3 * 3 * ENTRY_BYTES
        quota.limit = quota.used + 100
        assert demo.post(COMPLETIONS, body).error["code"] == "queue_full"
        assert demo.post(COMPLETIONS, {"prompt": SUM, "max_tokens": 1}).status == 200


def test_a_grammar_counts_once_for_as_long_as_any_call_has_it(demo):
    body, quota = ENDLESS | {"prompt": [SUM] * 2, "structured_outputs": {"regex": "a{1999}"}}, demo.service.grammars
    other = {"prompt": SUM, "max_tokens": 1, "structured_outputs": {"regex": "b"}}
    Brake(demo.engine)
    with demo.send(body):
        demo.wait_until_running(2)
        quota.limit = size = demo.metrics()["open_grammar_bytes"]
        assert demo.post(COMPLETIONS, body | {"max_tokens": 1}).status == 200
        assert demo.post(COMPLETIONS, other).error["code"] == "queue_full"
        assert quota.used == size > 0
    demo.wait_until_idle()
    assert demo.post(COMPLETIONS, other).status == 200


def test_lists_that_too_many_prompts_would_copy_are_refused(demo):
    body = {"prompt": ["1"] * 4096, "stop": ["a"] * 100, "logit_bias": dict.fromkeys(range(200), 1)}
    assert demo.post(COMPLETIONS, body).error["param"] == "logit_bias"
    assert demo.thread.stats.ticks == 0


def test_an_answer_that_outgrew_its_reservation_counts_until_it_is_read(demo, monkeypatch):
    monkeypatch.setattr("loopserve.server.calls._USUAL_ANSWER", 2)
    demo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = {"messages": [{"role": "user", "content": SUM}], "temperature": 0, "logprobs": True, "top_logprobs": 20}
    with demo.send(body | {"n": 64}, CHAT):
        until(lambda: demo.metrics()["replies_unsent"] == 1)
        assert demo.service.logprobs.used == 64 * (len(WORKING) + 1) * 21


def test_a_large_answer_of_a_token_route_counts_until_it_is_read_or_cut_off(demo, monkeypatch):
    body = {"tokens": [256] * 60_000}
    size = len(demo.post("/detokenize", body).data)
    demo.wait_until_idle()
    demo.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with demo.send(body, "/detokenize"):
        until(lambda: demo.service.bytes.used > size)
    demo.wait_until_idle()
    monkeypatch.setattr("loopserve.server.token_routes.STALL_SECONDS", 0.05)
    with demo.send(body, "/detokenize"):
        until(lambda: demo.metrics()["replies_dropped_total"] == 1)
        demo.wait_until_idle()


def test_the_url_and_the_headers_are_limited(demo):
    half = "a" * (MAX_HEADER_BYTES // 2)
    assert demo.post(COMPLETIONS, LARGE | {"max_tokens": 1}, {"cookie": half}).status == 200
    for path, headers, status in (("/" + "a" * MAX_URL_BYTES, {}, 414), ("/health", {"a": half, "b": half}, 431)):
        answer = demo.get(path, headers)
        assert answer.status == status and "the limit" in answer.error["message"]
    with socket.create_connection(("127.0.0.1", demo.port), PATIENCE) as connection:
        start = b"GET /health HTTP/1.1\r\nendless: "
        connection.sendall(start.ljust(MAX_URL_BYTES + 2 * MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 431")


def test_a_stream_looks_only_at_the_samples_that_have_news(serve, monkeypatch):
    server, n, seen = serve(engine={"max_num_seqs": 2}), 48, []
    monkeypatch.setattr("loopserve.server.calls.check_samples", seen.extend)
    body = {"prompt": SUM, "n": n, "max_tokens": 2, "max_loops": 1, "temperature": 0, "logprobs": 0}
    chunks = events(server.post(COMPLETIONS, body | {"stream": True}).data)
    ends = [choice["index"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    assert (sorted(ends), len(joined(chunks, "exit_depths"))) == (list(range(n)), 2 * n)
    assert n <= len(seen) <= 3 * n  # all at first, and then each for each of its tokens
