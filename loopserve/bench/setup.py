"""What all suites of one run share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch

from loopserve.bench import timing
from loopserve.bench.floor import Ceilings
from loopserve.bench.shapes import SHAPES
from loopserve.bench.workloads import Preset, Workload
from loopserve.config import ModelShape
from loopserve.engine import Engine
from loopserve.llm import LLM

Row: TypeAlias = dict[str, str | int | float | None]


@dataclass(frozen=True)
class Setup:
    preset: Preset
    options: Mapping[str, Any]
    """Arguments of `LLM`."""
    device: torch.device
    ceilings: Ceilings
    repeats: int
    selected: Callable[[Workload], bool]

    @property
    def short(self) -> list[Workload]:
        """The selected concurrencies of that workload."""
        return [each for each in self.preset.throughput if each.name == "short" and self.selected(each)]

    def load(self, **changes: Any) -> LLM:
        """An engine that has already run a few ticks."""
        llm = LLM(**{**self.options, **changes})
        timing.run(llm.engine, Workload("warm-up", 8, 4, 2).requests(shape_of(llm.engine)), 2)
        return llm


def shape_of(engine: Engine) -> ModelShape:
    return engine._machine.model.shape


def random_model(shape: str, folder: Path) -> dict[str, Any]:
    """Arguments of `LLM` for one of `SHAPES` with random weights. Its config goes into `folder`."""
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    return {"model": folder, "load_format": "dummy"}
