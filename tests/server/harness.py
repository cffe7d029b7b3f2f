"""A server on a thread, and ways to talk to it."""

import asyncio
import http.client
import json
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import openai
import uvicorn
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from loopserve import AsyncLLM
from loopserve.bench.http_client import post
from loopserve.server import create_app
from loopserve.server.lifecycle import Server
from loopserve.server.settings import ServerSettings, bind, url_of

PATIENCE = 120  # seconds; only a test that fails waits this long
SUM, WORKING = "96+149-30=", "245-30=215"
ENDLESS = {"prompt": SUM, "max_tokens": 2000, "ignore_eos": True, "temperature": 0}
OFFER = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}  # as Java sends


def until(condition):
    """It asks less often as time passes, since asking for the metrics takes the GIL from the engine."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        assert waited < PATIENCE, "gave up waiting"
        time.sleep(min(0.002 + waited / 4, 0.05))


def events(data):
    """The JSON of a whole stream."""
    *found, done = [line.removeprefix(b"data: ") for line in data.splitlines() if line.startswith(b"data: ")]
    assert done == b"[DONE]"
    return list(map(json.loads, found))


def joined(chunks, field):
    parts = [choice[field] for chunk in chunks for choice in chunk["choices"]]
    return "".join(parts) if field == "text" else [item for part in parts for item in part]


class Answer(NamedTuple):
    status: int
    data: bytes
    headers: http.client.HTTPMessage

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        (error,) = self.json.values()
        assert error.keys() == {"message", "type", "param", "code"}
        return error


def ask(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return Answer(response.status, response.read(), response.headers)
    finally:
        connection.close()


class Served:
    def __init__(self, engine, **settings):
        self.engine, self.listener = engine, bind("127.0.0.1", 0)
        self.url, self.port = url_of(self.listener), self.listener.getsockname()[1]
        self.server = Server(engine, ServerSettings(**settings))
        self.service, self.model = self.server.service, self.server.service.model
        self.thread, self.router = self.service.llm._thread, self.service.llm._router
        key = settings.get("api_key", "none")
        # Plain HTTP needs none of the certificates that a client would otherwise load.
        transport = openai.DefaultHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=transport
        )
        self._callers = ThreadPoolExecutor(16)
        self._thread = threading.Thread(target=self.server.run, args=([self.listener],), daemon=True)
        self._thread.start()
        until(lambda: self.server.started)

    def stop(self):
        self.server.should_exit = True
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        self.client.close()
        self._callers.shutdown()

    def get(self, path, headers=None):
        return ask(self.port, "GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return ask(self.port, "POST", path, body, headers)

    def control(self, path, body=None):
        answer = self.post(path, body)
        assert answer.status == 200, answer.data
        return answer.json

    def later(self, path, body=None):
        """A future of the answer."""
        return self._callers.submit(self.post, path, body)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **{"temperature": 0} | fields)

    def chat(self, messages, **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model=self.model, messages=messages, **{"temperature": 0} | fields)

    def send(self, body, path="/v1/completions"):
        """A socket on which a call has been made, and nothing read."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(post(path, body))
        return connection

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        return {
            ":".join([sample.name.removeprefix("loopserve_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_until_running(self, samples):
        until(lambda: self.thread.stats.slots_used == samples)

    def wait_until_idle(self):
        until(lambda: not self.service.samples.used and not self.router.routes)
        until(lambda: self.service.tokens.used == self.service.logprobs.used == self.service.intake.bytes.used == 0)
        until(lambda: self.service.bytes.used == self.service.grammars.used == 0)
        stats = self.thread.call(self.engine.stats).result()
        assert (stats.slots_used, stats.waiting, self.thread.held_samples) == (0, 0, 0)
        assert stats.records_free + stats.records_cached == stats.records_total
        assert not self.engine.has_unfinished_requests()


@contextmanager
def mounted(engine, http="auto"):
    """Somebody else's uvicorn, with the app under `/llm`."""
    llm, app, listener = AsyncLLM.from_engine(engine), FastAPI(), bind("127.0.0.1", 0)
    app.mount("/llm", create_app(llm))
    server = uvicorn.Server(uvicorn.Config(app, http=http, log_config=None, ws="none"))
    server.url, server.port = url_of(listener), listener.getsockname()[1]

    async def serve():
        async with llm:
            await server.serve([listener])

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    try:
        until(lambda: server.started)
        yield server
    finally:
        server.should_exit = True
        thread.join()


class Brake:
    """Makes an engine's steps slow until it is released, so that a request is still open when a test needs it."""

    def __init__(self, engine):
        self._released, step = threading.Event(), engine.step

        def slow_step(*arguments):
            self._released.wait(0.05)
            return step(*arguments)

        engine.step = slow_step

    def release(self):
        self._released.set()
