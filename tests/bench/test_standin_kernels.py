"""The stand-in's kernels against their PyTorch twins: on a GPU if there is one, or else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loopserve.bench import standin_glue
from tests.ops.twins import DEVICE, DTYPES, MARKS, TOLERANCE

standin_kernels = pytest.importorskip("loopserve.bench.standin_kernels")

pytestmark = MARKS


@pytest.fixture(params=DTYPES[1:], ids=str)
def draw(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=request.param, device=DEVICE)


def assert_twins(name, *arguments):
    """The kernel and its PyTorch twin agree in their result, and in what they write to their arguments."""
    results = []
    for module in (standin_kernels, standin_glue):
        own = [each.clone() if torch.is_tensor(each) else each for each in arguments]
        results.append([getattr(module, name)(*own), *filter(torch.is_tensor, own)])
    tolerance = TOLERANCE[arguments[0].dtype]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("normed_branch", [False, True])
def test_add_norm(draw, normed_branch):
    assert_twins(
        "add_norm", draw(3, 200), 3 * draw(3, 200), draw(200) / 2 if normed_branch else None, draw(200) / 2, 0.1
    )


@pytest.mark.parametrize(("count", "heads", "kv_heads", "head_dim"), [(1, 5, 5, 128), (3, 4, 2, 24)])
def test_rotate(draw, count, heads, kv_heads, head_dim):
    angles, lengths = draw(7, head_dim // 2).float(), torch.tensor([3, 7], dtype=torch.int32, device=DEVICE)
    stacked, cos_sin = draw(2 * count, (heads + 2 * kv_heads) * head_dim), torch.stack([angles.cos(), angles.sin()], 2)
    assert_twins("rotate", stacked, cos_sin, lengths, draw(2, 7, 2, kv_heads, head_dim))


def test_swiglu(draw):
    assert_twins("swiglu", draw(3, 2 * 1100))


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
def test_they_compile_for_hopper_once_for_all_batches():
    command, environment = [sys.executable, "-m", "tests.bench.compile_standin"], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert sorted(done.stdout.split()) == ["_add_norm", "_add_norm", "_rotate", "_swiglu"]
