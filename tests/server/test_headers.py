"""Request ids, CORS and /version."""

import pytest

import loopserve
from loopserve.cli.serve import ServerFlags
from loopserve.errors import ConfigError
from loopserve.server.settings import ServerSettings
from tests.server.harness import ENDLESS, SUM, Brake, ask, events

COMPLETIONS, BODY = "/v1/completions", {"prompt": SUM, "max_tokens": 1}
FRIEND = "https://app.example"


def test_the_version_is_the_packages(demo):
    assert demo.get("/version").json == {"version": loopserve.__version__}


def test_a_request_keeps_its_id_if_that_is_plain(demo):
    def id_of(header=None, **fields):
        answer = demo.post(COMPLETIONS, BODY | fields, header and {"x-request-id": header})
        first = events(answer.data)[0] if fields.get("stream") else answer.json
        assert [first["id"]] == [f"cmpl-{each}" for each in answer.headers.get_all("x-request-id")]
        return answer.headers["x-request-id"]

    assert [id_of("a"), id_of(request_id="b", stream=True), id_of("c", request_id="d")] == ["a", "b", "c"]
    assert [len(each) for each in {id_of(), id_of("\xe9"), id_of("a" * 201), id_of(request_id="")}] == [32] * 4
    answer = demo.post(COMPLETIONS, BODY | {"request_id": "a\r\nset-cookie: b"})
    assert (answer.json["id"], len(answer.headers["x-request-id"])) == ("cmpl-a\r\nset-cookie: b", 32)
    assert "set-cookie" not in answer.headers
    assert demo.post(COMPLETIONS, b"{", {"x-request-id": "e"}).headers["x-request-id"] == "e"


def test_open_calls_may_share_an_id(demo):
    Brake(demo.engine)
    with demo.send(ENDLESS | {"request_id": "same"}):
        demo.wait_until_running(1)
        assert demo.post(COMPLETIONS, BODY | {"request_id": "same"}).json["id"] == "cmpl-same"
        demo.wait_until_running(1)


def test_cors_opens_the_api_to_the_named_origins_only(serve):
    plain, server = serve(), serve(allowed_origins=[FRIEND], api_key="secret", enable_control=True)
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for target, origin, allowed in (
        (server, FRIEND, FRIEND),
        (server, "https://x.example", None),
        (plain, FRIEND, None),
    ):
        asked = ask(target.port, "OPTIONS", COMPLETIONS, None, preflight | {"origin": origin})
        answer = target.post(COMPLETIONS, BODY | {"stream": True}, {"origin": origin, "authorization": "Bearer secret"})
        assert (asked.status == 200, answer.headers["access-control-allow-origin"]) == (bool(allowed), allowed)
    refused = server.post(COMPLETIONS, BODY, {"origin": FRIEND})
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (401, FRIEND)
    assert server.post("/pause", None, {"origin": FRIEND, "authorization": "Bearer secret"}).status == 403


def test_cors_flags_take_json_or_commas_and_refuse_what_could_never_match():
    def settings(**flags):
        return ServerSettings(**ServerFlags(**flags).arguments())

    for text in (f'["{FRIEND}", "http://[::1]:3000"]', f"{FRIEND}, http://[::1]:3000"):
        assert settings(allowed_origins=text).allowed_origins == [FRIEND, "http://[::1]:3000"]
    for text in (f"{FRIEND}/", "app.example", "[1]", '["*"', "", "5"):
        with pytest.raises(ConfigError, match="--allowed-origins must be"):
            settings(allowed_origins=text)
    with pytest.raises(ConfigError, match="need --allowed-origins"):
        settings(allow_credentials=True)
