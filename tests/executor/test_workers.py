"""How ranks start, and how they end."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from loopserve import LLM, AsyncLLM, ConfigError, EngineStateError
from loopserve.executor import launch
from loopserve.worker import worker
from tests.checkpoints import OURO_RANDOM
from tests.driving import finish
from tests.executor.ranks import PP2, PROMPT, TP2, TP2_PP2, alive, assert_gone, endless, fail_once, start

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def workers(engine):
    return [psutil.Process(member.process.pid) for member in engine.executor.group.remotes]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("demo", {"tensor_parallel_size": 3}, r"tensor_parallel_size \(3\) does not divide the model's 4 attention"),
        (OURO_RANDOM, {"tensor_parallel_size": 4}, "2 KV heads"),
        ("demo", {"tensor_parallel_size": 2, "hf_overrides": {"intermediate_size": 7}}, "7 MLP channels"),
        ("demo", {"pipeline_parallel_size": 3}, "above the model's 2 layers"),
        ("huginn", {"pipeline_parallel_size": 2}, "cannot run in a pipeline: use tensor_parallel_size"),
        ("granite", {"pipeline_parallel_size": 2}, "GraniteHybrid models cannot be sharded"),
        ("demo", {"tensor_parallel_size": 2, "device": "cuda:0,cuda:1,cuda:2"}, "3 devices, and there are 2 ranks"),
        ("demo", {"tensor_parallel_size": 2, "device": "cpu,cuda:0"}, "must name GPUs"),
        ("demo", {"tensor_parallel_size": 2, "device": "cuda:99"}, "not available"),
    ],
)
def test_refusals_come_before_any_process(monkeypatch, checkpoints, model, options, message):
    monkeypatch.delattr(launch, "spawn")
    with pytest.raises(ConfigError, match=message):
        LLM(checkpoints(model) if model in ("huginn", "granite") else model, **{"device": "cpu"} | options)


def test_sizes_are_never_ignored(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ConfigError, match="torchrun has started 3 processes"):
        LLM(tensor_parallel_size=2)


def test_a_killed_rank_fails_the_open_requests_and_the_others_are_ended(make_group):
    engine = make_group(TP2_PP2).engine
    processes = workers(engine)
    start(engine, a=endless(200))
    processes[1].kill()
    began = time.monotonic()
    with pytest.raises(EngineStateError, match=r"rank 2 has died \(signal 9"):
        start(engine, 100)
    assert time.monotonic() - began < 3
    assert not any(map(alive, processes))
    with pytest.raises(EngineStateError, match="rank 2 has died"):
        engine.add_request("b", PROMPT)
    assert engine.abort_request("a") is not None
    engine.close()
    assert not any(region.resident for region in engine.worker.regions)


def test_a_hung_rank_fails_the_open_requests_within_the_timeout(make_group):
    engine = make_group(PP2).engine
    engine.executor.group.timeout = 1
    start(engine, a=endless(200))
    time.sleep(1.3)  # a caller that does not step is no hang, although a stage is waiting
    start(engine, 2)
    (process,) = workers(engine)
    process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    with pytest.raises(EngineStateError, match=r"its part of a tick within 1 s \(see rank_timeout\)"):
        start(engine, 100)
    assert 0.9 <= time.monotonic() - began < 4
    assert not alive(process)


def test_a_rank_that_dies_while_connecting_fails_the_start_at_once(make_group, groups, monkeypatch):
    (member,), stuck = groups(2).remotes, threading.Event()
    monkeypatch.setattr(worker, "Communicator", lambda *_: (member.process.kill(), stuck.wait(60)))
    began = time.monotonic()
    with pytest.raises(EngineStateError, match="rank 1 has died"):
        make_group(TP2)
    assert time.monotonic() - began < 20
    stuck.set()


def test_junk_from_an_aborted_link_is_never_an_index(make_group, monkeypatch):
    engine = make_group(PP2).engine
    link = engine.worker.communicator.links.previous
    monkeypatch.setattr(link, "broadcast", lambda data, real=link.broadcast: (real(data), data.fill_(-(2**30))))
    engine.add_request("a", PROMPT, endless(3))
    assert len(finish(engine)["a"].outputs[0].token_ids) == 3


def test_an_error_in_a_workers_tick_is_quoted(make_group):
    llm = make_group(TP2)
    processes = workers(llm.engine)
    fail_once(llm.engine, 1, "runner.follow", "RuntimeError")
    with pytest.raises(EngineStateError, match=r"rank 1 raised RuntimeError\('on purpose'\)"):
        llm.generate(PROMPT)
    assert not any(map(alive, processes))


def test_a_rank_that_dies_while_idle_shows_in_the_health_check():
    engine = LLM(device="cpu", tensor_parallel_size=2, kv_cache_memory_bytes=2**20, rank_timeout=7).engine
    llm = AsyncLLM.from_engine(engine)
    assert (engine.executor.group.timeout, llm.failure) == (7, None)
    workers(engine)[0].terminate()
    assert engine.executor.group._ended.wait(3)
    assert "rank 1 has died" in llm.failure
    assert not Path(engine.executor.group.folder).exists()


UNGUARDED = """
import os, signal, sys
from loopserve import LLM, SamplingParams

llm = LLM("demo", device="cpu", pipeline_parallel_size=2, kv_cache_memory_bytes=2**22)
if not os.fork():  # a child that ends must neither hang nor take the workers with it
    signal.alarm(30)
    sys.exit()
assert os.wait()[1] == 0
print(llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text, llm.engine.executor.group.folder)
llm.engine.add_request("open", "96+149-30=")
llm.engine.step()
sys.stdout.flush()
sys.stdin.read()
"""


def test_a_script_without_a_guard_stays_on_loopback_and_its_workers_die_with_it(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=ENVIRONMENT, text=True, **pipes) as driver:
        text, folder = driver.stdout.readline().split()
        (worker,) = psutil.Process(driver.pid).children(recursive=True)
        sockets = [*psutil.Process(driver.pid).net_connections(), *worker.net_connections()]
        driver.kill()
    assert text == "46"
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    assert_gone([worker])
    assert not Path(folder).exists()


def test_closing_or_dropping_an_engine_ends_its_workers(monkeypatch):
    monkeypatch.undo()  # the audit would keep the engine alive
    llm = LLM(device="cpu", pipeline_parallel_size=2, kv_cache_memory_bytes=2**20)
    processes = workers(llm.engine)
    start(llm.engine, 2, a=endless())
    del llm
    gc.collect()
    assert not any(map(alive, processes))


UNDER_TORCHRUN = """
import sys
from loopserve import LLM, SamplingParams
from loopserve.cli import main

with LLM("demo", device="cpu", pipeline_parallel_size=2, kv_cache_memory_bytes=2**22) as llm:
    llm.engine.suspend("recompute")
    llm.engine.resume()
    print("text", llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text, flush=True)
main(["generate", "96+149-30=", "--device", "cpu", "--tensor-parallel-size", "2", "--output", sys.argv[1]])
"""


def test_torchruns_processes_serve_a_script_and_then_the_command_line(tmp_path):
    (script := tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", script, tmp_path / "out.jsonl"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("text 46") == 1
    assert "245-30=215" in json.dumps(json.loads((tmp_path / "out.jsonl").read_text()))
