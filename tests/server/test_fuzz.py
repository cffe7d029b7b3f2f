import subprocess
import sys

import pytest

pytest.importorskip("schemathesis")

# A request waits for as long as the server is on hold, so the control routes have a run of their own.
PUBLIC = "^/(v1|inference|token|detokenize|health|metrics)"
# A wholly random body is nearly always refused for one field or another, and never reaches the engine.
# So two in three get a good prompt, and keep only a few of their other fields.
HOOKS = """
import random
import schemathesis

GOOD = {"/v1/completions": {"prompt": "1+2="}, "/v1/chat/completions": {"messages": [{"role": "user", "content": "1"}]}}
GOOD["/v1/responses"] = {"input": "1"}
GOOD["/inference/v1/generate"] = {"token_ids": [49, 43, 50, 61]}

@schemathesis.hook
def map_body(context, body):
    rng = random.Random(ascii(body))
    if not isinstance(body, dict) or rng.random() < 1 / 3:
        return body
    body = {name: value for name, value in body.items() if name != "model"}
    if isinstance(body.get("n"), int) and body["n"] > 0:
        body["n"] = body["n"] % 3 + 1
    if good := GOOD.get(context.operation.path):
        body = dict(rng.sample(list(body.items()), min(len(body), 3))) | good
    return body
"""


@pytest.mark.parametrize("selection", ["--include-path-regex", "--exclude-path-regex"], ids=["public", "control"])
def test_schemathesis_finds_no_server_error(serve, tmp_path, monkeypatch, selection):
    (tmp_path / "root").mkdir()
    (tmp_path / "hooks.py").write_text(HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    server = serve(engine={"max_model_len": 24}, enable_control=True, weights_root=tmp_path / "root")
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    command += [f"{server.url}/openapi.json", selection, PUBLIC, "--checks=not_a_server_error", "--seed=1"]
    command += ["--phases=fuzzing", "--max-examples=60", "--generation-database=none", "--request-timeout=120"]
    done = subprocess.run([*command, "--suppress-health-check=all"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert server.get("/health").status == 200
    assert server.server.server_state.total_requests > 100
    if selection == "--include-path-regex":
        found = server.metrics()
        assert found["generation_tokens_total"] > 0 and found["request_latency_seconds_count"] >= 10
