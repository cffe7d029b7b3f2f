"""Ouro's exit gate, which `add_gate` in a config gives to any other looped model."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from loopserve.checkpoint import TensorFiles
from loopserve.checkpoint.config import flag, number
from loopserve.checkpoint.layout import ADD_GATE
from loopserve.errors import CheckpointError
from loopserve.layers.weights import Noise, WeightMap, on_meta
from loopserve.models.base import Model
from loopserve.models.loop_spec import Gate, LoopSpec
from loopserve.planning.plan import ExitRule
from loopserve.planning.shapes import NO_EARLY_EXIT, ModelShape

GATE_MODULE = "model.early_exit_gate"
GATE_WEIGHTS = _WEIGHT, _BIAS = f"{GATE_MODULE}.weight", f"{GATE_MODULE}.bias"


def gate_weights(weights: WeightMap, width: int) -> Gate:
    return Gate(
        weights.tensor(_WEIGHT, 1, width, dtype=torch.float32),
        weights.tensor(_BIAS, 1, dtype=torch.float32, noise=Noise(-1, 0.1)),
    )


def gate_threshold(config: Mapping[str, Any]) -> float:
    return number(config, "early_exit_threshold", 1.0)


def with_added_gate(family: type[Model], config: Mapping[str, Any]) -> type[Model]:
    """The family with a gate if the config asks for one. A family that has its own keeps that."""
    if flag(config, ADD_GATE) and family(config).build(WeightMap(on_meta, torch.float32)).gate is None:
        return _gated(family)
    return family


@cache
def _gated(family: type[Model]) -> type[Model]:
    class Gated(family):  # type: ignore[valid-type, misc]
        has_added_gate = True

        def __init__(self, config: Mapping[str, Any]) -> None:
            super().__init__(config)
            if self.shape.loop_limit == 1:
                raise CheckpointError(f"{ADD_GATE} needs a model that loops. Give a plain model loop_layers")
            if not self.shape.exits_early:
                raise CheckpointError(f"{ADD_GATE} is not possible, because {NO_EARLY_EXIT}")
            self.exit_threshold = gate_threshold(config)

        def build(self, weights: WeightMap) -> LoopSpec:
            spec: LoopSpec = super().build(weights)
            gate = gate_weights(self.on_driver(weights), self.shape.hidden_size)
            return replace(spec, gate=gate, exit_rule=ExitRule.GATE)

    Gated.__name__ = family.__name__  # messages and a saved config show it
    return Gated


class WithNewGate(TensorFiles):
    """A checkpoint's tensors, and an untrained gate. That gives every token the same small chance to exit in a loop."""

    def __init__(self, files: TensorFiles, shape: ModelShape) -> None:
        self._files, self.packed = files, files.packed
        self._gate = {_WEIGHT: torch.zeros(1, shape.hidden_size), _BIAS: torch.full((1,), -math.log(shape.num_loops))}
        self.shapes = files.shapes | {name: tuple(tensor.shape) for name, tensor in self._gate.items()}
        self.dtypes = files.dtypes | dict.fromkeys(self._gate, "F32")

    def read(self, progress: bool = False, only: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        yield from self._files.read(progress, only)
        yield from (pair for pair in self._gate.items() if only is None or pair[0] in only)
