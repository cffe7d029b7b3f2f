"""Reads `quantization_config`. FP8 is the one stored format that loads."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from loopserve.errors import CheckpointError
from loopserve.settings.checks import Checker

Block: TypeAlias = tuple[int | None, int | None]
"""The rows and the columns of a weight that share one scale. None is all of them."""

_PER_TENSOR: Block = None, None
_PER_CHANNEL: Block = 1, None
_USUAL = _PER_TENSOR, _PER_CHANNEL, (128, 128)
_UNPACKED = "float-quantized", "naive-quantized", "mixed-precision"

_check = Checker(CheckpointError)


def scale_blocks(config: Mapping[str, Any]) -> tuple[Block, ...]:
    """The ways in which this checkpoint's FP8 weights may be scaled. Refuses any other quantisation."""
    if (settings := config.get("quantization_config")) is None:
        return _USUAL
    settings = _object("quantization_config", settings)
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_blocks(settings)
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if method != "fp8":
        algorithm = f" with quant_algo={settings['quant_algo']!r}" if settings.get("quant_algo") else ""
        raise _refusal(f"quant_method={method!r}{algorithm}")
    size = settings.get("weight_block_size")
    return _USUAL if size is None else (_block("weight_block_size", size),)


def _compressed_blocks(settings: Mapping[str, Any]) -> tuple[Block, ...]:
    if settings.get("transform_config"):
        raise _refusal("compressed-tensors with a transform_config")
    sparsity = _object("sparsity_config", settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _refusal(f"compressed-tensors with the sparse format {sparsity!r}")
    blocks = []
    for group in _object("config_groups", settings.get("config_groups") or {}).values():
        if (weights := _object("each of config_groups", group).get("weights")) is not None:
            blocks.append(_group_block(_object("weights", weights), group.get("format") or settings.get("format")))
    if not blocks and settings.get("format", "dense") not in ("dense", *_UNPACKED):
        raise _refusal(f"compressed-tensors in the format {settings['format']!r}")
    return tuple(blocks) or _USUAL


def _group_block(weights: Mapping[str, Any], stored_as: object) -> Block:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    if stored_as not in _UNPACKED or (kind, bits) != ("float", 8):
        raise _refusal(f"compressed-tensors with {kind}{bits} weights in the format {stored_as!r}")
    if not weights.get("symmetric", True):
        raise _refusal("compressed-tensors with zero points")
    if strategy == "block":
        return _block("block_structure", weights.get("block_structure"))
    if strategy not in ("tensor", "channel"):
        raise _refusal(f"compressed-tensors with the weight strategy {strategy!r}")
    return _PER_TENSOR if strategy == "tensor" else _PER_CHANNEL


def _block(name: str, size: object) -> Block:
    name = f"{name} in config.json"
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise _check.refuse(name, "two integers", size)
    return _check.integer(name, size[0], 1, 2**24), _check.integer(name, size[1], 1, 2**24)


def _object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise _check.refuse(f"{name} in config.json", "an object", value)
    return value


def _refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"quantization_config in config.json states {what}, which is not supported. The quantised checkpoints that "
        "load are FP8, as fp8 or compressed-tensors. For smaller weights, load the unquantised checkpoint with "
        'quantization="int8".'
    )
