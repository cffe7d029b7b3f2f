"""One run of the benchmark: its suites, its conditions, and the targets that are shown beside its results."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from loopserve.bench import (
    accuracy,
    baseline,
    beside_vllm,
    comparisons,
    constraints,
    families,
    host,
    idle,
    serving,
    speculation,
    start,
    suspension,
    throughput,
    training,
)
from loopserve.bench.floor import device_name, measure_ceilings
from loopserve.bench.setup import Row, Setup, random_model
from loopserve.bench.workloads import PRESETS, Workload
from loopserve.checks import Checker
from loopserve.config import EngineConfig
from loopserve.errors import ConfigError
from loopserve.worker.platform import choose_platform

SUITES: dict[str, Callable[[Setup], Iterator[Row]]] = {
    "throughput": throughput.throughput,
    "sampling": throughput.sampling,
    "readout": throughput.readout,
    "constraints": constraints.constraints,
    "idle": idle.idle,
    "speculation": speculation.speculation,
    "families": families.families,
    "sharing": comparisons.sharing,
    "layouts": comparisons.layouts,
    "routes": comparisons.routes,
    "host": host.host,
    "cycles": suspension.idle_cycles,
    "suspend": suspension.in_flight,
    "rebuild": suspension.rebuilds,
    "http": serving.http,
    "start": start.second_start,
    "stand-in": baseline.stand_in,
    "transformers": baseline.transformers,
    "int8": comparisons.int8,
    "training": training.training,
    "accuracy": accuracy.accuracy,
    "vllm": beside_vllm.beside_vllm,
}
SLOW_SUITES = ("int8", "training", "accuracy", "vllm")

_check = Checker(ConfigError)

# The targets are for Ouro-1.4B's shape on an H100. These shares of the floor hold for other cards too.
_SHARES_OF_FLOOR: dict[object, float] = {
    ("short", 1): 0.60,
    ("short", 16): 0.66,
    ("short", 32): 0.72,
    ("short", 64): 0.74,
    ("short", 128): 0.77,
    ("long", 32): 0.80,
    ("long", 64): 0.83,
    ("context", 1): 0.70,
}
_FAMILY_SHARES: dict[object, float] = {"dory-4b": 0.70, "hrm-text-1b": 0.70, "granite-4.0-h-350m": 0.60}
_INT8_SPEED_UPS: dict[object, float] = {("reasoning", 128, "int8 KV"): 1.45, ("short", 1, "int8 weights"): 1.25}
_TIMES_VLLM_BEST: dict[object, float] = {("fewshot", 256, "full depth"): 1.4, ("long", 64, "full depth, int8 KV"): 1.25}


def suite_names(asked: Sequence[str]) -> list[str]:
    """Expands "all", which leaves out the suites that are slow, start a process, run a baseline or need an Ouro."""
    left_out = ("speculation", "readout", "constraints", "http", "start", "stand-in", "transformers", *SLOW_SUITES)
    everything = [name for name in SUITES if name not in left_out]
    names = [_check.choice("--suite", name, [*SUITES, "all"]) for name in asked]
    return list(dict.fromkeys(each for name in names for each in (everything if name == "all" else [name])))


def measure(suite: str, setup: Setup) -> Iterator[Row]:
    for row in SUITES[suite](setup):
        yield _with_target(suite, row) if setup.has_targets else row


@contextmanager
def prepared(
    options: Mapping[str, Any],
    preset_name: str | None,
    workloads: Sequence[str],
    concurrency: Sequence[int],
    repeats: int,
    vllm_python: str = sys.executable,
) -> Iterator[tuple[Setup, Row]]:
    """The setup, and the conditions to report with its results."""
    config = EngineConfig(**options)
    device = choose_platform(config.device).device
    preset_name = _check.choice("--preset", preset_name or ("gpu" if device.type == "cuda" else "cpu"), PRESETS)
    preset = PRESETS[preset_name]

    def selected(workload: Workload) -> bool:
        return workload.name in (workloads or [workload.name]) and workload.concurrency in (
            concurrency or [workload.concurrency]
        )

    known = [*preset.throughput, *preset.compared, preset.capped, *chain(*preset.families.values())]
    if not any(map(selected, known)):
        offered = ", ".join(dict.fromkeys(f"{workload.name} at {workload.concurrency}" for workload in known))
        raise ConfigError(f"no workload matches. The {preset_name} preset has: {offered}")
    automatic = "bfloat16" if device.type == "cuda" else "float32"
    dtype = automatic if config.dtype_name == "auto" else config.dtype_name
    ceilings = measure_ceilings(device, getattr(torch, dtype))
    with tempfile.TemporaryDirectory() as folder:
        model = {} if "model" in options else random_model(preset.shape, Path(folder))
        arguments = {"speculate": False, **options, **model, "dtype": dtype}
        has_targets = device.type == "cuda" and preset_name == "gpu" and "model" not in options
        narrowed = bool(workloads or concurrency)
        setup = Setup(preset, arguments, device, ceilings, repeats, selected, has_targets, narrowed, vllm_python)
        conditions: Row = {
            "device": device_name(device),
            "model": str(options.get("model", preset.shape)),
            "weights": "random" if arguments.get("load_format") == "dummy" else "real",
            "exits": "replayed",
            "dtype": dtype,
            **setup.formats._asdict(),
            "torch": str(torch.__version__),
            "read_gb_per_s": ceilings.bytes_per_second / 1e9,
            "matrix_tflops": ceilings.flops_per_second / 1e12,
            "repeats": repeats,
        }
        try:
            yield setup, conditions
        finally:
            setup.release()


def _with_target(suite: str, row: Row) -> Row:
    """The row, with its target in a column after the figure that it is for."""
    match suite:
        case "throughput":
            share = _SHARES_OF_FLOOR.get((row["workload"], row["concurrency"]))
            rate = 11000.0 if row["workload"] == "fewshot" else None
            return _insert(_insert(row, "share_of_floor", "share_at_least", share), "tokens_per_s", "at_least", rate)
        case "families":
            return _insert(row, "share_of_floor", "share_at_least", _FAMILY_SHARES.get(row["shape"]))
        case "sharing":
            return _insert(row, "speed_up", "at_least", 1.15 if row["enable_prefix_caching"] == "True" else None)
        case "int8":
            speed_up = _INT8_SPEED_UPS.get((row["workload"], row["concurrency"], row["setting"]))
            return _insert(row, "speed_up", "at_least", speed_up)
        case "vllm":
            times = _TIMES_VLLM_BEST.get((row["workload"], row["concurrency"], row["setting"]))
            return _insert(row, "times_vllm_best", "at_least", times)
        case "stand-in":
            return _insert(row, "full_depth_speed_up", "at_least", 1.0)
        case "sampling":
            return _insert(row, "share_added_to_time", "share_at_most", 0.05)
        case "speculation":
            alone = (row["share_arranged"], row["concurrency"]) == (0.85, 1)
            return _insert(row, "speed_up", "at_least", 1.5 if alone else 0.97)
        case "readout":
            has_target = row["concurrency"] == 32 and row["asked"] in ("loop_logprobs=5", "entropy")
            return _insert(row, "share_of_rate", "share_at_least", 0.85 if has_target else None)
        case "constraints":
            has_target = row["concurrency"] in serving.CONCURRENCIES and row["schema"] == "orders"
            return _insert(row, "share_of_rate", "share_at_least", 0.90 if has_target else None)
        case "training":
            row = _insert(_insert(row, "gib_per_1024_tokens", "at_most", 1.5), "tokens_per_s", "at_least", 7000.0)
            return _insert(
                _insert(row, "share_equal", "share_at_least", 1.0), "share_handing_over", "share_at_most", 0.05
            )
        case "idle":
            return _insert(row, "share_idle", "share_at_most", 0.02)
        case "start":
            return _insert(row, "first_token_s", "at_most_s", 15.0)
    return row


def _insert(row: Row, after: str, name: str, target: float | None) -> Row:
    cells = list(row.items())
    cells.insert(list(row).index(after) + 1, (name, target))
    return dict(cells)
