"""`loopserve serve` as a process."""

import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

from loopserve.cli import main
from tests.server.harness import PATIENCE, SUM, ask
from tests.test_install import ROOT


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code, capsys.readouterr()


@contextmanager
def served():
    """A process with a key in its environment, its port, and a client that has the key."""
    command = [sys.executable, "-m", "loopserve", "serve", "demo", "--port", "0", "--device", "cpu"]
    environment = os.environ | {"LOOPSERVE_API_KEY": "secret", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = (re.search(r"Serving demo at (http://127\.0\.0\.1:(\d+))$", line) for line in process.stderr)
            url, port = next(filter(None, ready)).groups()
            with openai.OpenAI(base_url=f"{url}/v1", api_key="secret") as client:
                yield process, int(port), client
        finally:
            process.kill()


def open_stream(client, **fields):
    return client.completions.create(model="demo", prompt=SUM, stream=True, extra_body={"ignore_eos": True}, **fields)


def test_sigterm_drains_and_then_exits():
    with served() as (process, port, client):
        assert ask(port, "GET", "/v1/models").status == ask(port, "GET", "/%0Aforged%1B").status == 401
        stream = open_stream(client, max_tokens=150)
        process.send_signal(signal.SIGTERM)
        assert sum(len(chunk.choices[0].exit_depths) for chunk in stream) == 150
        assert process.wait(PATIENCE) == 0
        log = process.stderr.read()
        assert "/%0Aforged%1B" in log and "secret" not in log and "Traceback" not in log


def test_a_second_ctrl_c_ends_open_streams():
    with served() as (process, _, client):
        stream = open_stream(client, max_tokens=2000, n=16)
        process.send_signal(signal.SIGINT)
        assert any("Shutting down" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.wait(PATIENCE) == 0 and "Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--port", 70000], "--port must be"),
        (["--root-path", "llm"], "--root-path must be"),
        (["--root-path", "/a/../b"], "--root-path must be"),
        (["--config", "no/such.yaml"], "cannot read no/such.yaml"),
        (["--exit-rule", "kl", "--port", 0], "needs an exit_threshold"),
        (["--host", ""], "--host must be"),
        (["--uvicorn-log-level", "loud"], "--uvicorn-log-level must be"),
        (["--no-enable-prompt-tokens-details", "--port", 0], "enable_prompt_tokens_details is not supported"),
        (["--no-enable-auto-tool-choice", "--port", 0], "enable_auto_tool_choice is not supported"),
        (["--enable-log-requests", "--port", 0], "enable_log_requests is not supported"),
        (["--max-open-bytes", 5], "--max-open-bytes must be"),
        (["--api-key", ""], "API key must be"),
        (["--weights-root", "."], "needs --enable-control"),
        (["--enable-control", "--weights-root", "no/such/folder"], "must be a folder"),
        (["demo", "--model", "demo"], "not both"),
        (["./no/such/model", "--port", 0], "does not exist"),
    ],
)
def test_bad_flags_get_one_message(capsys, arguments, cause):
    status, printed = run(capsys, "serve", *arguments)
    assert status == 1 and cause in printed.err


def test_a_taken_port_is_found_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, printed = run(capsys, "serve", "./no/such/model", "--port", taken.getsockname()[1])
    assert status == 1 and "cannot listen" in printed.err


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the second bind is refused")
def test_a_port_that_is_taken_while_the_model_loads_is_named():
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        port = rival.getsockname()[1]
        code = f"""
import socket
from loopserve.cli import main, serve
def bind(*address, bind=serve.bind):
    listener = bind(*address)
    socket.socket(fileno=socket.dup({rival.fileno()})).listen()
    return listener
serve.bind = bind
main(["serve", "--device", "cpu", "--port", "{port}"])
"""
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, pass_fds=[rival.fileno()], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and f"error: cannot listen on http://127.0.0.1:{port}" in done.stderr


def test_only_serve_needs_the_servers_packages():
    code = "import sys; sys.modules.update(fastapi=None, uvicorn=None, starlette=None); import loopserve.bench.suites"
    code += "; from loopserve.cli import main; main(['serve'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: the server needs fastapi, uvicorn")
    assert shlex.split(done.stderr.partition("'server': ")[2])[-3:] == ["install", "-e", f"{ROOT}[server]"]


def test_vllms_flags_for_the_access_log_and_the_docs_are_honoured(capsys, monkeypatch, serve):
    started = []
    monkeypatch.setattr("loopserve.server.lifecycle.run", lambda _, settings, __: started.append(settings))
    monkeypatch.setattr(calls := logging.getLogger("uvicorn.access"), "disabled", False)
    monkeypatch.setattr(uvicorn := logging.getLogger("uvicorn"), "level", uvicorn.level)
    flags = ["--disable-fastapi-docs", "--disable-uvicorn-access-log", "--uvicorn-log-level", "critical"]
    assert run(capsys, "serve", "--port", 0, "--device", "cpu", "--kv-cache-memory-bytes", "1MB", *flags)[0] == 0
    assert (calls.disabled, uvicorn.level) == (True, logging.CRITICAL)
    assert serve(has_openapi=started[0].has_openapi).get("/openapi.json").status == 404
