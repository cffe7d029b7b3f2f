"""What all suites of one run share."""

import gc
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch

import loopserve
from loopserve.bench import timing
from loopserve.bench.floor import Ceilings
from loopserve.bench.shapes import SHAPES
from loopserve.bench.workloads import Preset, Workload
from loopserve.checkpoint import locate, read_config
from loopserve.config import EngineConfig, ModelShape
from loopserve.engine import Engine
from loopserve.llm import LLM
from loopserve.models import model_from_config
from loopserve.models.base import Model

Row: TypeAlias = dict[str, str | int | float | None]


@dataclass
class Setup:
    """Suites that need no engine of their own share one, and its timings. Loading another engine closes it."""

    preset: Preset
    options: Mapping[str, Any]
    """Arguments of `LLM`."""
    device: torch.device
    ceilings: Ceilings
    repeats: int
    selected: Callable[[Workload], bool]
    has_targets: bool
    """Whether this is the model, and the kind of device, that the targets are for."""
    _shared: LLM | None = field(default=None, init=False)
    _runs: dict[Workload, list[timing.Timing]] = field(default_factory=dict, init=False)

    @property
    def short(self) -> list[Workload]:
        """The workload named "short", at each selected concurrency."""
        return [each for each in self.preset.throughput if each.name == "short" and self.selected(each)]

    def outline(self) -> Model:
        """The model without its weights."""
        config = EngineConfig(**self.options)
        return model_from_config(
            read_config(locate(config.model, revision=config.revision, weights=False), config.hf_overrides)
        )

    def load(self, **changes: Any) -> LLM:
        """An engine that has already run a few ticks. The caller closes it."""
        self.release()
        llm = LLM(**{**self.options, **changes})
        timing.run(llm.engine, Workload("warm-up", 8, 4, 2).requests(shape_of(llm.engine)), 2)
        return llm

    def engine(self) -> Engine:
        """The shared engine, ready to run."""
        engine = self._loaded()
        if engine.is_suspended:
            gc.collect()  # frees whatever used the device while the engine was suspended
            engine.resume()
        return engine

    def suspended_engine(self) -> Engine:
        """The shared engine, with only its weights on the device."""
        engine = self._loaded()
        engine.suspend("recompute", weights="keep")
        return engine

    def _loaded(self) -> Engine:
        self._shared = self._shared or self.load()
        return self._shared.engine

    def release(self) -> None:
        """Close the shared engine."""
        if self._shared is not None:
            gc.collect()  # so that closing hands back a baseline's memory too
            self._shared.close()
            self._shared = None

    def runs(self, workload: Workload) -> list[timing.Timing]:
        """The repeats of a workload on the shared engine. They are run for the first suite that asks."""
        if workload not in self._runs:
            engine = self.engine()
            requests = workload.requests(shape_of(engine))
            self._runs[workload] = [timing.run(engine, requests, workload.concurrency) for _ in range(self.repeats)]
        return self._runs[workload]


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
