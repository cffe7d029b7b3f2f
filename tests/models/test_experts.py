"""Experts in an ordinary decoder: their weights, and what the bench and the scheduler take them to cost."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from loopserve import CheckpointError, ConfigError, models
from loopserve.bench import timing
from loopserve.bench.floor import Ceilings, floor_seconds
from loopserve.bench.routing import set_routing, share_read
from loopserve.bench.workloads import FULL_DEPTH, Workload
from loopserve.layers.experts import Experts
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models.decoder import Decoder
from loopserve.ops.packed import INT8, NVFP4
from loopserve.planning.shapes import ExpertShape, Shard
from tests.checkpoints import edit_config
from tests.families import CONFIGS, SIZES, write_family

CONFIG = SIZES | {"model_type": "mixture", "hidden_size": 64, "num_hidden_layers": 1, "top_k": 2}
EXPERT = 3 * 32 * 64  # weights


class Mixture(Decoder):
    def __init__(self, config):
        super().__init__(config)
        self.shape = replace(self.shape, experts=ExpertShape(count=8, top_k=config["top_k"], size=32))

    def _mlp(self, weights, prefix):
        names = {name: f"{prefix}{name}.weight" for name in ("router", "gate_up", "down")}
        return Experts.named(weights, self.shape, **names)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(models._BUILT_IN, "mixture", Mixture)
    monkeypatch.setitem(CONFIGS, "mixture", CONFIG)
    return write_family("mixture", tmp_path)


def experts_of(llm):
    return llm.engine.worker.spec.blocks[1].branch


def test_int8_rounds_each_experts_rows_and_leaves_the_router(make_llm, folder, monkeypatch):
    monkeypatch.setattr("loopserve.layers.linear._STORED_AT_ONCE", 5000)
    plain, rounded = experts_of(make_llm(folder)), experts_of(make_llm(folder, quantization="int8"))
    assert torch.equal(plain.router, rounded.router)
    for wanted, found in ((plain.gate_up, rounded.gate_up), (plain.down, rounded.down)):
        assert found.weight.format == INT8
        assert ((found.rows(0, 512) - wanted.weight).abs() <= 0.501 * found.weight.scales[:, None]).all()


def test_random_experts_are_packed_as_the_config_says(make_llm, folder):
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    experts = experts_of(make_llm(folder, load_format="dummy"))
    assert experts.gate_up.weight.format == experts.down.weight.format == NVFP4
    assert experts.gate_up.rows(0, 512).view(8, -1).std(1).tolist() == pytest.approx([64**-0.5] * 8, rel=0.15)


def test_the_floor_counts_the_experts_that_were_read(make_llm, device, folder):
    engine = make_llm(folder, device).engine
    requests = Workload("short", 5, 6, 3, waves=1, mix=FULL_DEPTH).requests(engine.info.shape)
    assert share_read(engine, 3) is None
    shares = []
    for is_even in (True, False):
        set_routing(engine, is_even)
        timing.run(engine, requests, 3)
        shares.append(share_read(engine, 3))
    assert shares[0] == pytest.approx(6 / 8) and 2 / 8 <= shares[1] < 6 / 8

    def floor(ceilings, share):
        return floor_seconds(engine.worker.spec, engine.worker.kv_cache, requests, 3, ceilings, share)

    reading = Ceilings(1, np.inf)
    assert floor(reading, 6 / 8) - floor(reading, 0) == pytest.approx(5 * 6 * 4 * EXPERT)
    assert floor(reading, None) == pytest.approx(floor(reading, 1 - (6 / 8) ** 3))
    more = Mixture(CONFIG | {"top_k": 5}).build(WeightMap(on_meta, torch.float32))
    flops = floor_seconds(more, engine.worker.kv_cache, requests, 3, Ceilings(np.inf, 1))
    assert flops - floor(Ceilings(np.inf, 1), None) == pytest.approx(2 * 3 * 5 * (5 - 2) * EXPERT)


def test_a_draft_row_costs_the_experts_that_it_adds(make_llm, folder):
    costs = make_llm(folder).engine.scheduler.speculation.costs
    assert costs.experts.loop == 8 * 4 * EXPERT > costs.loop
    only_reads = costs._replace(row=0, experts=costs.experts._replace(row=0))
    ticks = only_reads.tick(np.array([0.0, 1, 2, 500]))
    assert (ticks - ticks[0]) / (4 * EXPERT) == pytest.approx([0, 2, 3.5, 8])


def test_too_many_chosen_experts_and_tensor_ranks_are_refused():
    with pytest.raises(CheckpointError, match="9 of 8 experts"):
        Mixture(CONFIG | {"top_k": 9}).build(WeightMap(on_meta, torch.float32))
    with pytest.raises(ConfigError, match="has experts"):
        Mixture(CONFIG).narrow(Shard(tp_size=2))
