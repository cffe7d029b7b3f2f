"""The engine's log lines, and its ranges for profilers."""

import logging
import re
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from loopserve import LLM, SamplingParams
from loopserve.engine import log
from tests.conftest import SMALL
from tests.doubles import SimulatedGpu


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "loopserve")
    return lambda: [(record.levelname, record.getMessage()) for record in caplog.records]


def test_the_first_line_names_the_device_the_dtype_and_the_kv_capacity(make_llm, lines, device):
    engine = make_llm(device=device, kv_cache_memory_bytes=2**25).engine
    ((level, line),) = lines()
    place = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    assert level == "INFO" and line.startswith(f"Loaded 'demo' on {place}") and "in float32" in line
    assert f"holds {engine.stats().records_total // engine.num_loops:,} tokens" in line and "0.03 GiB" in line
    assert "No GPU" not in line


@pytest.mark.parametrize(
    ("capability", "cuda", "reason", "level"),
    [
        ((7, 5), "12.8", "Tesla T4 has compute capability 7.5", "WARNING"),
        (None, None, "built without CUDA", "INFO"),
        (None, "12.8", "CUDA_VISIBLE_DEVICES=''", "INFO"),
    ],
)
def test_it_says_why_no_gpu_is_used(monkeypatch, lines, capability, cuda, reason, level):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    assert LLM("demo", **SMALL).engine.device.type == "cpu"
    ((found, line),) = lines()
    assert found == level and "No GPU is used, because" in line and reason in line


def test_throughput_is_logged_once_an_interval_and_leaves_out_pauses(make_llm, monkeypatch, lines):
    llm, clock = make_llm(), SimpleNamespace(steps=count(), paused=0)
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=lambda: 100 + next(clock.steps) / 2 + clock.paused))
    for _ in range(2):
        llm.generate(["1+1=", "2+2="], SamplingParams(max_tokens=12, ignore_eos=True, min_loops=4))
        clock.paused += 3600
    found = [re.match(r"Generating (\S+) tokens/s. Samples: 2 running, 0 waiting", line) for _, line in lines()[1:]]
    # Two samples each get a token every four ticks, and a tick takes half a second.
    assert [float(match[1]) for match in found] == [1.0] * 4


def test_each_phase_has_a_range(make_llm):
    card, names = SimulatedGpu(), []
    card.trace = contextmanager(lambda name: iter([names.append(name)]))
    llm = make_llm(device=card)
    llm.generate("1+1=")
    llm.engine.suspend()
    llm.engine.update_weights(llm.engine.worker.folder)
    llm.close()
    assert names.count("launch") == names.count("wait") == names.count("process_outputs") > 0
    assert set(names) >= {"schedule", "suspend", "resume", "update_weights", "close"}


@pytest.mark.gpu
def test_on_a_gpu_the_ranges_are_nvtx_ranges(make_llm, monkeypatch):
    llm, names, push = make_llm(device="cuda"), [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: names.append(name) or push(name))
    llm.generate("1+1=")
    assert {"loopserve.schedule", "loopserve.launch", "loopserve.wait"} <= set(names)
