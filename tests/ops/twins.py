"""Runs each operation as a kernel and as its PyTorch twin, from the same memory, and compares all that they leave."""

from dataclasses import fields, replace
from functools import partial

import pytest
import torch

from loopserve.layers.kv_cache import KVCache
from loopserve.layers.linear import Linear
from loopserve.layers.weights import WeightMap
from loopserve.ops import reference
from loopserve.ops.packed import MXFP8, NVFP4, Codes, Format, PackedMatrix, panel_shape
from loopserve.ops.state import Bucket, DeviceState
from loopserve.planning.shapes import Capacity, ModelShape
from loopserve.worker.memory import BumpAllocator, measure
from tests.doubles import JUNK
from tests.ops.allocation import allocate_state, masks_for

kernels = pytest.importorskip("loopserve.ops.triton")


def _hasten(interpreter):
    """Spare the interpreter two chores, each a quarter or more of its time.

    It computes conditions that only Triton's debug mode asserts. It also patches `triton.language` anew at each call
    of a device function, though the patches last until the launch ends.
    """
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once_for_each_module(function):
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_unpatched(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once_for_each_module, launch_unpatched


ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    _hasten(pytest.importorskip("triton.runtime.interpreter"))
DEVICE = "cuda" if ON_GPU else "cpu"
MARKS = [pytest.mark.gpu] * ON_GPU
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU  # the interpreter has no bfloat16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of a buffer's largest value


def junk_state(
    dtype,
    *,
    slots=4,
    prefill_rows=80,
    positions=64,
    records=300,
    copies_kv=False,
    processed=False,
    window=1,
    int8=False,
    **sizes,
):
    """A device state with no rows, and NaN or -1 in everything else."""
    defaults = {"vocab_size": 70, "hidden_size": 40, "intermediate_size": 56, "num_layers": 2, "num_heads": 4}
    defaults |= {"num_kv_heads": 2, "head_dim": 24, "max_positions": positions, "num_loops": 4}
    shape = ModelShape(**defaults | sizes)
    capacity = Capacity(
        slots=slots,
        positions=positions,
        loops=4,
        prefill_rows=prefill_rows,
        records=records,
        copies_kv=copies_kv,
        draft_width=window,
        kept_logits=4 * min(slots, 16),
        **KVCache(shape, dtype).layout,
    )

    build = partial(allocate_state, shape=shape, capacity=capacity, dtype=dtype, int8=int8)
    workspace, pool = build(BumpAllocator(torch.full((measure(build),), JUNK, dtype=torch.uint8, device=DEVICE)))
    workspace.initialise(torch.rand(shape.head_dim // 2))
    return workspace.device_state(pool, masks_for(workspace), processed)


def in_bucket(state, rows):
    return replace(state, bucket=Bucket(rows, prompts=True))


def buffers(state):
    """Every buffer by name, except the host's masks and the scratch that only the kernels use."""
    named = {}
    for field in fields(DeviceState):
        value = getattr(state, field.name)
        if isinstance(value, torch.Tensor):
            named[field.name] = value
        elif isinstance(value, tuple) and field.name not in (
            "bucket",
            "parts",
            "sliding_parts",
            "routing",
            "gates",
            "masks",
        ):
            named |= {f"{field.name}.{name}": view for name, view in value._asdict().items()}
    del named["counts.parts"], named["mask_copies"], named["report.body"]  # the report's other views cover its body
    for name in ("counts.sliding_parts", "sliding.position", "sliding.table_start", "sliding.members"):
        del named[name]
    return {name: view for name, view in named.items() if view.numel()}


def compare(state, run, ignore=()):
    """`run(ops)` must change the same words in the same way. The kernels' results stay in `state`."""
    named = {name: view for name, view in buffers(state).items() if name not in ignore}
    before = {name: view.clone() for name, view in named.items()}
    run(reference)
    wanted = {name: view.clone() for name, view in named.items()}
    for name, view in named.items():
        view.copy_(before[name])
    run(kernels)
    for name, view in named.items():
        scale = float(wanted[name].nan_to_num(0, 0, 0).abs().max()) if view.is_floating_point() else 0
        tolerance = TOLERANCE[state.query.dtype] * scale
        torch.testing.assert_close(
            view, wanted[name], rtol=0, atol=tolerance, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


def put(view, values):
    values = torch.as_tensor(values)
    view[: len(values)] = values.to(view.device)


def noise(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def as_int8(weight):
    weights = WeightMap(partial(junk, device=weight.device), weight.dtype, int8=True)
    linear = Linear.plain(weights, "weight", *weight.shape)
    weights.targets["weight"].store(weight)
    return linear.weight


def as_packed(stored, weight):
    """Random codes and scales, with about the size of `weight`. Every code but NaN occurs."""
    (outputs, inputs), device = weight.shape, weight.device
    panels = junk(panel_shape(stored, outputs, inputs, weight.dtype), torch.uint8, device)
    matrix = PackedMatrix(stored, panels, torch.ones(outputs, device=device), inputs, weight.dtype)
    codes = torch.randint(2**stored.bits, weight.shape, dtype=torch.uint8, device=device)
    codes[codes & 127 == 127] = 0
    groups = torch.rand(outputs, -(-inputs // stored.group), device=device) * 17 - 9
    scales = groups.floor().exp2() if stored == MXFP8 else groups.exp2()
    zero_points = torch.randint_like(groups, 16) if stored.has_zero_points else None
    matrix.store(torch.arange(outputs, device=device), codes, torch.ones(outputs, device=device), scales, zero_points)
    matrix.scales.mul_(weight.float().std(1) / matrix.widen(0, outputs).std(1))
    return matrix


PACKED = {
    "nvfp4": NVFP4,
    "mxfp8": MXFP8,
    "int4": Format(Codes.INT4, 64),
    "int4 with zeros": Format(Codes.INT4, 32, True),
}
FORMATS = {"16 bits": lambda weight: weight, "int8": as_int8}
FORMATS |= {name: partial(as_packed, stored) for name, stored in PACKED.items()}


def junk(shape, dtype, device):
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), JUNK, dtype=torch.uint8, device=device).view(dtype)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
