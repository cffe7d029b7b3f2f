"""Every engine that a test makes is audited while it runs, and again when the test ends."""

import gc
import importlib
import os
from functools import cache
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:  # one core for each worker, which its threads and subprocesses inherit
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from loopserve import LLM
from loopserve.engine import Engine
from loopserve.worker import worker
from loopserve.worker.memory import TorchRegion
from tests.doubles import SimulatedGpu
from tests.families import FAMILIES, write_family

AUDIT_EVERY = 17  # steps
HIGH_JUNK = 0x7FC0  # NaN in every float type, and a large integer. The simulated GPU's junk is negative.
JUNK_BYTES = 16 * 2**20  # covers a small engine's workspace. Touching all of a KV pool would take too long.
SMALL = {"max_num_seqs": 32, "max_num_batched_tokens": 96, "dtype": "float32"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Collections pass over what outlived the earlier files, which is mostly the libraries' million objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def audited_engines(monkeypatch):
    steps = {}
    start, advance, close = Engine.__init__, Engine._advance, Engine.close

    def audited_start(engine, config):
        start(engine, config)
        steps[engine] = 0

    def audited_advance(engine, *arguments):
        advance(engine, *arguments)
        steps[engine] = steps.get(engine, 0) + 1
        if steps[engine] % AUDIT_EVERY == 0 and engine.stats().record_bytes < 2**16:
            engine.audit()

    def audited_close(engine):
        try:
            if engine._out_of_service is None:
                engine.audit()
                stats = engine.stats()
                if not engine.has_unfinished_requests():
                    assert (stats.slots_used, stats.waiting) == (0, 0)
                    assert stats.records_free + stats.records_cached == stats.records_total
        finally:
            close(engine)

    monkeypatch.setattr(Engine, "__init__", audited_start)
    monkeypatch.setattr(Engine, "_advance", audited_advance)
    monkeypatch.setattr(Engine, "close", audited_close)
    yield
    for engine in list(steps):
        engine.close()


@pytest.fixture(scope="session", autouse=True)
def junk_in_new_regions():
    """A read of memory that was never written then fails in every run, and not only when the allocator reuses it."""

    def with_junk(take_memory):
        def taken(region, *arguments):
            take_memory(region, *arguments)
            if region.data.is_cpu:
                region.data[: min(len(region.data), JUNK_BYTES) // 2 * 2].view(torch.int16).fill_(HIGH_JUNK)

        return taken

    with pytest.MonkeyPatch.context() as patch:
        for name in ("__init__", "restore"):
            patch.setattr(TorchRegion, name, with_junk(getattr(TorchRegion, name)))
        yield


@pytest.fixture
def choose_kernels(monkeypatch):
    """Sets LOOPSERVE_KERNELS, which a process otherwise reads only once."""
    gpu_info = pytest.importorskip("loopserve.ops.triton.launch").gpu_info

    def choose(name):
        monkeypatch.setenv("LOOPSERVE_KERNELS", name)
        gpu_info.cache_clear()

    yield choose
    gpu_info.cache_clear()


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_name(request):
    return request.param


@pytest.fixture
def make_llm(monkeypatch):
    """A small float32 engine. `device` may also be "simulated", or a `Platform`."""

    def make(model="demo", device="cpu", **options):
        if device == "simulated":
            device = SimulatedGpu(late=options.get("command_route") != "copy")
        with monkeypatch.context() as patch:
            if not isinstance(device, str):
                patch.setattr(worker, "choose_platform", lambda _: device)
            return LLM(model, device=device if isinstance(device, str) else "cpu", **SMALL | options)

    return make


@pytest.fixture
def example(monkeypatch):
    """Imports a script by name, with its neighbours importable as they are when it is run."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """From a family's name to the folder of its tiny checkpoint."""
    return cache(lambda family: write_family(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def tiny_llama(checkpoints):
    return checkpoints("llama")


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def model(family, checkpoints):
    return checkpoints(family)
