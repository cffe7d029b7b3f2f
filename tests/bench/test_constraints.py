"""The benchmark's constraints suite, on random weights without a tokenizer."""

from dataclasses import replace

from loopserve.bench import timing, workloads
from loopserve.bench.floor import Ceilings
from loopserve.bench.shapes import OURO_SMALL, SHAPES
from loopserve.bench.suites import measure, prepared


def test_constrained_and_free_runs_take_turns_at_the_same_work(monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", OURO_SMALL | {"num_hidden_layers": 1, "vocab_size": 1024})
    preset = replace(workloads.PRESETS["cpu"], shape="tiny", throughput=[workloads.Workload("short", 4, 6, 2, waves=1)])
    monkeypatch.setitem(workloads.PRESETS, "cpu", preset)
    monkeypatch.setattr("loopserve.bench.suites.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))
    seen, run = [], timing.run

    def recorded(engine, requests, concurrency):
        result = run(engine, requests, concurrency)
        seen.append((engine.tokenizer.vocab_size, requests[0][1].structured_outputs is not None, result.tokens))
        return result

    monkeypatch.setattr(timing, "run", recorded)
    with prepared({"device": "cpu", "max_num_seqs": 4, "max_model_len": 32}, "cpu", [], [], 2) as (setup, _):
        rows = list(measure("constraints", setup))
    assert seen[1:] == [(1024, False, 12), (1024, True, 12), (1024, True, 12)] * 2
    assert [row["schema"] for row in rows] == ["none", "orders", "orders, maxLength 40"]
    assert rows[1]["share_of_rate"] == rows[1]["tokens_per_s"] / rows[0]["tokens_per_s"]
