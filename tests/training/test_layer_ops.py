"""Each fused operation of the backward pass against its PyTorch twin: results, and the gradient of every input."""

import numpy as np
import pytest
import torch

from loopserve.models import model_from_config
from loopserve.training.attention import Padding
from loopserve.training.inputs import read_rollouts
from loopserve.training.ops import reference
from loopserve.training.packing import pack
from tests.ops.twins import DEVICE, DTYPES, MARKS, TOLERANCE, noise
from tests.training.rollouts import TINY

fused = pytest.importorskip("loopserve.training.ops.triton")

pytestmark = [*MARKS, pytest.mark.parametrize("dtype", DTYPES, ids=str)]


@pytest.fixture(autouse=True)
def junk_in_new_tensors():
    """In this mode, PyTorch fills what it allocates with NaN."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def compare(dtype, run, *inputs):
    def results(ops):
        leaves = [each.detach().requires_grad_() for each in inputs]
        outputs = run(ops, *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        given = [noise(*each.shape[::-1], dtype=each.dtype).permute(*range(each.ndim)[::-1]) for each in outputs]
        return *outputs, *torch.autograd.grad(outputs, leaves, given)

    for found, wanted in zip(results(fused), results(reference), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=TOLERANCE[dtype] * wanted.abs().max().item())


def ragged_batch(head_dim):
    """Two samples share a prompt, one is padded, and the rows of the second loop come in no order."""
    prompts, tokens, depths = [[1, 2, 3], [1, 2, 3], [4]], [[1, 2, 3], [5, 6], [2, 2]], [[3, 1, 2], [3, 2], [1, 1]]
    packing = pack(read_rollouts(model_from_config(TINY).shape, prompts, tokens, depths))
    padding = Padding(packing, torch.rand(head_dim // 2), None, torch.device(DEVICE))
    return padding, np.arange(len(packing.token)), np.flatnonzero(packing.loops > 1)[::-1]


def test_pre_norm(dtype):
    compare(dtype, lambda ops, *inputs: ops.pre_norm(*inputs, 0.1), noise(19, 40), noise(40, dtype=dtype))


def test_add_normed(dtype):
    inputs = noise(19, 40), noise(19, 40, dtype=dtype), noise(40, dtype=dtype)
    compare(dtype, lambda ops, *inputs: ops.add_normed(*inputs, 0.1, 0.7), *inputs)


def test_swiglu(dtype):
    compare(dtype, lambda ops, both: ops.swiglu(both), noise(3, 2 * 600, dtype=dtype, scale=3))


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 6), (11, 11, 96)])
def test_pad_heads(dtype, heads, kv_heads, head_dim):
    padding, everyone, some = ragged_batch(head_dim)

    def two_loops(ops, first, second, stored):
        *padded, latest = ops.pad_heads(first, None, padding.cos_sin[0], padding.layout(everyone), kv_heads)
        return *padded, latest, *ops.pad_heads(second, stored, padding.cos_sin[0], padding.layout(some), kv_heads)

    first, second = (noise(len(rows), heads + 2 * kv_heads, head_dim, dtype=dtype) for rows in (everyone, some))
    pool = noise(len(everyone), 3, 2, kv_heads, head_dim, dtype=dtype)
    compare(dtype, two_loops, first, second, pool[:, 1])


def test_unpad(dtype):
    padding, _, some = ragged_batch(2)
    layout = padding.layout(some)
    compare(dtype, lambda ops, attended: ops.unpad(attended, layout), noise(len(layout.place_rows), 1100, dtype=dtype))
