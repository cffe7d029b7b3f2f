"""Int8 matrices in a CPU's own layout."""

import pytest
import torch

from loopserve.ops.host_int8 import HostInt8Matrix
from loopserve.ops.packed import INT8
from loopserve.ops.reference.int8 import quantize

OUTPUTS, INPUTS = 500, 70


@pytest.fixture
def stored():
    """A matrix that was written over junk, in two scattered parts, and the weights that it stands for."""
    codes, scales = quantize(torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0)))
    panels = torch.full(HostInt8Matrix.panel_shape(OUTPUTS, INPUTS), 0xFF, dtype=torch.uint8)
    matrix = HostInt8Matrix(INT8, panels, torch.full((OUTPUTS,), torch.nan), INPUTS, torch.float32)
    for outputs in torch.randperm(OUTPUTS).chunk(2):
        matrix.store(outputs, codes[outputs], scales[outputs])
    return matrix, codes * scales[:, None]


@pytest.mark.parametrize(("start", "stop"), [(0, OUTPUTS), (190, 390), (200, 201)])
def test_a_range_of_outputs_is_that_of_the_widened_weights(stored, start, stop):
    (matrix, weights), x = stored, torch.randn(5, INPUTS)
    assert torch.equal(matrix.widen(start, stop), weights[start:stop])
    torch.testing.assert_close(matrix.project(x, start, stop), x @ weights[start:stop].T, rtol=0, atol=1e-4)


def test_a_row_has_the_same_bits_in_any_batch(stored):
    matrix, x = stored[0], torch.randn(70, INPUTS)
    x[3] = torch.nan
    batch = matrix.project(x, 0, OUTPUTS)
    for row in (0, 4, 69):
        assert torch.equal(matrix.project(x[row : row + 1], 0, OUTPUTS)[0], batch[row])


def test_an_engine_on_a_cpu_uses_it(make_llm):
    spec = make_llm(quantization="int8").engine.worker.spec
    assert all(isinstance(linear.weight, HostInt8Matrix) for linear in spec.loop_linears)
