"""Says what a model that does not fit needs, and which options would make it fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from loopserve.checkpoint.quantization import NVFP4, Quantization
from loopserve.config import EngineConfig
from loopserve.errors import DeviceMemoryError
from loopserve.worker.platform import Platform

_SMALLER_WEIGHTS: dict[str, dict[str, object]] = {
    'pass dtype="bfloat16"': {"dtype": torch.bfloat16},
    'pass quantization="int8"': {"int8": True},
    "load a four-bit checkpoint": {"packing_of": Quantization(main=NVFP4).dummy_packing},
}


class Room:
    """The memory that a rank may take. Make it before the rank takes any."""

    def __init__(self, config: EngineConfig, platform: Platform, weight_bytes: Callable[..., int]) -> None:
        """`weight_bytes` measures this rank's weights, after any changes to the arguments of their `WeightMap`."""
        self._config, self._platform, self._weight_bytes = config, platform, weight_bytes
        self._free = platform.memory_limit(1)
        has_share = config.kv_cache_memory_bytes is None
        self.allowed = platform.memory_limit(config.gpu_memory_utilization) if has_share else self._free

    def shortage(self, buffers: int = 0, kv: int = 0) -> DeviceMemoryError:
        """Without arguments, the weights alone do not fit."""
        weights = self._weight_bytes()
        needs = f"{_size(weights)} for its weights, and more for buffers and KV"
        if buffers:
            parts = f"{_size(weights)} for its weights, {_size(buffers)} for buffers and {_size(kv)} for KV"
            needs = f"{_size(weights + buffers + kv)}: {parts}"
        return DeviceMemoryError(
            f"out of memory: the model needs {needs}. The engine may take {_size(self.allowed)} on "
            f"{self._platform.name}. You could {'; or '.join(self._remedies(weights, buffers, kv))}."
        )

    @contextmanager
    def explaining(self, buffers: int = 0, kv: int = 0) -> Iterator[None]:
        """Replaces the error of an allocation that fails."""
        try:
            yield
        except DeviceMemoryError as error:
            raise self.shortage(buffers, kv) from error

    def _remedies(self, weights: int, buffers: int, kv: int) -> Iterator[str]:
        config, for_weights = self._config, self.allowed - buffers - kv
        if self.allowed < self._free > weights + buffers + kv:
            yield f"raise gpu_memory_utilization, up to the {_size(self._free)} that are free"
        if buffers and config.kv_cache_memory_bytes is not None:
            yield "lower kv_cache_memory_bytes"
        if buffers:
            yield "lower max_num_seqs, max_num_batched_tokens or max_model_len, which size the buffers"
        for remedy, changes in _SMALLER_WEIGHTS.items():
            if (size := self._weight_bytes(**changes)) < min(weights, for_weights):
                yield f"{remedy}, for weights of {_size(size)}"
        yield "free some memory, or use a larger device"


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{max(0, count) / 2**20:.1f} MiB"
