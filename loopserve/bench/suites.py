"""One run of the benchmark: its suites and its conditions."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from loopserve import __version__
from loopserve.bench import (
    accuracy,
    beside_transformers,
    beside_vllm,
    card,
    comparisons,
    constraints,
    families,
    host,
    http_jobs,
    idle,
    jobs,
    speculation,
    start,
    suspension,
    throughput,
    trace,
    training,
)
from loopserve.bench.floor import device_name, measure_ceilings
from loopserve.bench.setup import Row, Setup, random_model
from loopserve.bench.workloads import PRESETS, Workload
from loopserve.config import EngineConfig
from loopserve.errors import ConfigError
from loopserve.settings.checks import Checker
from loopserve.worker.platform import choose_platform

SUITES: dict[str, Callable[[Setup], Iterator[Row]]] = {
    "throughput": throughput.throughput,
    "sampling": throughput.sampling,
    "readout": throughput.readout,
    "constraints": constraints.constraints,
    "idle": idle.idle,
    "speculation": speculation.speculation,
    "jobs": jobs.jobs,
    "trace": trace.trace,
    "families": families.families,
    "sharing": comparisons.sharing,
    "layouts": comparisons.layouts,
    "routes": comparisons.routes,
    "host": host.host,
    "cycles": suspension.idle_cycles,
    "suspend": suspension.in_flight,
    "rebuild": suspension.rebuilds,
    "http": http_jobs.http,
    "start": start.second_start,
    "transformers": beside_transformers.beside_transformers,
    "int8": comparisons.int8,
    "card": card.card,
    "training": training.training,
    "accuracy": accuracy.accuracy,
    "vllm": beside_vllm.beside_vllm,
}
SLOW_SUITES = ("int8", "card", "training", "accuracy", "vllm")

_check = Checker(ConfigError)


def suite_names(asked: Sequence[str]) -> list[str]:
    """Expands "all", which leaves out the suites that are slow, start a process or run a baseline."""
    left_out = ("speculation", "jobs", "trace", "readout", "constraints", "http", "start", "transformers", *SLOW_SUITES)
    everything = [name for name in SUITES if name not in left_out]
    names = [_check.choice("--suite", name, [*SUITES, "all"]) for name in asked]
    return list(dict.fromkeys(each for name in names for each in (everything if name == "all" else [name])))


def measure(suite: str, setup: Setup) -> Iterator[Row]:
    return SUITES[suite](setup)


@contextmanager
def prepared(
    options: Mapping[str, Any],
    preset_name: str | None,
    workloads: Sequence[str],
    concurrency: Sequence[int],
    repeats: int,
    vllm_python: str | None = None,
) -> Iterator[tuple[Setup, Row]]:
    """The setup, and the conditions to report with its results."""
    config = EngineConfig(**options)
    platform = choose_platform(config.device)
    device = platform.device
    preset_name = _check.choice("--preset", preset_name or ("gpu" if device.type == "cuda" else "cpu"), PRESETS)
    preset = PRESETS[preset_name]

    def selected(workload: Workload) -> bool:
        return workload.name in (workloads or [workload.name]) and workload.concurrency in (
            concurrency or [workload.concurrency]
        )

    known = [preset.capped, *chain(preset.throughput, preset.jobs, preset.speculated, preset.compared, preset.card)]
    known += chain(preset.served, *preset.families.values())
    if not any(map(selected, known)):
        offered = ", ".join(dict.fromkeys(f"{workload.name} at {workload.concurrency}" for workload in known))
        raise ConfigError(f"no workload matches. The {preset_name} preset has: {offered}")
    automatic = "bfloat16" if device.type == "cuda" else "float32"
    dtype = automatic if config.dtype_name == "auto" else config.dtype_name
    ceilings = measure_ceilings(device, getattr(torch, dtype))
    with tempfile.TemporaryDirectory() as folder:
        model = {} if "model" in options else random_model(preset.shape, Path(folder))
        arguments = {"speculate": False, **options, **model, "dtype": dtype}
        narrowed = bool(workloads or concurrency)
        setup = Setup(preset, arguments, device, ceilings, repeats, selected, narrowed, vllm_python)
        conditions: Row = {
            "device": device_name(device),
            "model": str(options.get("model", preset.shape)),
            "weights": "random" if arguments.get("load_format") == "dummy" else "real",
            "exits": "replayed",
            "dtype": dtype,
            **setup.formats._asdict(),
            **platform.details(),
            "loopserve": __version__,
            "read_gb_per_s": ceilings.bytes_per_second / 1e9,
            "matrix_tflops": ceilings.flops_per_second / 1e12,
            "repeats": repeats,
        }
        try:
            yield setup, conditions
        finally:
            setup.release()
