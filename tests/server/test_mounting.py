"""The server's app, inside somebody else's."""

import asyncio
import re
from contextlib import asynccontextmanager
from urllib.parse import urljoin

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from loopserve import AsyncLLM, SamplingParams
from loopserve.server import create_app
from tests.server.harness import OFFER, SUM, WORKING, ask, events, joined, mounted

KEY = {"authorization": "Bearer secret"}
BODY = {"prompt": SUM, "temperature": 0}


@pytest.fixture
def client(make_llm):
    llm = AsyncLLM.from_engine(make_llm().engine)

    @asynccontextmanager
    async def lifespan(_):
        async with llm:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/llm", create_app(llm, api_key="secret", enable_control=True, served_model_name="sums"))

    @app.get("/own")
    async def app_route():
        outputs = [output async for output in llm.generate(SUM, SamplingParams(temperature=0))]
        return [outputs[-1].outputs[0].text, await asyncio.ensure_future(llm.is_paused())]

    with TestClient(app) as client:
        yield client


def test_its_routes_and_the_hosts_share_one_engine(client):
    answer = client.post("/llm/v1/completions", json=BODY, headers=KEY).json()
    assert (answer["model"], answer["choices"][0]["text"]) == ("sums", WORKING)
    streamed = client.post("/llm/v1/completions", json=BODY | {"stream": True}, headers=KEY)
    assert joined(events(streamed.content), "text") == WORKING
    assert client.get("/own").json() == [WORKING, False]
    assert client.post("/llm/suspend", headers=KEY).status_code == 200
    assert client.get("/llm/is_sleeping", headers=KEY).json() == {"is_sleeping": True}


def test_the_key_guards_the_same_routes_under_a_prefix(client):
    statuses = {path: client.get(f"/llm{path}").status_code for path in ("/", "/health", "/v1/models", "/metrics")}
    assert statuses == {"/": 200, "/health": 200, "/v1/models": 401, "/metrics": 401}
    assert client.post("/llm/v1/completions", json={"prompt": 5}, headers=KEY).json()["error"]["param"] == "prompt"


@pytest.mark.parametrize("announced", [{"content-length": "16"}, {"transfer-encoding": "chunked"}], ids=str)
def test_a_body_that_the_hosts_server_dropped_is_not_taken_for_none(client, announced):
    for path in ("/llm/v1/completions", "/llm/tokenize", "/llm/pause"):
        answer = client.post(path, headers=KEY | OFFER | announced)
        assert answer.status_code == 400 and "--http h11" in answer.json()["error"]["message"]
    assert client.get("/llm/is_paused", headers=KEY).json() == {"is_paused": False}
    assert client.post("/llm/pause?mode=keep", headers=KEY | OFFER).json() == {"status": "paused"}


def test_under_h11_an_offer_to_upgrade_keeps_its_body(make_llm):
    with mounted(make_llm().engine, "h11") as server:
        assert ask(server.port, "POST", "/llm/v1/completions", BODY, OFFER).json["choices"][0]["text"] == WORKING


def test_the_page_asks_below_its_own_prefix(client):
    paths = set(re.findall(r'"(/?v1/[a-z/]+)"', client.get("/llm").text))
    assert paths and all(urljoin("/llm/", path).startswith("/llm/v1/") for path in paths)
