import pytest

from tests.server.harness import SUM, WORKING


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
    assert len(control) == 9
    for ask, path in control:
        assert (ask(path, headers=headers).status, plain.post(path).status) == (403, 404)
    assert server.thread.stepping
