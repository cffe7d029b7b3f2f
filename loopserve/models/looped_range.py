"""Makes a range of a plain model's layers a loop. The layers before it are the prelude, and those after it the coda."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from loopserve.checkpoint.config import MAX_LOOPS, check, factor, size
from loopserve.checkpoint.layout import ADD_GATE
from loopserve.checkpoint.overrides import with_overrides
from loopserve.errors import CheckpointError
from loopserve.layers.kv_cache import with_window
from loopserve.layers.weights import WeightMap
from loopserve.models.decoder import Decoder
from loopserve.models.stages import Stage, ToFirstStates, ToState
from loopserve.ops.state import Phase
from loopserve.planning.shapes import SlidingShape

LOOPED = "looped_"
"""Starts the `model_type` of a saved model with a range, so that other engines do not take it for the plain model."""


def loop_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The three options of a config's looped range, with their defaults filled in. Empty if it has no range."""
    if (layers := config.get("loop_layers")) is None:
        return {}
    step, loops = factor(config, "loop_step", 1.0), size(config, "num_loops", 2, MAX_LOOPS)
    return {"loop_layers": list(check.items("loop_layers", layers)), "num_loops": loops, "loop_step": step}


def with_loop_options(config: Mapping[str, Any], loops: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config with another range. Without one, an added gate has nothing to decide and is left out."""
    return with_overrides(config if loops["loop_layers"] else {**config, ADD_GATE: False}, loops)


class LoopedRange(Decoder):
    """Without `loop_layers` in its config, it runs each layer once."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._core: range | None = None
        if not (options := loop_options(config)):
            if config.get("num_loops") not in (None, 1) or config.get("loop_step") not in (None, 1):
                raise CheckpointError(
                    f"num_loops and loop_step need loop_layers, such as 0:{self.depth} for all layers"
                )
            return
        if len(bounds := options["loop_layers"]) != 2:
            raise check.refuse("loop_layers", "the first layer of the loop and the first after it", bounds)
        start = check.integer("the start of loop_layers", bounds[0], 0, self.depth - 1)
        self._core = core = range(start, check.integer("the end of loop_layers", bounds[1], start + 1, self.depth))
        self._step, loops = options["loop_step"], options["num_loops"]
        outer = [layer for layer in range(self.depth) if layer not in core]
        self.record_groups, self.norms_each_loop = [core, outer], False
        counts = {"num_layers": len(core), "outer_layers": len(outer), "num_loops": loops}
        shape = replace(self.shape, extra_loops=int(loops == 1), sliding=SlidingShape(), **counts)
        sliding = (sum(self.slides[layer] for layer in layers) for layers in (core, outer))
        self.shape = with_window(shape, self.shape.sliding.window, *sliding)

    def config_to_save(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._core is None:
            return config
        kind, classes = config["model_type"].removeprefix(LOOPED), [f"Looped{type(self).__name__}ForCausalLM"]
        kept = {name: value for name, value in config.items() if name != "auto_map"}  # that code would not loop
        return kept | {"model_type": LOOPED + kind, "architectures": classes} | loop_options(config)

    def _stages(self, weights: WeightMap, norm: Tensor) -> list[Stage]:
        if (core := self._core) is None:
            return super()._stages(weights, norm)
        # The layers are allocated in their order, so that a weight has the same place whatever the range is.
        prelude = Stage(self._blocks(weights, range(core.start)), Phase.PRELUDE, output=ToFirstStates())
        loop = Stage(self._blocks(weights, self.record_groups[0]), output=ToState(self._step))
        if not self.shape.has_coda:
            return [loop]
        return [prelude, loop, Stage(self._blocks(weights, range(core.stop, self.depth)), Phase.CODA)]
