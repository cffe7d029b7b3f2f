import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from loopserve import SamplingParams
from loopserve.bench import host, workloads
from loopserve.bench.floor import Ceilings, floor_seconds
from loopserve.bench.shapes import HUGINN_0125, OURO_1_4B, OURO_SMALL, SHAPES
from loopserve.bench.standin import StandIn
from loopserve.bench.workloads import Workload
from loopserve.cli import main
from loopserve.models import describe
from loopserve.runtime.memory import Carver

OURO = describe(OURO_1_4B).shape


@pytest.fixture(autouse=True)
def tiny_preset(monkeypatch):
    short = Workload("short", 6, 8, 2)
    preset = replace(
        workloads.PRESETS["cpu"],
        throughput=[short, Workload("rollout", 6, 5, 2, waves=1, n=3)],
        families={"tiny": [short]},
        compared=[short],
        capped=Workload("capped", 2, 12, 6, waves=1),
        in_flight=short,
        queues=(3, 30),
        outputs=(2, 12),
    )
    monkeypatch.setitem(workloads.PRESETS, "cpu", preset)
    monkeypatch.setitem(SHAPES, "tiny", OURO_SMALL | {"model_type": "qwen3", "num_hidden_layers": 1})
    monkeypatch.setattr(host, "MEASURED_TICKS", 3)
    monkeypatch.setattr("loopserve.bench.suites.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))


def floor_of(config, requests):
    model = describe(config)
    model.place_weights(Carver(), torch.bfloat16)
    return floor_seconds(model, 2, requests, 4, Ceilings(3e12, 7e14))


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["bench", "--device", "cpu", "--preset", "cpu", "--repeats", "2", *map(str, arguments)])
    return ended.value.code, capsys.readouterr()


def test_the_trace_is_seeded_and_has_the_stated_mean():
    workload = Workload("short", 128, 128, 64)
    assert workload.requests(OURO) == workload.requests(OURO)
    assert np.mean([params.exit_trace for _, params in workload.requests(OURO)]) == pytest.approx(3.24, abs=0.02)


def test_the_floor_of_a_case_worked_out_on_paper():
    """Two samples of a 100-token prompt, one of four in a batch, with 2 loops at one position and 3 at the next."""
    requests = [([0] * 100, SamplingParams(n=2, max_tokens=3, exit_trace=[4, 2, 3]))]
    core, head, record = 1_233_125_376, 100_663_296, 196_608
    read = 5 / 4 * 2 * (core + head) + 2 * (2 * 101 + 3 * 102) * record
    flops = 4 * (2 * core * 100 + 24 * 2 * 2048 * 100 * 100)
    assert floor_of(OURO_1_4B, requests) == pytest.approx(read / 3e12 + flops / 7e14)


def test_huginns_floor_reads_prelude_coda_and_head_once_per_token():
    requests = [([0] * 100, SamplingParams(max_tokens=3, exit_trace=[32, 2, 3]))]
    layer, adapter, head, kv = 5280 * (4 * 5280 + 3 * 17920), 2 * 5280**2, 65536 * 5280, 4 * 2 * 5280 * 2
    read = (5 * (4 * layer + adapter) + 2 * (4 * layer + head)) / 4 * 2 + (3 * 101 + 4 * 102) * kv
    flops = 2 * 100 * (33 * 4 * layer + 32 * adapter + 33 * 4 * 5280 * 100)
    assert floor_of(HUGINN_0125, requests) == pytest.approx(read / 3e12 + flops / 7e14)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("ouro-1.4b", 1.435),
        ("huginn-0125", 3.565),
        ("llama-3.2-1b", 1.236),
        ("qwen2.5-1.5b", 1.544),
        ("qwen3-1.7b", 1.721),
        ("granite-4.0-h-350m", 0.340),
    ],
)
def test_the_shapes_have_their_checkpoints_sizes(name, billions):
    targets = describe(SHAPES[name]).place_weights(Carver(), torch.bfloat16)
    assert sum(target.view.numel() for target in targets.values()) / 1e9 == pytest.approx(billions, abs=6e-4)


def test_every_suite_reports_as_json(capsys, tmp_path):
    code, printed = bench(
        capsys, "--model", "demo", "--suite", "all", "--suite", "stand-in", "--json", "--output", tmp_path / "out.json"
    )
    results = json.loads(printed.out)
    assert code == 0
    assert results == json.loads((tmp_path / "out.json").read_text())
    assert {name: len(rows) for name, rows in results.items() if name != "conditions"} == {
        "throughput": 2,
        "families": 1,
        "stand-in": 1,
        "sharing": 2,
        "sampling": 1,
        "layouts": 4,
        "routes": 4,
        "host": 3,
        "cycles": 1,
        "suspend": 6,
    }
    for row in results["throughput"]:
        assert row["share_of_floor"] == pytest.approx(row["tokens_per_s"] / row["floor_tokens_per_s"])
    copy, alias = results["layouts"][:2]
    assert alias["peak_kv_bytes"] < copy["peak_kv_bytes"]
    assert [(row["running"], row["waiting"]) for row in results["host"]] == [(32, 3), (32, 30), (32, 30)]


@pytest.mark.parametrize("family", ["ouro", "llama"])
def test_the_stand_in_does_the_engines_work_at_full_depth(make_llm, model):
    llm, prompts = make_llm(model), [list(b"96+149-30="), list(b"512-87+26=")]
    wanted = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, exit_threshold=1))
    with llm.engine._platform.active():
        other = StandIn(llm.engine._machine.model, llm.engine._platform, 2, 10, 9)
        assert other.generate(prompts) == [output.outputs[0].token_ids for output in wanted]


def test_a_suite_without_rows_still_leaves_json(capsys, tmp_path):
    bench(capsys, "--model", "demo", "--suite", "sharing", "--workload", "short", "--output", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["sharing"] == []


def test_the_default_is_a_table_for_random_weights(capsys):
    code, printed = bench(capsys, "--workload", "short")
    assert code == 0
    assert all(word in printed.out for word in ("weights random", "tokens/s", "short", "%"))
    assert "rollout" not in printed.out


def test_transformers_runs_beside_a_llama(capsys, tiny_llama):
    _, printed = bench(capsys, "--model", tiny_llama, "--suite", "transformers", "--json")
    assert [row["batch"] for row in json.loads(printed.out)["transformers"]] == [1, 16]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--suite", "x"], "--suite must be"),
        (["--concurrency", 7], "no workload matches"),
        (["--suite", "transformers"], "needs a checkpoint"),
    ],
)
def test_bad_flags_get_one_message(capsys, arguments, cause):
    code, printed = bench(capsys, *arguments)
    assert code == 1
    assert cause in printed.err
