"""The `vllm` suite: an installed vLLM and then loopserve, on the same prompts and output lengths."""

import gc
import json
import logging
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, cast

from loopserve.bench.setup import Row, Setup
from loopserve.bench.timing import median_rate
from loopserve.bench.vllm_process import VllmError, VllmProcess
from loopserve.bench.workloads import FULL_DEPTH, Workload
from loopserve.layers.kv_cache import KVCache
from loopserve.planning.shapes import ModelShape
from loopserve.worker.worker import Worker


class Setting(NamedTuple):
    name: str
    workloads: tuple[str, ...] | None
    """The names of the workloads that this setting is tried on. None means all."""
    options: Mapping[str, Any] = {}
    variables: Mapping[str, str] = {}

    def among(self, workloads: Sequence[Workload]) -> list[Workload]:
        return [each for each in workloads if self.workloads is None or each.name in self.workloads]


DEFAULTS = Setting("defaults", None)
# Only vLLM's first model runner has cascade attention.
CASCADE = Setting(
    "cascade attention", ("fewshot", "rollout"), {"disable_cascade_attn": False}, {"VLLM_USE_V2_MODEL_RUNNER": "0"}
)
FP8_KV = Setting("fp8 KV", ("long", "reasoning", "context"), {"kv_cache_dtype": "fp8"})
SETTINGS = DEFAULTS, CASCADE, FP8_KV

_MEMORY_OPTIONS = ("gpu_memory_utilization", "kv_cache_memory_bytes")

_log = logging.getLogger(__name__)


def beside_vllm(setup: Setup) -> Iterator[Row]:
    """A row for each workload and setting. vLLM goes first, so that loopserve's rows can hold the ratios."""
    workloads = setup.workloads
    theirs: dict[Workload, dict[str, float]] = defaultdict(dict)
    for workload, row in _vllm_rows(setup, workloads, SETTINGS):
        if isinstance(rate := row["tokens_per_s"], float):
            theirs[workload][str(row["setting"])] = rate
        yield row
    for kv_cache_dtype, suffix, group in (("auto", "", workloads), ("int8", ", int8 KV", FP8_KV.among(workloads))):
        formats = setup.formats._replace(kv_cache_dtype=kv_cache_dtype)
        for workload in group:
            default = theirs[workload].get(DEFAULTS.name)
            # If a setting has failed, vLLM's best is not known.
            tried = sum(bool(setting.among([workload])) for setting in SETTINGS)
            best = max(theirs[workload].values()) if len(theirs[workload]) == tried else None
            for name, variant in (("full depth", replace(workload, mix=FULL_DEPTH)), ("early exit", workload)):
                rate = median_rate(setup.runs(variant, formats))
                ratios = {"times_vllm_defaults": default and rate / default, "times_vllm_best": best and rate / best}
                yield _row(workload, "loopserve", name + suffix, tokens_per_s=rate, **ratios)


def default_rates(setup: Setup, workloads: Sequence[Workload]) -> dict[Workload, float | None]:
    """For other suites: vLLM's tokens/s with its defaults, or None where it failed. Empty without `--vllm-python`."""
    rows = _vllm_rows(setup, workloads, [DEFAULTS]) if setup.vllm_python else ()
    return {workload: cast(float | None, row["tokens_per_s"]) for workload, row in rows}


def _row(workload: Workload, engine: str, setting: str, **cells: str | float | None) -> Row:
    empty = dict.fromkeys(("tokens_per_s", "times_vllm_defaults", "times_vllm_best", "start_s", "error"))
    names: Row = {"workload": workload.name, "concurrency": workload.concurrency, "engine": engine, "setting": setting}
    return {**names, **empty, **cells}


def _vllm_rows(
    setup: Setup, workloads: Sequence[Workload], offered: Sequence[Setting]
) -> Iterator[tuple[Workload, Row]]:
    """Each setting runs in one process. Only one process uses the device at a time."""
    settings = [setting for setting in offered if setting.among(workloads)]
    if not settings:
        return
    setup.release()
    worker = setup.blueprint()
    shape = worker.model.shape
    gc.collect()
    worker.platform.empty_cache()  # vLLM does not start unless nearly all of the device is free
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        home = Path(folder)
        (home / "model").mkdir()
        (home / "model/config.json").write_text(json.dumps(vllm_config(worker.hf_config)), encoding="utf-8")

        def launch(setting: Setting, timed: Sequence[Workload], memory: Mapping[str, Any]) -> VllmProcess:
            options = {
                "model": str(home / "model"),
                "load_format": "dummy",
                "skip_tokenizer_init": True,
                "dtype": setup.options["dtype"],
                "max_model_len": _longest(setting.among(workloads)),
            }
            job = {
                "options": {**options, **memory, **setting.options},
                "workloads": [_for_child(each, shape) for each in timed],
                "repeats": setup.repeats,
            }
            variables = {**_only_our_device(setup), **setting.variables}
            return stack.enter_context(closing(VllmProcess(setup.vllm_python or sys.executable, home, job, variables)))

        memory = {name: setup.options[name] for name in _MEMORY_OPTIONS if name in setup.options}
        processes = [launch(setting, setting.among(workloads), memory) for setting in settings]
        if len(settings) > 1:
            _compile([launch(each, [], _least_memory(worker, each.among(workloads))) for each in settings])
        for setting, process in zip(settings, processes, strict=True):
            yield from _timed(process, setting, setting.among(workloads), shape)
            process.close()


def _compile(processes: Sequence[VllmProcess]) -> None:
    """Start all settings at once and end them, only to fill vLLM's compile caches, which ignore the pool's size.

    A failure here costs only time: the timed start compiles again, and reports the error if it recurs.
    """
    for process in processes:
        process.begin()
    for process in processes:
        with suppress(VllmError):
            process.result()
        process.close()


def _timed(
    process: VllmProcess, setting: Setting, workloads: Sequence[Workload], shape: ModelShape
) -> Iterator[tuple[Workload, Row]]:
    left, engine = list(workloads), "vLLM"
    process.begin()
    try:
        start = process.result()
        engine = f"vLLM {start['version']}"
        while left:
            runs, workload = process.result()["runs"], left.pop(0)
            asked = [len(params.exit_trace or ()) for _, params in workload.requests(shape)]
            row = _row(workload, engine, setting.name, start_s=start["seconds"])
            if wrong := [run["lengths"] for run in runs if run["lengths"] != asked]:
                row["error"] = f"the outputs have other lengths than asked: {sum(wrong[0])} tokens for {sum(asked)}"
            else:
                row["tokens_per_s"] = median(sum(asked) / run["seconds"] for run in runs)
            yield workload, row
    except VllmError as error:
        _log.error("%s (%s). The end of its log:\n%s", error, setting.name, process.log_tail())
        for workload in left:
            yield workload, _row(workload, engine, setting.name, error=str(error))


def vllm_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that vLLM reads without the checkpoint's own code. Qwen3's class reads Ouro's entries."""
    config = {name: value for name, value in config.items() if name != "auto_map"}
    if config.get("model_type") == "ouro":
        config |= {"model_type": "qwen3", "architectures": ["OuroForCausalLM"]}
    return config


def _for_child(workload: Workload, shape: ModelShape) -> dict[str, Any]:
    """The seeds are left out, because a generator for each request slows vLLM's sampler."""
    names = "max_tokens", "temperature", "top_p", "logprobs", "prompt_logprobs"
    requests = [
        (prompt, {name: getattr(params, name) for name in names}) for prompt, params in workload.requests(shape)
    ]
    return {"requests": requests, "running": workload.running}


def _longest(workloads: Sequence[Workload]) -> int:
    return max(each.prompt + (each.longest_output or each.output) for each in workloads)


def _least_memory(worker: Worker, workloads: Sequence[Workload]) -> dict[str, Any]:
    """The smallest pool that vLLM accepts: the longest request and a few blocks. It checks that the share is free."""
    shape = worker.model.shape
    token_bytes = shape.num_loops * KVCache(shape, worker.dtype).record_bytes
    return {"kv_cache_memory_bytes": (_longest(workloads) + 1024) * token_bytes, "gpu_memory_utilization": 0.05}


def _only_our_device(setup: Setup) -> dict[str, str]:
    if setup.device.type != "cuda":
        return {"CUDA_VISIBLE_DEVICES": ""}
    index, visible = setup.device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}
