import pytest
from fastapi.testclient import TestClient

from loopserve import AsyncLLM
from loopserve.errors import ConfigError
from loopserve.server import create_app
from tests.server.harness import SUM, WORKING

FOREIGN = [
    {"origin": "https://other.example"},
    {"origin": "null"},
    {"origin": ""},
    {"origin": "http://localhost:1"},
    {"origin": "http://127.0.0.1.other.example"},
    {"origin": "https://other.example", "sec-fetch-site": "same-origin"},
    {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
    {"host": "other.example"},
    {"host": "other.example:80", "origin": "http://other.example:80"},
    {"host": "other.example", "x-forwarded-host": "localhost", "x-forwarded-for": "127.0.0.1"},
    {"host": "localhost.other.example"},
    {"host": "other.example@localhost"},
    {"host": "\xe9"},
]


def routes(server, headers=None):
    paths = server.get("/openapi.json", headers).json["paths"]
    return [(getattr(server, method), path) for path, methods in paths.items() for method in methods]


def test_the_key_guards_all_but_health_and_the_page(serve):
    server = serve(api_key="secret", enable_control=True)
    guarded = [route for route in routes(server, {"authorization": "bearer secret"}) if route[1] != "/health"]
    assert len(guarded) > 15
    for ask, path in [*guarded, (server.get, "/openapi.json"), (server.get, "//metrics")]:
        for given in (None, "Bearer ", "Bearer secre", "Bearer secret2", "Basic secret", "Bearer \xe9"):
            answer = ask(path, headers=given and {"authorization": given})
            assert (answer.status, answer.error["code"]) == (401, "invalid_api_key"), path
    assert (server.get("/health").status, server.get("/").status) == (200, 200)
    assert server.complete(SUM).choices[0].text == WORKING


def test_without_a_key_an_empty_token_is_fine(demo):
    assert demo.get("/v1/models", {"authorization": "Bearer "}).status == 200


@pytest.mark.parametrize("header", ["other origin", "own origin", "null origin", "fetch metadata"])
def test_control_needs_its_flag_and_is_closed_to_web_pages(serve, header):
    plain, server = serve(), serve(enable_control=True)
    public = {path for _, path in routes(plain)}
    control = [(ask, path) for ask, path in routes(server) if path not in public]
    headers = {
        "other origin": {"origin": "https://example.org"},
        "own origin": {"origin": server.url},
        "null origin": {"origin": "null"},
        "fetch metadata": {"sec-fetch-site": "cross-site"},
    }[header]
    assert len(control) == 10
    for ask, path in control:
        without_flag = 403 if path == "/update_weights" else 404  # prime-rl would take no notice of a 404
        assert (ask(path, headers=headers).status, plain.post(path).status) == (403, without_flag)
    assert server.thread.stepping


def test_without_a_key_every_route_refuses_other_pages(serve):
    server = serve(enable_control=True)
    for ask, path in [*routes(server), (server.get, "/"), (server.get, "/openapi.json")]:
        for headers in FOREIGN:
            answer = ask(path, headers=headers)
            assert answer.status == 403 and "--allowed-origins" in answer.error["message"], (path, headers)


def test_without_a_key_the_servers_page_links_and_port_forwards_pass(demo):
    hosts = ["LOCALHOST:9000", "localhost.", "a.localhost", "[::1]:9000", "0.0.0.0:8000", "192.0.2.7:9000"]
    for headers in [
        *({"host": host} for host in [*hosts, "host.docker.internal:8000"]),
        *({"host": host, "origin": f"http://{host}"} for host in hosts),
        {"origin": demo.url},
        {"origin": f"http://localhost:{demo.port}"},
        {"sec-fetch-site": "same-origin", "sec-fetch-mode": "cors"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"},
    ]:
        assert demo.get("/v1/models", headers).status == 200, headers


def test_a_proxy_passes_with_the_flag_that_the_refusal_names(serve):
    plain, host, origin = serve(), {"host": "llm.example"}, {"origin": "https://llm.example"}
    for headers, flag in ((host | {"x-forwarded-proto": "https"}, "https://llm.example"), (origin, origin["origin"])):
        assert f"--allowed-origins {flag} " in plain.get("/health", headers).error["message"]
    server = serve(allowed_origins=["https://llm.example"])
    assert [server.get("/health", headers).status for headers in (host, origin, host | origin)] == [200] * 3
    assert {server.get("/health", headers).status for headers in FOREIGN} == {403}


@pytest.mark.parametrize("settings", [{"api_key": "secret"}, {"host": "0.0.0.0"}, {"allowed_origins": ["*"]}], ids=str)
def test_a_server_that_is_keyed_or_open_on_purpose_takes_any_host(serve, settings):
    server, key = serve(**settings), {"authorization": "Bearer secret"}  # the harness always binds to loopback
    assert {server.get("/v1/models", headers | key).status for headers in FOREIGN} == {200}


def test_an_app_is_guarded_unless_the_call_arrives_from_the_network(make_llm):
    llm = AsyncLLM.from_engine(make_llm().engine)

    def statuses(url, **settings):
        client = TestClient(create_app(llm, **settings), url)
        return [client.get("/v1/models", headers=headers).status_code for headers in ({}, FOREIGN[0], FOREIGN[7])]

    assert statuses("http://testserver") == statuses("http://127.0.0.1") == [200, 403, 403]
    assert statuses("http://192.0.2.7") == statuses("http://127.0.0.1", allowed_origins=[FOREIGN[0]["origin"]])
    assert statuses("http://192.0.2.7") == [200] * 3


def test_an_app_takes_its_key_from_the_environment(make_llm, monkeypatch):
    llm = AsyncLLM.from_engine(make_llm().engine)

    def admitted(**settings):
        client, keys = TestClient(create_app(llm, **settings)), ("theirs", "ours", "given")
        return [key for key in keys if client.get("/version", headers={"authorization": f"Bearer {key}"}).is_success]

    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert admitted() == ["theirs"]
    monkeypatch.setenv("LOOPSERVE_API_KEY", "ours")
    assert (admitted(), admitted(api_key="given")) == (["ours"], ["given"])
    monkeypatch.setenv("LOOPSERVE_API_KEY", "")
    for settings in ({}, {"api_key": 5}, {"api_key": "given", "enable_control": "false"}):
        with pytest.raises(ConfigError):
            create_app(llm, **settings)
