"""Each packed format against its definition, in PyTorch and through the GEMM."""

import pytest
import torch

from loopserve.ops.packed import NVFP4, Codes, PackedMatrix, panel_shape
from tests.ops.twins import DEVICE, DTYPES, MARKS, PACKED, as_packed, in_bucket, junk, junk_state, kernels, noise

pytestmark = MARKS
each_format = pytest.mark.parametrize("stored", PACKED.values(), ids=PACKED)


def value_of(stored, code):
    if stored.codes == Codes.INT4:
        return code
    mantissa, exponent, bias = (1, 2, 1) if stored == NVFP4 else (3, 4, 7)
    sign, power, fraction = code >> mantissa + exponent, code >> mantissa & 2**exponent - 1, code % 2**mantissa
    return (-1) ** sign * ((power > 0) + fraction / 2**mantissa) * 2.0 ** (max(power, 1) - bias)


@each_format
def test_stored_rows_widen_to_code_times_scales(stored):
    outputs, inputs = 37, 160
    panels = junk(panel_shape(stored, outputs, inputs, torch.float32), torch.uint8, "cpu")
    matrix = PackedMatrix(stored, panels, torch.zeros(outputs), inputs, torch.float32)
    codes = torch.randint(2**stored.bits, (outputs, inputs), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # NaN in E4M3
    groups = 2.0 ** torch.randint(-9, 8, (outputs, -(-inputs // stored.group)))
    scales, zero_points = torch.rand(outputs), torch.randint_like(groups, 16) if stored.has_zero_points else None
    for rows in torch.randperm(outputs).split(20):
        matrix.store(rows, codes[rows], scales[rows], groups[rows], None if zero_points is None else zero_points[rows])

    wanted = torch.tensor([[value_of(stored, code) for code in row] for row in codes.tolist()]).float()
    if stored.codes == Codes.INT4:
        wanted -= 8 if zero_points is None else zero_points.repeat_interleave(stored.group, 1)[:, :inputs]
    wanted = wanted * groups.repeat_interleave(stored.group, 1)[:, :inputs] * scales[:, None]
    assert torch.equal(matrix.widen(0, outputs), wanted)
    assert torch.equal(matrix.widen(19, 99), wanted[19:])


@each_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("each_kernel")
def test_the_gemm_widens_each_weight_exactly(stored, dtype):
    """The rows of an identity matrix pick single weights, so no sum rounds."""
    state = in_bucket(junk_state(dtype, prefill_rows=128, hidden_size=96, vocab_size=40), 96)
    state.counts.computed.fill_(96)
    state.normed[:96] = torch.eye(96, device=DEVICE)
    matrix = as_packed(stored, noise(40, 96, dtype=dtype))
    kernels.linear(state, state.normed, matrix, state.logits, state.counts.computed)
    assert torch.equal(state.logits[:96].T, matrix.widen(0, 40))


def test_four_bits_take_little_more_than_a_quarter():
    bits = {name: stored.atom_bytes(torch.bfloat16) * 8 / (16 * 64) for name, stored in PACKED.items()}
    assert bits == {"nvfp4": 4.5, "mxfp8": 8.5, "int4": 4.25, "int4 with zeros": 5}
