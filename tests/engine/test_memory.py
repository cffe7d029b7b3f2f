"""Budgets on small cards, in containers and where the GPU's memory is the host's, and closing a failed device."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from loopserve import DeviceMemoryError, SamplingParams
from loopserve.bench.setup import random_model
from loopserve.bench.shapes import SHAPES
from loopserve.checkpoint.quantization import MXFP8, NVFP4, read_quantization
from loopserve.config import EngineConfig
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.weights import WeightMap
from loopserve.models import model_from_config
from loopserve.planning.plan import DecodeReport
from loopserve.scheduler.scheduler import Scheduler
from loopserve.worker import platform
from loopserve.worker.host_memory import available_host_memory
from loopserve.worker.memory import measure
from loopserve.worker.sizing import plan_capacity
from loopserve.worker.workspace import Workspace
from tests.doubles import SimulatedGpu
from tests.driving import finish
from tests.scheduler.fake_device import sequence

GIB = 2**30


def card(monkeypatch, total, free, uses_host_memory=False):
    """A simulated GPU with a real one's budget."""
    gpu = SimulatedGpu()
    gpu.uses_host_memory = uses_host_memory
    gpu.kv_budget = lambda *arguments: platform.CudaPlatform.kv_budget(gpu, *arguments)
    gpu.memory_limit = lambda share: platform.CudaPlatform.memory_limit(gpu, share)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, total))
    return gpu


def nanbeige_on(monkeypatch, total, config=None, **options):
    """The capacity, and the bytes of everything."""
    model = model_from_config(SHAPES["nanbeige-4.2-3b"] | (config or {}))
    held = measure(lambda allocate: model.build(WeightMap(allocate, torch.bfloat16)))
    kv_cache, gpu = KVCache(model.shape, torch.bfloat16), card(monkeypatch, total, total - held - GIB // 2)
    capacity = plan_capacity(EngineConfig(**options), kv_cache, gpu, held)
    work = measure(lambda allocate: Workspace(allocate, kv_cache, capacity))
    return capacity, held + work + capacity.records * kv_cache.record_bytes


def test_the_default_batch_shrinks_to_fit_a_small_card_and_only_there(monkeypatch):
    small, taken = nanbeige_on(monkeypatch, 12 * GIB)
    assert 32 <= small.slots < 256 and 256 <= small.prefill_rows < 2048
    assert small.positions > 4096 and taken <= 0.9 * 12 * GIB
    large, _ = nanbeige_on(monkeypatch, 24 * GIB)
    assert (large.slots, large.prefill_rows) == (256, 2048)


def test_a_large_card_gets_more_slots_and_two_rows_for_each(monkeypatch):
    large, taken = nanbeige_on(monkeypatch, 80 * GIB, speculate=True)
    assert (large.slots, large.decode_rows) == (512, 1024) and taken <= 0.9 * 80 * GIB
    long_tables = {"config": {"num_loops": 16, "max_position_embeddings": 2**18}}
    for limit in ({"gpu_memory_utilization": 0.5}, {"kv_cache_memory_bytes": GIB}, long_tables):
        shared, _ = nanbeige_on(monkeypatch, 80 * GIB, speculate=True, **limit)
        assert (shared.slots, shared.decode_rows) == (256, 512)


def test_eight_long_requests_run_at_once_beside_inklings_published_weights_in_24_gib(monkeypatch):
    def packing_of(name):
        return None if ".experts." not in name else NVFP4 if int(name.split(".")[3]) < 20 else MXFP8

    model = model_from_config(SHAPES["inkling-2-mini"])
    held = measure(lambda allocate: model.build(WeightMap(allocate, torch.bfloat16, packing_of=packing_of)))
    assert held == pytest.approx(19.1e9, rel=0.01)
    sizes = {"max_model_len": 8192, "max_num_seqs": 8, "max_num_batched_tokens": 512}
    config, gpu = EngineConfig(gpu_memory_utilization=0.95, **sizes), card(monkeypatch, 24 * GIB, 47 * GIB // 2 - held)
    capacity = plan_capacity(config, KVCache(model.shape, torch.bfloat16), gpu, held)
    scheduler = Scheduler(replace(capacity, draft_width=1), caching=False)
    for index in range(8):
        scheduler.add(sequence([index] * 8190, 2, max_loops=capacity.loops))
    for _ in range(8 * 8192 // 512 * capacity.loops + 32):  # each decode row reports that it has done nothing
        slots = scheduler.schedule().decode_slots
        scheduler.update(DecodeReport._make([0 * slots] * len(DecodeReport._fields))._replace(slot=slots))
    assert (np.count_nonzero(scheduler.is_decoding), scheduler.preemptions) == (8, 0)


@pytest.mark.parametrize(("shape", "gigabytes", "tokens"), [("dory-4b-nvfp4", 8, 20000), ("ouro-1.4b", 12, 7600)])
def test_what_a_small_card_holds_with_the_default_options(monkeypatch, shape, gigabytes, tokens):
    model, packing_of = model_from_config(SHAPES[shape]), read_quantization(SHAPES[shape]).dummy_packing
    held = measure(lambda allocate: model.build(WeightMap(allocate, torch.bfloat16, packing_of=packing_of)))
    gpu = card(monkeypatch, gigabytes * 10**9, gigabytes * 10**9 - held - GIB // 2)
    capacity = plan_capacity(EngineConfig(), KVCache(model.shape, torch.bfloat16), gpu, held)
    assert capacity.slots >= 32 and capacity.tokens_in_pool(capacity.loops) >= tokens


def test_a_batch_size_that_was_asked_for_is_kept(monkeypatch):
    capacity, _ = nanbeige_on(monkeypatch, 12 * GIB, max_num_seqs=200)
    assert capacity.slots == 200 and capacity.prefill_rows < 2048
    capacity, _ = nanbeige_on(monkeypatch, 12 * GIB, max_num_seqs=256, max_num_batched_tokens=2048)
    assert (capacity.slots, capacity.prefill_rows, capacity.draft_width) == (256, 2048, 1)


@pytest.mark.parametrize(
    ("total", "options", "wanted", "unwanted"),
    [
        (4, {}, r"needs 7.\d+ GiB for its weights.* may take 3.50 GiB.*four-bit checkpoint, for weights of 2", "int8"),
        (6, {}, 'pass quantization="int8", for weights of 4', "gpu_memory_utilization"),
        (12, {"dtype": "float32"}, 'pass dtype="bfloat16"', "max_num_seqs"),
        (16, {"gpu_memory_utilization": 0.25}, "raise gpu_memory_utilization, up to the 15.50 GiB", "bfloat16"),
        (1, {}, "You could free some memory, or use a larger device", "four-bit"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_any_memory_is_taken(
    make_llm, monkeypatch, tmp_path, total, options, wanted, unwanted
):
    gpu = card(monkeypatch, total * GIB, total * GIB)
    with pytest.raises(DeviceMemoryError, match=wanted) as refusal:
        make_llm(device=gpu, **random_model("dory-4b", tmp_path), **{"dtype": "bfloat16"} | options)
    assert unwanted not in str(refusal.value) and not gpu.regions


def test_buffers_or_a_pool_that_do_not_fit_are_named_with_their_option(make_llm, monkeypatch):
    gpu = card(monkeypatch, GIB, platform.GPU_MARGIN + 2**24)
    with pytest.raises(DeviceMemoryError, match=r"MiB for buffers and .* may take 16.0 MiB.* lower max_num_seqs"):
        make_llm(device=gpu, max_num_seqs=4096)
    gpu.size = 2**24
    with pytest.raises(DeviceMemoryError, match=r"and 32.\d MiB for KV.* lower kv_cache_memory_bytes"):
        make_llm(device=gpu, kv_cache_memory_bytes=2**25)


@pytest.mark.parametrize(
    ("cgroup", "files", "left"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, 1000),
        ("0::/", {"memory.max": 800, "memory.current": 700, "memory.stat": "anon 1\ninactive_file 50"}, 150),
        ("0::/hidden", {"memory.max": 5000, "memory.current": 100}, 1000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 400, "a/memory.current": 100}, 300),
        ("5:cpu:/\n4:memory:/x", {"memory/memory.limit_in_bytes": 600, "memory/memory.usage_in_bytes": 650}, 0),
        (None, {}, 1000),
    ],
)
def test_a_containers_budget_leaves_out_what_it_uses(monkeypatch, tmp_path, cgroup, files, left):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_host_memory(tmp_path) == left


@pytest.mark.parametrize("driver_says", [0, 100 * GIB])
def test_a_gpu_that_uses_host_memory_follows_the_hosts_and_offloads_no_copy(make_llm, monkeypatch, driver_says):
    monkeypatch.setattr(platform, "available_host_memory", lambda: platform.GPU_MARGIN + 2**25)
    engine = make_llm(device=card(monkeypatch, 128 * GIB, driver_says, uses_host_memory=True)).engine
    stats = engine.stats()
    assert 2**24 < stats.records_total * stats.record_bytes < 2**25
    engine.add_request("a", "96+149-30=", SamplingParams(temperature=0))
    for _ in range(10):
        engine.step()
    engine.suspend("offload")
    offloader = engine.worker.offloader
    assert offloader.host_kv.held_bytes == offloader.host_weights.held_bytes == 0
    engine.resume()
    assert finish(engine)["a"].outputs[0].text == "245-30=215"
    engine.suspend("recompute", weights="discard")
    assert not any(region.resident for region in engine.worker.regions)


def test_a_sample_that_the_pool_cuts_says_so(make_llm, caplog):
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    cut = make_llm(kv_cache_memory_bytes=80 * 2048).generate("1+1=", params)[0].outputs[0]
    assert cut.finish_reason == "length" and "KV pool" in cut.stop_reason
    assert f"cut at {len(cut.token_ids)} tokens" in caplog.text
    caplog.clear()
    whole = make_llm(max_model_len=10).generate("1+1=", params)[0].outputs[0]
    assert (whole.finish_reason, whole.stop_reason, caplog.text) == ("length", None, "")


def test_close_frees_what_it_can_after_a_device_error(make_llm, caplog):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    gpu = SimulatedGpu(late=False)
    llm = make_llm(device=gpu)
    llm.engine.suspend()
    llm.engine.resume()
    worker = llm.engine.worker
    gpu.fence = gpu.synchronize = worker.regions.weights.release = broken
    with pytest.raises(RuntimeError, match="illegal memory access"):
        llm.generate("1+1=")
    gpu.queued.clear()
    llm.close()
    assert [region.resident for region in worker.regions] == [True, False, False]
    assert worker.runner.graphs.missing and worker.offloader.host_weights.held_bytes == 0
    assert "illegal memory access" in caplog.text
