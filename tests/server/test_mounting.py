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
from tests.server.harness import SUM, WORKING, events, joined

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


def test_the_page_asks_below_its_own_prefix(client):
    paths = set(re.findall(r'"(/?v1/[a-z/]+)"', client.get("/llm").text))
    assert paths and all(urljoin("/llm/", path).startswith("/llm/v1/") for path in paths)
