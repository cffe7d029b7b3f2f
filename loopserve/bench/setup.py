"""What all suites of one run share."""

import gc
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

import loopserve
from loopserve.bench import timing
from loopserve.bench.floor import Ceilings
from loopserve.bench.shapes import SHAPES
from loopserve.bench.workloads import WARM_UP, Preset, Workload
from loopserve.config import EngineConfig
from loopserve.engine import Engine
from loopserve.llm import LLM
from loopserve.models.base import Model
from loopserve.models.loading import outline
from loopserve.planning.shapes import ModelShape
from loopserve.worker.worker import Worker

Row: TypeAlias = dict[str, str | int | float | None]


class Formats(NamedTuple):
    """The engine's options for how KV and weights are stored."""

    kv_cache_dtype: str = "auto"
    quantization: str | None = None


@dataclass
class Setup:
    """Suites that use the default options share one engine and its timings. `load` closes that engine."""

    preset: Preset
    options: Mapping[str, Any]
    """Arguments of `LLM`."""
    device: torch.device
    ceilings: Ceilings
    repeats: int
    selected: Callable[[Workload], bool]
    narrowed: bool = False
    """Whether the user has named workloads or concurrencies."""
    vllm_python: str | None = None
    trace: Workload | None = None
    _shared: LLM | None = field(default=None, init=False)
    _shared_formats: Formats | None = field(default=None, init=False)
    _runs: dict[tuple[Workload, Formats], list[timing.Timing]] = field(default_factory=dict, init=False)

    @property
    def formats(self) -> Formats:
        """The formats that the user has chosen."""
        return Formats(**{name: value for name, value in self.options.items() if name in Formats._fields})

    @property
    def workloads(self) -> list[Workload]:
        """The selected workloads of the `throughput` suite."""
        return list(filter(self.selected, self.preset.throughput))

    @property
    def short(self) -> list[Workload]:
        """The workload named "short", at each selected concurrency."""
        return [each for each in self.workloads if each.name == "short"]

    def short_at(self, *concurrencies: int) -> list[Workload]:
        """`short` at only these concurrencies, or all of `short` if none of them is selected."""
        return [each for each in self.short if each.concurrency in concurrencies] or self.short

    def outline(self) -> Model:
        """The model without its weights."""
        return outline(EngineConfig(**self.options))

    def blueprint(self) -> Worker:
        """A worker that has read the checkpoint's config and has taken no memory."""
        return Worker(EngineConfig(**self.options), self.device)

    def load(self, **changes: Any) -> LLM:
        """An engine that has already run a few ticks. The caller closes it."""
        self.release()
        llm = LLM(**{**self.options, **changes})
        timing.run(llm.engine, WARM_UP.requests(shape_of(llm.engine)), WARM_UP.running)
        return llm

    def engine(self, formats: Formats | None = None) -> Engine:
        """The shared engine. It is loaded again if it has other formats."""
        formats = formats or self.formats
        if self._shared is None or formats != self._shared_formats:
            self._shared, self._shared_formats = self.load(**formats._asdict()), formats
        return self._shared.engine

    def release(self) -> None:
        """Close the shared engine."""
        if self._shared is not None:
            gc.collect()  # frees transformers' model, so that closing returns its memory too
            self._shared.close()
            self._shared = None

    def runs(self, workload: Workload, formats: Formats | None = None) -> list[timing.Timing]:
        """The repeats of a workload on the shared engine. They are run for the first suite that asks."""
        key = workload, formats or self.formats
        if key not in self._runs:
            engine = self.engine(formats)
            requests = workload.requests(shape_of(engine))
            self._runs[key] = [timing.run(engine, requests, workload.running) for _ in range(self.repeats)]
        return self._runs[key]


def shape_of(engine: Engine) -> ModelShape:
    return engine.info.shape


def random_model(shape: str, folder: Path) -> dict[str, Any]:
    """Arguments of `LLM` for one of `SHAPES` with random weights. Its config goes into `folder`."""
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    return {"model": folder, "load_format": "dummy"}


def child_environment() -> dict[str, str]:
    """The environment for a subprocess that must import this copy of loopserve."""
    environment = {name: value for name, value in os.environ.items() if name != "LOOPSERVE_API_KEY"}
    if (root := str(Path(loopserve.__file__).parents[1])) not in sys.path[1:]:  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    return environment
