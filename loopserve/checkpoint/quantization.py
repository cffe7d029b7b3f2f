"""Reads `quantization_config`, and refuses the formats that do not load.

The config says which formats a checkpoint may hold. The tensors of each weight say which one that weight has.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from math import gcd
from typing import Any, NamedTuple, TypeAlias

from loopserve.checkpoint.layout import MODELOPT_CONFIG
from loopserve.errors import CheckpointError
from loopserve.settings.checks import Checker

Block: TypeAlias = tuple[int | None, int | None]
"""The rows and the columns of a weight that share one scale. None is all of them."""

E2M1_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0
"""What each code of NVFP4 stands for."""
MIN_GROUP, MAX_GROUP = 16, 64  # inputs that share a scale in the engine's matrices

_PER_TENSOR: Block = None, None
_PER_CHANNEL: Block = 1, None
_USUAL = _PER_TENSOR, _PER_CHANNEL, (128, 128)
_MODELOPT_FILES = f"config.json or {MODELOPT_CONFIG}"

_check = Checker(CheckpointError)


class Packing(NamedTuple):
    """A format that stays packed in the engine."""

    name: str
    group: int
    """The inputs that share a scale, or 0 for all of them."""
    has_zero_points: bool = False

    @property
    def bits(self) -> int:
        return 8 if self == MXFP8 else 4

    @property
    def in_engine(self) -> "Packing":
        """The engine divides a large group into smaller ones with the same scale."""
        return self._replace(group=gcd(self.group, MAX_GROUP))

    def __str__(self) -> str:
        zero_points = " with zero points" if self.has_zero_points else ""
        return f"{INT4} in groups of {self.group}{zero_points}" if self.name == INT4 else self.name


NVFP4, MXFP8, INT4 = Packing("NVFP4", 16), Packing("MXFP8", 32), "int4"

_MODELOPT: Mapping[str, Packing | None] = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP8": MXFP8,
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": None,
    "MIXED_PRECISION": None,
}
_COMPRESSED = {  # the formats in which compressed-tensors stores each type of weight
    "float8": ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision"),
    "float4": ("nvfp4-pack-quantized", "mixed-precision"),
    "int4": ("pack-quantized", "mixed-precision"),
}


class Quantization(NamedTuple):
    blocks: Sequence[Block] = _USUAL
    """The ways in which FP8 weights may be scaled."""
    packings: Sequence[Packing] = ()
    """The packed formats that weights may have."""
    main: Packing | None = None
    """The first packed format that the config names."""
    ignored: Sequence[str] = ()
    """Patterns of the modules that are not quantised."""

    def dummy_packing(self, weight: str) -> Packing | None:
        """The format of a matrix when there are no tensors to tell it. The head is then never packed."""
        module = weight.removesuffix(".weight")
        is_ignored = any(_matches(pattern, module) for pattern in ("lm_head", *self.ignored))
        return None if self.main is None or is_ignored else self.main.in_engine


def read_quantization(config: Mapping[str, Any]) -> Quantization:
    if (settings := config.get("quantization_config")) is None:
        return Quantization()
    settings = _object("quantization_config", settings)
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if str(method).startswith("modelopt") or (method is None and "quant_algo" in settings):
        return _modelopt(_object("quantization", settings.get("quantization", settings), _MODELOPT_FILES))
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if method != "fp8":
        raise _refusal(f"quant_method={method!r}")
    size = settings.get("weight_block_size")
    return Quantization(_USUAL if size is None else (_block("weight_block_size", size),))


def _modelopt(settings: Mapping[str, Any]) -> Quantization:
    """A checkpoint may name one format here and hold others too, so all of modelopt's are allowed."""
    layers, named = _object("quantized_layers", settings.get("quantized_layers") or {}, _MODELOPT_FILES).values(), []
    for scheme in (settings, *(_object("each of quantized_layers", layer, _MODELOPT_FILES) for layer in layers)):
        if (algorithm := scheme.get("quant_algo")) is None:  # only the KV is quantised
            continue
        if str(algorithm).upper() not in _MODELOPT:
            raise _refusal(f"modelopt with quant_algo={algorithm!r}")
        if packing := _MODELOPT[algorithm.upper()]:
            if (group := scheme.get("group_size") or packing.group) != packing.group:
                raise _refusal(f"{packing} with group_size={group!r}")
            named.append(packing)
    return Quantization((_PER_TENSOR, _PER_CHANNEL), (NVFP4, MXFP8), next(iter(named), None), _ignored(settings))


def _compressed_tensors(settings: Mapping[str, Any]) -> Quantization:
    if settings.get("transform_config"):
        raise _refusal("compressed-tensors with a transform_config")
    sparsity = _object("sparsity_config", settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _refusal(f"compressed-tensors with the sparse format {sparsity!r}")
    schemes = []
    for group in _object("config_groups", settings.get("config_groups") or {}).values():
        if (weights := _object("each of config_groups", group).get("weights")) is not None:
            schemes.append(_scheme(_object("weights", weights), group.get("format") or settings.get("format")))
    if not schemes and settings.get("format", "dense") not in ("dense", *_COMPRESSED["float8"]):
        raise _refusal(f"compressed-tensors in the format {settings['format']!r}")
    packings = [scheme for scheme in schemes if isinstance(scheme, Packing)]
    blocks = [scheme for scheme in schemes if not isinstance(scheme, Packing)]
    return Quantization(blocks or _USUAL, packings, next(iter(packings), None), _ignored(settings))


def _scheme(weights: Mapping[str, Any], stored_as: object) -> Packing | Block:
    """The format of one of compressed-tensors' `config_groups`. A block stands for FP8."""
    kind, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("strategy")
    if stored_as not in _COMPRESSED.get(kind, ()):
        raise _refusal(f"compressed-tensors with {kind} weights in the format {stored_as!r}")
    if (order := weights.get("actorder")) and order not in ("weight", "static"):  # those leave the groups in order
        raise _refusal(f"compressed-tensors with actorder={order!r}, whose groups are scattered by g_idx")
    has_zero_points, group = not weights.get("symmetric", True), weights.get("group_size")
    if has_zero_points and kind != INT4:
        raise _refusal(f"compressed-tensors with zero points for {kind} weights")
    match kind, strategy, group:
        case "float8", "tensor", _:
            return _PER_TENSOR
        case "float8", "channel", _:
            return _PER_CHANNEL
        case "float8", "block", _:
            return _block("block_structure", weights.get("block_structure"))
        case "float8", "group", MXFP8.group if stored_as in ("mxfp8-quantized", "mixed-precision"):
            return MXFP8
        case "float4", "tensor_group", NVFP4.group:
            return NVFP4
        case "int4", "channel", _:
            return Packing(INT4, 0, has_zero_points)
        case "int4", "group", int() if group > 0 and group % MIN_GROUP == 0:
            return Packing(INT4, group, has_zero_points)
    raise _refusal(f"compressed-tensors with {kind} weights, the strategy {strategy!r} and group_size={group!r}")


def _ignored(settings: Mapping[str, Any]) -> list[str]:
    patterns = settings.get("ignore") or settings.get("exclude_modules") or ()
    return [str(pattern) for pattern in _check.items("the modules that quantization_config ignores", patterns)]


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern[3:], module)) if pattern.startswith("re:") else fnmatchcase(module, pattern)
    except re.error:
        raise _check.refuse("each module that quantization_config ignores", "a name or a pattern", pattern) from None


def _block(name: str, size: object) -> Block:
    name = f"{name} in config.json"
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise _check.refuse(name, "two integers", size)
    return _check.integer(name, size[0], 1, 2**24), _check.integer(name, size[1], 1, 2**24)


def _object(name: str, value: object, file: str = "config.json") -> Mapping[str, Any]:
    return _check.mapping(f"{name} in {file}", value)


def _refusal(what: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint's quantization_config states {what}, which is not supported. The formats that load are FP8, "
        "NVFP4, MXFP8 and compressed-tensors' int4. For smaller weights, you can also load the unquantised checkpoint "
        'with quantization="int8".'
    )
