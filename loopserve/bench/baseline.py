"""Compares the engine with other ways to generate, which run in the same process."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any, Protocol, cast

import torch

from loopserve.bench import standin, timing
from loopserve.bench.floor import floor_seconds
from loopserve.bench.setup import Formats, Row, Setup, shape_of
from loopserve.bench.stock_generate import generate_rate
from loopserve.bench.workloads import FULL_DEPTH, Workload
from loopserve.checkpoint import locate
from loopserve.errors import ConfigError
from loopserve.models.ouro import Ouro
from loopserve.worker.platform import Platform

PROMPT, OUTPUT = 32, 64

_log = logging.getLogger(__name__)


class Baseline(Protocol):
    """Another way to generate, which is warmed up for one batch size, prompt length and output length."""

    def generate(self, prompts: list[list[int]]) -> list[list[int]]: ...


def _baseline_rate(setup: Setup, workload: Workload, make: Callable[[Platform, int, int, int], Baseline]) -> float:
    """A baseline uses static batching, so every wave of requests takes equally long, and only one is run."""
    worker = setup.suspended_engine().worker
    prompts, seconds = [prompt for prompt, _ in replace(workload, waves=1).requests(worker.model.shape)], []
    gc.collect()  # frees the previous baseline's KV
    worker.platform.empty_cache()
    with worker.platform.active():
        baseline = make(worker.platform, workload.concurrency, workload.prompt, workload.output)
        for _ in range(setup.repeats):
            start = time.perf_counter()
            tokens = sum(map(len, baseline.generate(prompts)))
            seconds.append(time.perf_counter() - start)
    return tokens / median(seconds)


def _beside_engine(setup: Setup, workload: Workload, theirs: float | None) -> Row:
    """The engine's rate at full depth, where it does the same work as a baseline, and with early exit."""
    full, early = (median(run.rate for run in setup.runs(own)) for own in (replace(workload, mix=FULL_DEPTH), workload))
    return {
        "full_depth_tokens_per_s": full,
        "full_depth_speed_up": theirs and full / theirs,
        "early_exit_tokens_per_s": early,
        "early_exit_speed_up": theirs and early / theirs,
    }


def _require_plain_formats(setup: Setup) -> None:
    if setup.formats != Formats():
        raise ConfigError(
            "this baseline shares the engine's weights and has no int8: leave out --kv-cache-dtype and --quantization"
        )


def stand_in(setup: Setup) -> Iterator[Row]:
    _require_plain_formats(setup)
    standin.require_supported(setup.outline())
    for workload in setup.short:
        engine = setup.suspended_engine()
        spec, batch = engine.worker.spec, workload.concurrency
        theirs, decoding = max(
            (_baseline_rate(setup, workload, partial(standin.StandIn, spec, decoding=decoding)), decoding)
            for decoding in standin.decodings(spec, batch)
        )
        wave = replace(workload, waves=1, mix=FULL_DEPTH).requests(spec.shape)
        floor = floor_seconds(spec, engine.worker.kv_cache, wave, batch, setup.ceilings)
        yield {
            "concurrency": batch,
            "stand_in_decoding": decoding if engine.worker.platform.has_graphs else "eager",
            "stand_in_tokens_per_s": theirs,
            "share_of_floor_stand_in": theirs * floor / (batch * workload.output),
            **_beside_engine(setup, workload, theirs),
        }


def transformers(setup: Setup) -> Iterator[Row]:
    if find_spec("transformers") is None:
        raise ConfigError("this suite needs transformers: pip install transformers")
    model = setup.outline()
    if type(model) is Ouro and not model.shape.sliding.window:
        _require_plain_formats(setup)
        return _against_stock_ouro(setup)
    if model.shape.num_loops > 1:
        raise ConfigError("of the looped models, this suite runs only Ouro. The families suite has Dory and HRM-Text")
    if setup.options.get("load_format") == "dummy":
        raise ConfigError("this suite needs a checkpoint, such as --model HuggingFaceTB/SmolLM2-135M-Instruct")
    return _against_checkpoint(setup)


def _against_stock_ouro(setup: Setup) -> Iterator[Row]:
    """A row for each setting and concurrency. One that fails has its error instead of a rate."""
    from loopserve.bench.stock_ouro import stock_ouro
    from loopserve.bench.stock_settings import Compiled, Eager

    for workload in setup.short:  # first, because a failure below may leave the device unusable
        _beside_engine(setup, workload, None)
    worker = setup.suspended_engine().worker
    with worker.platform.active():
        other = stock_ouro(cast(Ouro, worker.model), worker.loader.own)
    for setting in (Eager, Compiled) if worker.platform.has_graphs else (Eager,):
        for workload in setup.short:
            try:
                theirs, failure = _baseline_rate(setup, workload, partial(setting, other)), None
            except Exception as error:
                _log.exception("transformers failed with %s at %d", setting.name, workload.concurrency)
                theirs, failure = None, repr(error)[:200]
            yield {
                "setting": setting.name,
                "concurrency": workload.concurrency,
                "transformers_tokens_per_s": theirs,
                **_beside_engine(setup, workload, theirs),
                "error": failure,
            }


def _against_checkpoint(setup: Setup) -> Iterator[Row]:
    """A one-loop checkpoint with its real weights, against transformers' `generate`."""
    from transformers import AutoModelForCausalLM

    engine = setup.engine()
    folder = locate(engine.config.model, revision=engine.config.revision, download_dir=engine.config.download_dir)
    other: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=engine.dtype, use_safetensors=True)
    other.to(engine.device)

    for batch in (1, 16):
        requests = Workload("batch", PROMPT, OUTPUT, batch, waves=1).requests(shape_of(engine))
        prompts = torch.tensor([prompt for prompt, _ in requests], device=engine.device)
        generate_rate(other, prompts, 2)
        pairs = [
            (timing.run(engine, requests, batch).rate, generate_rate(other, prompts, OUTPUT))
            for _ in range(setup.repeats)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        yield {"batch": batch, "tokens_per_s": ours, "transformers_tokens_per_s": theirs, "speed_up": ours / theirs}
