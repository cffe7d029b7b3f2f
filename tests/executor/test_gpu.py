"""The real kernels: two ranks on one card over gloo, NCCL in a group of one, and NCCL between two cards."""

import time

import psutil
import pytest
import torch

from loopserve import LLM, EngineStateError, SamplingParams
from loopserve.executor.distributed import DistributedExecutor
from tests.driving import assert_same, finish
from tests.executor.conftest import SMALL
from tests.executor.ranks import (
    PP2,
    PROMPT,
    TP2,
    alive,
    assert_matches_fixture,
    call_ranks,
    endless,
    on_all,
    on_ranks,
    start,
)
from tests.executor.worker import capture_without_links
from tests.packed import write_packed

pytestmark = pytest.mark.gpu

CARDS = pytest.mark.parametrize("cards", ["cuda:0,cuda:0", "cuda"], ids=["one-card", "two-cards"])
BOTH = pytest.mark.parametrize("layout", [TP2, PP2], ids=["tp2", "pp2"])
FEW_BUCKETS = {"max_num_seqs": 32, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**24}


def assert_suspends_change_nothing(llm):
    engine, wanted = llm.engine, llm.generate(PROMPT, endless(12))[0]
    engine.add_request("a", PROMPT, endless(12))
    for mode in ("persist", "offload", "recompute"):
        start(engine, 4)
        engine.suspend(mode)
        assert on_all(engine, "resident") == [mode == "persist"] * 3
        engine.resume()
    assert min(on_ranks(engine, "offloaded_bytes")) > 0
    assert_same(finish(engine)["a"], wanted, "cuda")


@CARDS
@BOTH
def test_two_ranks_match_the_fixture_and_survive_suspends(make_group, cards, layout):
    llm = make_group(layout, device=cards, **FEW_BUCKETS)
    assert_matches_fixture(llm, "ouro-sums")
    assert_suspends_change_nothing(llm)
    graphs, ticks = cards == "cuda", llm.engine.stats().ticks
    assert (llm.engine.worker.communicator.nccl, on_all(llm.engine, "has_graphs")) == (graphs, graphs)
    assert on_all(llm.engine, "eager_ticks") == (0 if graphs else ticks)
    if not graphs:
        call_ranks(llm.engine, lambda: capture_without_links(llm.engine.worker), "capture_without_links")
        assert min(on_ranks(llm.engine, "captures")) > 0


@CARDS
def test_a_request_has_the_same_bits_alone_and_in_a_batch(make_group, cards):
    """The model is wide enough for partial sums, and the batch large enough for a bucket without them."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_attention_heads": 8}
    options = {"load_format": "dummy", "hf_overrides": sizes, "dtype": "bfloat16", "enable_prefix_caching": False}
    llm = make_group(
        TP2, device=cards, max_num_seqs=12, max_num_batched_tokens=180, kv_cache_memory_bytes=2**24, **options
    )
    prompts, params = [PROMPT + str(index) for index in range(10)], endless(5, exit_threshold=0.5)
    batch = llm.generate(prompts, params)
    for index in (0, 9):
        assert batch[index].outputs[0].finish_reason == "length"
        assert_same(llm.generate(prompts[index], params)[0], batch[index], "cuda")


def test_tensor_ranks_have_one_result_with_packed_weights(make_group, tmp_path):
    folder, options = write_packed(tmp_path / "packed", "mixed"), {"dtype": "bfloat16", "enable_prefix_caching": False}
    llm, prompts = make_group(TP2, folder, device="cuda:0,cuda:0", **FEW_BUCKETS, **options), [PROMPT, "1+2=", "7"]
    batch = llm.generate(prompts, endless(5))
    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(folder)
    llm.engine.resume()
    for prompt, output in zip(prompts, batch, strict=True):
        assert output.outputs[0].finish_reason == "length"
        assert_same(llm.generate(prompt, endless(5))[0], output, "cuda")


def test_nccl_is_captured_and_its_graphs_outlast_remapping(monkeypatch):
    monkeypatch.setattr("loopserve.engine.core.make_executor", DistributedExecutor)
    llm = LLM("demo", device="cuda", **SMALL | FEW_BUCKETS)
    engine, captures = llm.engine, llm.engine.stats().graph_captures
    assert engine.worker.communicator.links.peers.group.name() == "nccl"
    assert all(region.stable for region in engine.worker.regions)

    engine.worker.communicator.links.peers.muted = True  # from now on a collective happens only if a graph holds it
    assert_matches_fixture(llm, "ouro-sums")
    assert_suspends_change_nothing(llm)
    assert (engine.stats().graph_captures, engine.stats().eager_ticks) == (captures, 0)

    engine.worker.communicator.links.peers.muted = False
    engine.suspend("recompute", keep_graphs=False)
    engine.resume()
    assert llm.generate("12+34=", SamplingParams(temperature=0))[0].outputs[0].text == "46"
    assert (engine.stats().graph_captures, engine.stats().eager_ticks) == (2 * captures, 0)
    llm.close()
    assert not any(thread.is_alive() for thread in engine.worker.communicator._aborts)


@pytest.mark.parametrize(
    ("cards", "layout"), [("cuda:0,cuda:0", PP2), ("cuda", TP2), ("cuda", PP2)], ids=["one-card", "tp2", "pp2"]
)
def test_a_killed_rank_leaves_the_card_usable(make_group, cards, layout):
    llm = make_group(layout, device=cards, **FEW_BUCKETS)
    start(llm.engine, a=endless(200))
    (worker := psutil.Process(llm.engine.executor.group.remotes[0].process.pid)).kill()
    began = time.monotonic()
    with pytest.raises(EngineStateError, match="rank 1 has died"):
        finish(llm.engine)
    llm.close()
    assert time.monotonic() - began < 15
    assert not alive(worker)
    assert torch.ones(4, device="cuda").sum() == 4
