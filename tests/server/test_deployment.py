"""Default loops, a path prefix, and the access log."""

import logging

import pytest

from tests.server.harness import SUM, ask

CHOSEN = {"exit_rule": "kl", "exit_threshold": 2.0, "max_loops": 3}
KEY = {"authorization": "Bearer secret"}


def test_every_route_takes_the_default_loops(serve, demo):
    server, greedy = serve(engine=CHOSEN), {"temperature": 0}
    wanted = demo.complete(SUM, max_tokens=4, extra_body=CHOSEN).choices[0].exit_depths
    assert wanted != demo.complete(SUM, max_tokens=4).choices[0].exit_depths
    for path, body in {
        "/v1/completions": {"prompt": SUM, "max_tokens": 4} | greedy,
        "/v1/chat/completions": {"messages": [{"role": "user", "content": SUM}], "max_tokens": 4} | greedy,
        "/v1/responses": {"input": SUM, "max_output_tokens": 4} | greedy,
        "/inference/v1/generate": {"token_ids": list(SUM.encode()), "sampling_params": {"max_tokens": 4} | greedy},
    }.items():
        answer = server.control(path, body)
        assert answer.get("choices", [answer])[0]["exit_depths"] == wanted, path
    (card,) = server.get("/v1/models").json["data"]
    assert [card[name] for name in ("exit_rule", "exit_threshold", "num_loops", "loop_limit")] == ["kl", 2, 3, 4]


@pytest.mark.parametrize("root", ["/team/llm/", "/v1"])
def test_routes_and_the_key_work_whether_or_not_a_proxy_removes_the_prefix(serve, root):
    server, prefix = serve(root_path=root, api_key="secret", enable_control=True), root.rstrip("/")
    for start in ("", prefix):
        statuses = {"/": 200, "/health": 200, "/v1/models": 401, "/v1/models/demo": 401, "/is_paused": 401}
        assert {path: server.get(start + path).status for path in statuses} == statuses
        assert {server.get(start + path, KEY).status for path in statuses} == {200}
        answer = server.post(f"{start}/v1/completions", {"prompt": "12+34=", "temperature": 0}, KEY)
        assert answer.json["choices"][0]["text"] == "46"
        assert server.get(f"{start}/openapi.json", KEY).json["servers"] == [{"url": prefix}]
        assert server.post(f"{start}/pause", None, KEY | {"origin": "https://example.org"}).status == 403
    assert server.get(prefix).data == server.get("/").data
    for path in (f"{prefix}x/health", f"{prefix}{prefix}/health"):
        assert (server.get(path).status, server.get(path, KEY).status) == (401, 404)


def test_the_origin_guard_works_under_a_prefix(serve):
    server = serve(root_path="/llm", allowed_origins=["https://example.org"])
    for path in ("/v1/models", "/llm/v1/models"):
        assert server.get(path, {"host": "example.org", "origin": "https://example.org"}).status == 200
        assert server.get(path, {"host": "example.org", "origin": "https://example.com"}).status == 403
        assert server.get(path, {"host": "example.com"}).status == 403


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_only_health_probes_that_fail_are_logged(serve, caplog, monkeypatch, prefix):
    monkeypatch.setattr(logging.getLogger("uvicorn.access"), "disabled", False)
    caplog.set_level("INFO", "uvicorn.access")
    server = serve(root_path=prefix)
    for method, path in (("GET", "/health"), ("HEAD", f"{prefix}/health?probe=1"), ("GET", "/version")):
        assert ask(server.port, method, path).status == 200
    with monkeypatch.context() as patch:
        patch.setattr(server.thread, "failure", "broken")
        assert server.get("/health").status == 503
    lines = [record.getMessage().partition(" - ")[2] for record in caplog.records if record.name == "uvicorn.access"]
    assert lines == ['"GET /version HTTP/1.1" 200', '"GET /health HTTP/1.1" 503']
