"""The `vllm` suite, with a fake vLLM in real processes."""

import json
import runpy
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import psutil
import pytest

from loopserve.bench import timing, vllm_process, workloads
from loopserve.bench.floor import Ceilings
from loopserve.bench.suites import measure, prepared
from loopserve.bench.vllm_process import VllmError, VllmProcess
from loopserve.bench.workloads import Workload
from loopserve.cli import main

WORKLOADS = [
    Workload("short", 4, 2, 2),
    Workload("long", 9, 2, 1),
    Workload("rollout", 4, 2, 1, waves=1, n=3),
    Workload("reasoning", 2, 3, 3, waves=1, longest_output=5),
]
DEMO = {"model": "demo", "device": "cpu", "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 16}


@pytest.fixture(autouse=True)
def events(monkeypatch, tmp_path):
    """Installs the fake, and returns a function that reads its log."""
    (tmp_path / "site/vllm").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("fake_vllm.py"), tmp_path / "site/vllm/__init__.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("FAKE_VLLM_LOG", str(log := tmp_path / "log"))
    monkeypatch.setitem(workloads.PRESETS, "cpu", replace(workloads.PRESETS["cpu"], throughput=WORKLOADS))
    monkeypatch.setattr("loopserve.bench.suites.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))
    return lambda: [json.loads(line, object_hook=Event) for line in log.read_text().splitlines()]


class Event(dict):
    __getattr__ = dict.__getitem__


def bench(capsys, *arguments):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in DEMO.items()]
    with pytest.raises(SystemExit) as ended:
        main(["bench", "--suite=vllm", "--repeats=1", *flags, *map(str, arguments)])
    return ended.value.code, capsys.readouterr()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_vllm_gets_our_requests_in_each_setting_with_the_device_to_itself(events):
    with prepared(DEMO, "cpu", [], [], 2) as (setup, _):
        engine, rows = setup.engine(), []
        for row in measure("vllm", setup):
            rows.append(row)
            starts = [event for event in events() if event.event == "start"]
            alive = [start for start in starts if is_alive(start.core)]
            assert alive == ([] if row["engine"] == "loopserve" else starts[-1:])
            assert engine._out_of_service == "the engine is closed"
        assert setup.engine(setup.formats._replace(kv_cache_dtype="int8")).config.kv_cache_dtype == "int8"

    compiling, (defaults, cascade, fp8) = starts[:3], starts[3:]
    memory = {"kv_cache_memory_bytes", "gpu_memory_utilization"}
    for start in (defaults, cascade, fp8):  # any other difference would miss vLLM's compile cache
        assert not memory & start.options.keys() and not start.imported
        (twin,) = [
            each for each in compiling if start.options == {k: v for k, v in each.options.items() if k not in memory}
        ]
        assert twin.variables == start.variables and memory < twin.options.keys()
    assert (defaults.config.model_type, defaults.config.architectures) == ("qwen3", ["OuroForCausalLM"])
    assert defaults.options.keys() == {"model", "load_format", "skip_tokenizer_init", "dtype", "max_model_len"}
    assert (cascade.options.disable_cascade_attn, cascade.variables.VLLM_USE_V2_MODEL_RUNNER) == (False, "0")
    assert (fp8.options.kv_cache_dtype, fp8.options.max_model_len) == ("fp8", 11)
    assert defaults.variables.VLLM_NO_USAGE_STATS == "1" and "VLLM_USE_V2_MODEL_RUNNER" not in defaults.variables

    child_events = [event for event in events() if event.pid == defaults.pid][1:]
    runs = [list(group) for event, group in groupby(child_events, lambda event: event.event) if event == "request"]
    assert len(runs) == 3 * len(WORKLOADS)  # a reset comes between a warm-up and each of two repeats
    for index, workload in enumerate(WORKLOADS):
        ours = [
            (prompt, params.max_tokens, params.temperature, params.top_p)
            for prompt, params in workload.requests(engine.info.shape)
        ]
        for run in runs[3 * index + 1 : 3 * index + 3]:
            assert [(each.prompt, each.max_tokens, each.temperature, each.top_p) for each in run] == ours
            assert max(each.running for each in run) == run[-1].running == workload.running
            assert all(each.ignore_eos for each in run)

    reasoning = {row["setting"]: row for row in rows if row["workload"] == "reasoning"}
    plain = ["full depth", "early exit"]
    assert list(reasoning) == ["defaults", "fp8 KV", *plain, *(f"{name}, int8 KV" for name in plain)]
    assert [row["setting"] for row in rows if row["workload"] == "rollout"] == ["defaults", "cascade attention", *plain]
    theirs, ours = [reasoning[name]["tokens_per_s"] for name in ("defaults", "fp8 KV")], reasoning["early exit"]
    assert ours["times_vllm_defaults"] == ours["tokens_per_s"] / theirs[0]
    assert ours["times_vllm_best"] == ours["tokens_per_s"] / max(theirs)


def test_a_crash_shows_the_log_and_loses_no_other_result(capsys, caplog, monkeypatch, tmp_path, events):
    monkeypatch.setenv("FAKE_VLLM_FAULT", "fp8 crashes")
    output = tmp_path / "out.json"
    code, _ = bench(capsys, "--workload=long", "--workload=reasoning", "--output", output)
    results = json.loads(output.read_text())
    (failed,) = [row for row in results["vllm"] if row["tokens_per_s"] is None]
    assert (code, failed["workload"], failed["setting"]) == (0, "reasoning", "fp8 KV")
    assert failed["error"] == "vLLM ended with status 1" and "an illegal memory access" in caplog.text
    ours = [row for row in results["vllm"] if row["engine"] == "loopserve"]
    assert {(row["workload"], row["times_vllm_best"] is None) for row in ours} == {("long", False), ("reasoning", True)}
    assert not any(is_alive(event.core) for event in events() if event.event == "start")

    plot = runpy.run_path(Path(__file__).parents[2] / "examples/plot_bench.py")
    bars, long = plot["read_bars"]([results]), [row for row in results["vllm"] if row["workload"] == "long"]
    assert list(bars) == ["long\nat 1\n(fp8 KV)", "reasoning\nat 3"]
    assert bars["long\nat 1\n(fp8 KV)"] == dict(
        zip(plot["COLOURS"], (row["tokens_per_s"] for row in long), strict=True)
    )
    plot["main"]([str(output), "--output", str(tmp_path / "vllm.svg")])
    assert plot["VLLM_OPTION"] in (tmp_path / "vllm.svg").read_text()


def test_outputs_of_another_length_give_no_rate(monkeypatch):
    monkeypatch.setenv("FAKE_VLLM_FAULT", "a token short")
    with prepared(DEMO, "cpu", ["reasoning"], [], 1) as (setup, _), closing(measure("vllm", setup)) as rows:
        row = next(rows)
    assert row["tokens_per_s"] is None and "11 tokens for 12" in row["error"]


def test_a_run_that_is_cut_off_has_printed_and_saved_what_it_has(capsys, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(timing, "run", interrupt)
    code, printed = bench(capsys, "--workload=short", "--output", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["vllm"]
    assert code != 0 and row["tokens_per_s"] > 0
    assert "engine vLLM 0.0, setting defaults, tokens/s" in printed.err


def test_a_process_that_hangs_is_given_up(monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_VLLM_FAULT", "cascade hangs")
    monkeypatch.setattr(vllm_process, "SILENCE_SECONDS", 0.3)
    (tmp_path / "config.json").write_text("{}")
    job = {"options": {"model": str(tmp_path), "disable_cascade_attn": False}}
    with (
        closing(VllmProcess(sys.executable, tmp_path, job, {})) as process,
        pytest.raises(VllmError, match="no result"),
    ):
        process.begin()
        process.result()


def test_the_speculation_suite_shows_vllm_if_it_is_given_one(monkeypatch):
    speculated = [Workload("long", 4, 3, 1, waves=1, mix=workloads.FULL_DEPTH)]
    monkeypatch.setitem(workloads.PRESETS, "cpu", replace(workloads.PRESETS["cpu"], speculated=speculated))
    with prepared(DEMO, "cpu", [], [], 1, sys.executable) as (setup, _):
        rates = {row["vllm_tokens_per_s"] for row in measure("speculation", setup)}
    assert len(rates) == 1 and rates.pop() > 0


def test_without_vllm_the_suite_says_so_before_any_work(capsys, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    python.chmod(0o755)
    code, printed = bench(capsys, "--suite=throughput", "--vllm-python", python)
    assert (code, printed.out) == (1, "")
    assert f"needs vLLM, and {python} has none" in printed.err
