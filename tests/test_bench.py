import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from loopserve import SamplingParams
from loopserve.bench import host, idle, timing, workloads
from loopserve.bench.floor import Ceilings, floor_seconds
from loopserve.bench.shapes import HUGINN_0125, OURO_1_4B, OURO_SMALL, SHAPES
from loopserve.bench.suites import measure, prepared
from loopserve.bench.workloads import Workload
from loopserve.cli import main
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from loopserve.worker.platform import CudaPlatform, Platform
from tests.families import weight_targets

OURO = model_from_config(OURO_1_4B).shape
PLOT = Path(__file__).parents[1] / "examples/plot_bench.py"
SMALL_DEMO = "--model=demo", "--max-num-seqs=8", "--max-num-batched-tokens=24", "--max-model-len=32"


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


def floor_of(config, requests, running=4):
    model = model_from_config(config)
    spec = model.build(WeightMap(on_meta, torch.bfloat16))
    return floor_seconds(spec, KVCache(model.shape, torch.bfloat16), requests, running, Ceilings(3e12, 7e14))


def bench(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["bench", "--device", "cpu", "--preset", "cpu", "--repeats", "2", *map(str, arguments)])
    return ended.value.code, capsys.readouterr()


def test_the_trace_is_seeded_and_has_the_stated_mean():
    workload = Workload("short", 128, 128, 64)
    assert workload.requests(OURO) == workload.requests(OURO)
    assert np.mean([params.exit_trace for _, params in workload.requests(OURO)]) == pytest.approx(3.24, abs=0.02)


def test_the_workloads_are_as_the_docs_give_them():
    requests = {each.name: each.requests(OURO) for each in workloads.PRESETS["gpu"].throughput}
    prompts = [tuple(prompt) for prompt, _ in requests["fewshot"]]
    assert (len({prompt[:1024] for prompt in prompts}), len(set(prompts)), len(prompts[0])) == (1, 256, 1088)
    lengths = [params.max_tokens for _, params in requests["reasoning"]]
    assert sorted(lengths) == pytest.approx(np.linspace(512, 2560, 128), abs=0.5) and lengths != sorted(lengths)
    assert [len(params.exit_trace) for _, params in requests["reasoning"]] == lengths
    assert len({tuple(prompt) for prompt, _ in requests["rollout"]}) == 16
    assert len({tuple(params.exit_trace) for _, params in requests["rollout"]}) == 128
    assert len({params.seed for _, params in requests["rollout"]}) == 128


def test_the_floor_of_a_case_worked_out_on_paper():
    """A 100-token prompt, one of four in a batch, with 2 loops at one position and 3 at the next."""
    requests = [([0] * 100, SamplingParams(max_tokens=3, exit_trace=[4, 2, 3]))]
    core, head, record = 1_233_125_376, 100_663_296, 196_608
    read = 5 / 4 * 2 * (core + head) + (2 * 101 + 3 * 102) * record
    flops = 4 * (2 * core * 100 + 24 * 2 * 2048 * 100 * 100)
    assert floor_of(OURO_1_4B, requests) == pytest.approx(read / 3e12 + flops / 7e14)


@pytest.mark.parametrize(("running", "all_three"), [(3, 11), (2, 8 + 6)])
def test_the_floor_reads_shared_positions_once_for_each_depth_in_a_tick(running, all_three):
    """All three share 60 positions, and the first two share 30 more. Their depths, tick by tick, are

    1 2 1 2 3
    1 2 3 1 2
    1 2 3 4 1 2

    so the three have 1, 1, 2, 3, 3 and 1 different depths, and the first two have 1, 1, 2, 2 and 2.
    """
    prompts = [0] * 90 + [1] * 10, [0] * 90 + [2] * 10, [0] * 60 + [3] * 40
    traces = [4, 2, 3], [4, 3, 2], [4, 4, 2]
    requests = [(prompt, SamplingParams(exit_trace=trace)) for prompt, trace in zip(prompts, traces, strict=True)]
    core, head, record = 1_233_125_376, 100_663_296, 196_608
    generated = (2 + 3 * 2) + (3 + 2 * 2) + (4 + 2 * 2)
    positions = 60 * all_three + 30 * 8 + 10 * 5 + 10 * 5 + 40 * 6 + generated
    read = 16 / running * 2 * (core + head) + positions * record
    flops = 4 * (2 * core * (100 + 10 + 40) + 24 * 2 * 2048 * (3 * 100**2 - 90**2 - 60**2))
    assert floor_of(OURO_1_4B, requests, running) == pytest.approx(read / 3e12 + flops / 7e14)


def test_huginns_floor_reads_prelude_coda_and_head_once_per_token():
    requests = [([0] * 100, SamplingParams(max_tokens=3, exit_trace=[32, 2, 3]))]
    layer, adapter, head, kv = 5280 * (4 * 5280 + 3 * 17920), 2 * 5280**2, 65536 * 5280, 4 * 2 * 5280 * 2
    read = (5 * (4 * layer + adapter) + 2 * (4 * layer + head)) / 4 * 2 + (3 * 101 + 4 * 102) * kv
    flops = 2 * 100 * (33 * 4 * layer + 32 * adapter + 33 * 4 * 5280 * 100)
    assert floor_of(HUGINN_0125, requests) == pytest.approx(read / 3e12 + flops / 7e14)


def test_dorys_floor_counts_only_the_windows():
    """At two loops, 14 of a position's 56 layers see all of it."""
    requests = [([0] * 3000, SamplingParams(max_tokens=2, exit_trace=[2, 2]))]
    layer, head = 2560 * (3 * 4096 + 2 * 1024 + 3 * 7168), 131072 * 2560
    read = (56 * layer + head) / 4 * 2 + (14 * 3001 + 42 * 1024) * 4096
    flops = 2 * 3000 * 56 * layer + 4 * 4096 * (14 * 3000**2 / 2 + 42 * (1024**2 / 2 + 1976 * 1024))
    assert floor_of(SHAPES["dory-4b"], requests) == pytest.approx(read / 3e12 + flops / 7e14)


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
    targets = weight_targets(SHAPES[name])
    assert sum(target.view.numel() for target in targets.values()) / 1e9 == pytest.approx(billions, abs=6e-4)


def test_every_suite_reports_as_json(capsys, tmp_path):
    code, printed = bench(capsys, "--model", "demo", "--suite", "all", "--json", "--output", tmp_path / "out.json")
    results = json.loads(printed.out)
    assert code == 0
    assert results == json.loads((tmp_path / "out.json").read_text())
    assert {name: len(rows) for name, rows in results.items() if name != "conditions"} == {
        "throughput": 2,
        "families": 1,
        "sharing": 2,
        "sampling": 1,
        "idle": 1,
        "layouts": 4,
        "routes": 4,
        "host": 3,
        "cycles": 1,
        "suspend": 6,
        "rebuild": 2,
    }
    for row in results["throughput"]:
        assert row["share_of_floor"] == pytest.approx(row["tokens_per_s"] / row["floor_tokens_per_s"])
    copy, alias = results["layouts"][:2]
    assert alias["peak_kv_bytes"] < copy["peak_kv_bytes"]
    assert [(row["running"], row["waiting"]) for row in results["host"]] == [(32, 3), (32, 30), (32, 30)]


def test_suites_share_an_engine_and_the_plot_reads_them(capsys, monkeypatch, tmp_path):
    engines, run = [], timing.run
    monkeypatch.setattr(timing, "run", lambda engine, *rest: engines.append(engine) or run(engine, *rest))
    output = tmp_path / "out.json"
    assert (
        bench(capsys, *SMALL_DEMO, "--workload=short", "--suite=throughput", "--suite=idle", "--output", output)[0] == 0
    )
    assert engines == [engines[0]] * 5  # a warm-up, then two repeats for each suite

    results, plot = json.loads(output.read_text()), runpy.run_path(PLOT)
    (row,) = results["throughput"]
    assert plot["read_curves"]([results]) == {
        plot["FLOOR"]: {2: row["floor_tokens_per_s"]},
        plot["EARLY"]: {2: row["tokens_per_s"]},
    }
    plot["main"]([str(output), "--output", str(tmp_path / "short.svg")])
    assert plot["FLOOR"] in (tmp_path / "short.svg").read_text()

    results["conditions"]["device"] = "another"
    (tmp_path / "other.json").write_text(json.dumps(results))
    with pytest.raises(SystemExit):
        plot["main"]([str(output), str(tmp_path / "other.json"), "--output", str(tmp_path / "short.svg")])
    assert "cannot share a figure" in capsys.readouterr().err


def test_the_plot_reads_every_rate_in_a_file_of_format_1():
    ours = {"concurrency": 2, "full_depth_tokens_per_s": 5.0, "early_exit_tokens_per_s": 6.0}
    run = {
        "stand-in": [ours | {"stand_in_tokens_per_s": 4.0, "at_least": 1.0}],
        "transformers": [
            ours | {"setting": "eager", "transformers_tokens_per_s": 3.0},
            ours | {"setting": "failed", "transformers_tokens_per_s": None},
            {"batch": 1, "tokens_per_s": 9.0, "transformers_tokens_per_s": 8.0},
        ],
    }
    assert runpy.run_path(PLOT)["read_curves"]([run]) == {
        "loopserve, early exit": {2: 6.0},
        "loopserve, full depth": {2: 5.0},
        "stand-in, full depth": {2: 4.0},
        "transformers: eager": {2: 3.0},
    }


def test_arranged_weights_give_the_acceptance_rate_asked_for_and_the_plot_reads_them(capsys, monkeypatch, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 4096}
    monkeypatch.setitem(SHAPES, "ouro-small", OURO_SMALL | sizes)
    sizes = ("short", 2, 16, 16), ("editing", 40, 36, 1), ("scoring", 1, 32, 1)
    speculated = [Workload(*each, waves=1, mix=workloads.FULL_DEPTH) for each in sizes]
    monkeypatch.setitem(workloads.PRESETS, "cpu", replace(workloads.PRESETS["cpu"], speculated=speculated))
    monkeypatch.setattr(Platform, "row_cost", CudaPlatform.row_cost)
    output = tmp_path / "out.json"
    assert bench(capsys, "--suite=speculation", "--max-num-batched-tokens=32", "--output", output)[0] == 0
    scoring, good, editing, exits, never = json.loads(output.read_text())["speculation"]
    assert [good[f"share_loop_{loop}"] for loop in (1, 2, 3)] == pytest.approx([0.91, 0.97, 0.99], abs=0.04)
    assert max(good["ticks_per_token"], exits["ticks_per_token"]) < 2.5
    assert never["share_loop_3"] < 0.02 and never["ticks_per_token"] > 3.7
    assert max(editing["ticks_per_token"], scoring["ticks_per_token"]) < 0.9

    plot = runpy.run_path(Path(__file__).parents[1] / "examples/plot_speculation.py")
    plot["main"]([str(output), "--output", str(tmp_path / "out.svg")])
    assert "synthetic" in (tmp_path / "out.svg").read_text()


def test_the_answers_of_a_choice_job_share_their_question():
    with prepared({"model": "demo", "device": "cpu"}, "cpu", ["choices"], [], 1) as (setup, _):
        (row,) = measure("jobs", setup)
        stats = setup.engine().stats()
    assert row["prompt_tokens_per_s"] == pytest.approx(48 * row["requests_per_s"])
    assert 3 * 31 + 12 * 39 <= stats.prefix_hit_tokens < 3 * 33 + 12 * 41


def test_all_of_a_rollouts_samples_run_at_once_and_share_their_prompt():
    with prepared({"model": "demo", "device": "cpu", "max_model_len": 32}, "cpu", ["rollout"], [], 1) as (setup, _):
        (run,) = setup.runs(setup.preset.throughput[1])
        assert (run.tokens, len(run.last_token)) == (30, 6)
        unshared = 6 * 6 * 4 * setup.engine().stats().record_bytes
        (alone,) = setup.runs(replace(setup.preset.throughput[1], n=1))
        assert alone.peak_kv_bytes < run.peak_kv_bytes < alone.peak_kv_bytes + unshared * 2 / 3


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ([], ["short float32", "reasoning float32", "reasoning int8 KV", "short int8 weights"]),
        (["--workload=long"], ["long float32", "long int8 KV", "long int8 weights"]),
    ],
)
def test_the_int8_suite_compares_each_format_with_the_plain_one(capsys, monkeypatch, selection, expected):
    reasoning = Workload("reasoning", 4, 3, 2, waves=1, longest_output=6)
    throughput = [*Workload("short", 4, 3, 1).at(1, 2), Workload("long", 8, 3, 1), reasoning]
    monkeypatch.setitem(workloads.PRESETS, "cpu", replace(workloads.PRESETS["cpu"], throughput=throughput))

    def rate_by_format(engine, *rest, run=timing.run):
        done, config = run(engine, *rest), engine.config
        return replace(
            done, seconds=done.tokens / (2 if config.kv_cache_dtype == "int8" else 3 if config.quantization else 1)
        )

    monkeypatch.setattr(timing, "run", rate_by_format)
    rows = json.loads(bench(capsys, *SMALL_DEMO, "--suite=int8", "--json", *selection)[1].out)["int8"]
    assert [f"{row['workload']} {row['setting']}" for row in rows] == expected
    assert [row["speed_up"] for row in rows] == pytest.approx([1] * (len(rows) - 2) + [2, 3])


def test_the_card_suite_compares_int8_weights_and_kv_with_the_plain_format(capsys, monkeypatch):
    small = replace(workloads.PRESETS["cpu"], card=Workload("short", 4, 4, 1, waves=1).at(1, 2))
    monkeypatch.setitem(workloads.PRESETS, "cpu", small)

    def times_by_format(engine, *rest, replay=timing.replay):
        """A prompt takes 7 s. A token takes 3 s, or 2 s in int8."""
        gap = 2 if engine.config.kv_cache_dtype == engine.config.quantization == "int8" else 3
        return [[7 + gap * nth for nth in range(len(times))] for times in replay(engine, *rest)]

    monkeypatch.setattr(timing, "replay", times_by_format)
    results = json.loads(bench(capsys, *SMALL_DEMO, "--suite=card", "--json")[1].out)
    found = [(row["setting"], row["tokens_per_s"], row["speed_up"]) for row in results["card"]]
    assert found == [("float32", 4 / 16, 1), ("float32", 8 / 16, 1), ("int8", 4 / 13, 1.5), ("int8", 8 / 13, 1.5)]
    assert results["conditions"]["torch"] == torch.__version__


def test_the_floor_and_the_conditions_follow_the_formats():
    options = {"device": "cpu", "max_num_seqs": 2, "max_model_len": 16, "hf_overrides": {"num_hidden_layers": 1}}
    formats = {"kv_cache_dtype": "int8", "quantization": "int8"}
    with prepared(options | formats, "cpu", [], [], 1) as (setup, conditions):
        assert formats.items() <= conditions.items()
        worker, requests = setup.engine().worker, [([0] * 10, SamplingParams(exit_trace=[4, 3]))]
        read = floor_seconds(worker.spec, worker.kv_cache, requests, 1, Ceilings(1, float("inf")))
    matrices = (3 * 512, 512), (512, 512), (2 * 1408, 512), (512, 1408)
    # A CPU stores 192 outputs of one input in 200 bytes. Each output also has a scale.
    layer = sum(-(-outputs // 192) * 200 * inputs + 4 * outputs for outputs, inputs in matrices)
    assert read == 3 * layer + worker.spec.head.nbytes + 3 * 11 * 2 * 4 * (128 + 4)


def test_idle_time_is_the_gaps_and_the_launches_that_were_waited_for():
    spans = (1, 3, 0), (3, 5, 0), (6, 9, 500), (9, 11, 7000)  # a launch cannot cost more than its tick
    ticks = [idle.Tick(idle.HostEvent(start), idle.HostEvent(end), late_ms) for start, end, late_ms in spans]
    assert idle.idle_share(ticks) == pytest.approx((1 + 0.5 + 2) / 10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_idle_sees_every_tick_and_a_second_start_has_the_device_to_itself(device):
    options = {"model": "demo", "device": device, "max_num_seqs": 2, "max_num_batched_tokens": 14}
    with prepared(options | {"kv_cache_memory_bytes": 2**22}, "cpu", [], [], 1) as (setup, _):
        engine = setup.engine()
        before, (row,) = engine.stats().ticks, measure("idle", setup)
        assert row["ticks"] == engine.stats().ticks - before
        assert 0 < round(row["share_idle"], 6) <= 1
        (row,) = measure("start", setup)
        assert 0 < row["imported_s"] < row["ready_s"] < row["first_token_s"]
        assert engine._out_of_service == "the engine is closed"


def test_a_suite_without_rows_still_leaves_json(capsys, tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    bench(capsys, "--model", "demo", "--suite", "sharing", "--workload", "short", "--output", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["sharing"] == []
    assert (tmp_path / "out.previous.json").read_text() == "earlier"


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
        (["--vllm-python", "python"], "only for --suite vllm"),
        (["--suite", "vllm", "--vllm-python", "/no/python"], "must be a Python interpreter"),
        (["--concurrency", 7], "no workload matches"),
        (["--suite", "transformers", "--hf-overrides", '{"model_type": "llama"}'], "needs a checkpoint"),
        (["--suite", "transformers"], "needs a model with one loop"),
    ],
)
def test_bad_flags_get_one_message(capsys, arguments, cause):
    code, printed = bench(capsys, *arguments)
    assert code == 1
    assert cause in printed.err


def test_readout_leaves_out_the_rules_that_a_model_cannot_have(tiny_llama):
    options = {"model": tiny_llama, "device": "cpu", "max_num_seqs": 2, "max_model_len": 32}
    with prepared(options, "cpu", [], [], 1) as (setup, _):
        asked = [row["asked"] for row in measure("readout", setup)]
    assert asked == ["nothing", "loop_logprobs=5", "loop_hidden_states"]
