"""`loopserve generate --replicas`."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from loopserve.replicas import engine
from tests.cli.conftest import plain_terminal, run  # noqa: F401
from tests.replicas.doubles import InProcessActor, InProcessCluster
from tests.replicas.processes import alive, family, titled, wait_until

# ruff: noqa: F811  (the imported fixtures)

# Every Python process under the command loads this. It notes each host that one asks for, and lets none out.
GUARD = """
import sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with open(__file__ + ".hosts", "a") as file:
        print(host, file=file)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError("not loopback")

sys.addaudithook(guard)
"""


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@contextmanager
def started(folder, *arguments):
    (folder / "sitecustomize.py").write_text(GUARD)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def generate(folder, *arguments):
    return started(folder, "-m", "loopserve", "generate", "--device", "cpu", *arguments)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture
def two_cpus(needs_ray, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2}))


def test_a_job_outlives_a_killed_replica_stays_on_loopback_and_leaves_no_process(two_cpus, run, tmp_path):
    flags = [*(f"{number}+1=" for number in range(24)), "-o", "-", "-n", 2, "--seed", 5, "--temperature", 2]
    flags += ["--max-tokens", 8, "--ignore-eos"]
    with generate(tmp_path, *flags, "--replicas", 2, "--max-num-seqs", 4) as process:
        first = process.stdout.readline()
        assert first, process.stderr.read()
        process.send_signal(signal.SIGSTOP)  # so the job cannot end while it is looked at
        everyone = family(process.pid)
        sockets = [one for member in [psutil.Process(process.pid), *everyone] for one in member.net_connections()]
        assert not titled(everyone, "dashboard.py")
        titled(everyone, "ray::Replica")[0].kill()
        process.send_signal(signal.SIGCONT)
        out, err = first + process.stdout.read(), process.stderr.read()
        assert process.wait() == 0, err
    assert not alive(everyone)
    assert err.startswith("Going on with 1, as replica") and "Wrote 48 results" in err
    assert records(out) == records(run("generate", *flags).out)
    assert sockets and all(is_loopback(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end)
    assert set((tmp_path / "sitecustomize.py.hosts").read_text().split()) <= {"127.0.0.1", "::1", "localhost"}


def test_a_signal_to_the_whole_process_group_keeps_what_has_finished(two_cpus, tmp_path):
    # The stop string ends all but the second. The third ends before the first, so it waits behind the second.
    flags = ["96+149-30=", "1+1=", "200+15=", "--ignore-eos", "--stop", "215", "--max-tokens", 2000, "-o", "-"]
    with generate(tmp_path, *flags, "--replicas", 1) as process:
        first = process.stdout.readline()
        everyone = family(process.pid)
        assert titled(everyone, "ray::Replica")
        os.killpg(process.pid, signal.SIGTERM)
        out, err = first + process.stdout.read(), process.stderr.read()
        assert (process.wait(), err) == (130, "Interrupted: kept 2 of 3 results in standard output\n")
    assert [(line["prompt_index"], line["text"]) for line in records(out)] == [(0, "245-30="), (2, "")]
    assert not alive(everyone)


def test_a_local_ray_ends_when_its_owner_is_killed(needs_ray, tmp_path):
    script = "import time, loopserve.replicas.local as m; print(m.LocalRay(1).address, flush=True); time.sleep(600)"
    with started(tmp_path, "-c", script) as process:
        assert process.stdout.readline().startswith("127.0.0.1:")
        everyone = family(process.pid)
        assert titled(everyone, "raylet")
    wait_until(lambda: not alive(everyone), 30)


@pytest.fixture
def actors(monkeypatch):
    actors = [InProcessActor(), InProcessActor()]
    monkeypatch.setattr(engine, "_open_cluster", lambda *_: InProcessCluster(actors))
    return actors


def test_the_screen_shows_the_same_answers_scores_and_figures(run, actors):
    def shown(*flags):
        out = run("generate", "96+149-30=", "1+1=", "-n", 2, "--logprobs", 0, "--prompt-logprobs", 0, *flags).out
        return [line.split()[0] if line.startswith("  ") else line for line in out.splitlines() if "/s" not in line]

    assert shown("--replicas", 2) == shown()
    assert all(actor.results for actor in actors)


def test_the_window_fills_every_replica(run, actors):
    held = []
    actors[1].before = lambda method, *_: (
        method == "work" and held.append(sum(len(a.replica._requests) for a in actors))
    )
    assert run("generate", *["96+149-30="] * 12, "-o", "-", "--replicas", 2, "--max-num-seqs", 2).status == 0
    assert max(held) > 4


def test_a_bad_row_is_named_before_any_runs(run, actors):
    rows = '{"prompt": "1+1="}\n{"prompt_token_ids": [99999]}\n'
    status, out, err = run("generate", "-i", "-", "-o", "-", "--replicas", 2, stdin=rows)
    assert (status, out) == (1, "")
    assert "line 2: each token id" in err
    assert [actor.engine.stats().ticks for actor in actors] == [0, 0]


def test_losing_all_keeps_what_has_finished(run, actors):
    for actor in actors:
        actor.die_in("work", when=lambda: len(actors[0].results) + len(actors[1].results) >= 4)
    status, out, err = run("generate", *["1+1="] * 20, "-o", "-", "--replicas", 2, "--max-num-seqs", 1)
    assert status == 1 and "error: no replica is left" in err
    assert 4 <= len(records(out)) < 20


@pytest.mark.parametrize(
    ("flags", "message"), [(["--replicas", 0], "--replicas must be"), (["--ray-address", "auto"], "needs --replicas")]
)
def test_bad_flags(run, flags, message):
    status, _, err = run("generate", *flags)
    assert status == 1 and message in err


def test_ray_is_not_imported_until_replicas_start():
    script = "import sys, loopserve.cli; from loopserve import *; ReplicatedLLM; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
