import pytest
import torch

from loopserve.config import MixerShape
from loopserve.ops.weights import Mixing
from tests.ops.twins import DTYPES, MARKS, compare, in_bucket, junk_batch, kernels, noise, put, same_bits

pytestmark = MARKS

SMALL = MixerShape(layers=2, heads=2, head_dim=6, groups=2, state_size=5, taps=3)
REAL = MixerShape(layers=2, heads=48, head_dim=32, groups=1, state_size=128, taps=4)


def weights(shape, dtype):
    channels, heads = shape.convolved_size, shape.heads
    taps, bias = noise(channels, 1, shape.taps, dtype=dtype, scale=0.5), noise(channels, dtype=dtype)
    norm = noise(shape.inner_size, dtype=dtype)
    return Mixing(taps, bias, noise(heads) - 2, noise(heads), noise(heads), norm, 1e-5, (0.0, 1e30))


def set_rows(batch, stepped, prompts):
    """Each list holds (slot, start, stop)."""
    rows = [(slot, position) for slot, start, stop in stepped + prompts for position in range(start, stop)]
    slot, position = torch.tensor(rows).T
    put(batch.rows.slot, slot)
    put(batch.rows.position, position)
    batch.counts.stepped.fill_(sum(stop - start for _, start, stop in stepped))
    batch.counts.computed.fill_(len(rows))
    return len(rows)


def mix(ops, batch, mixing):
    ops.mix(batch, ops.plan_runs(batch), mixing, 1)


@pytest.mark.parametrize(
    ("dtype", "shape", "length"),
    [*((dtype, SMALL, 9) for dtype in DTYPES), pytest.param(torch.bfloat16, REAL, 300, marks=pytest.mark.gpu)],
)
def test_live_rebuilt_and_prompt_rows_in_one_batch(dtype, shape, length):
    """Slot 1 has stopped, slot 2 has prompt rows and later rebuilt ones, and slots 2 and 5 start over junk."""
    batch, mixing = junk_batch(dtype, slots=6, script_rows=length + 20, mixer=shape), weights(shape, dtype)
    count = set_rows(batch, [(0, 7, 8), (1, -1, 0), (3, 1, 2), (2, 2, 5)], [(2, 0, 2), (4, 6, 6 + length), (5, 0, 1)])
    for slot in (0, 3, 4):
        batch.mixer.windows[slot, 1].normal_()
        batch.mixer.states[slot, 1].normal_()
    batch.mixer.windows[3, 1, 1:] = 0  # what position 0 leaves
    batch.mixer.projected[:count].normal_()
    ignore = "mixer.projected", "mixer.runs", "counts.runs", "counts.stepped_runs"
    inputs = batch.mixer.projected.clone()
    compare(batch, lambda ops: (batch.mixer.projected.copy_(inputs), mix(ops, in_bucket(batch, count), mixing)), ignore)
    assert batch.mixer.gated[:count].isfinite().all(1).tolist() == [row != 1 for row in range(count)]
    assert batch.mixer.states[1].isnan().all() and batch.mixer.states[:, 0].isnan().all()


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_chunk_and_as_either_kind():
    batch, mixing = junk_batch(torch.bfloat16, script_rows=200, mixer=REAL), weights(REAL, torch.bfloat16)
    inputs = noise(200, REAL.projected_size)

    def run(cuts, prompt):
        outputs = []
        for start, stop in zip([0, *cuts], [*cuts, 200], strict=True):
            runs = [(2, start, stop)]
            count = set_rows(batch, runs * (not prompt), runs * prompt)
            batch.mixer.projected[:count] = inputs[start:stop]
            mix(kernels, in_bucket(batch, count), mixing)
            outputs.append(batch.mixer.gated[:count].clone())
        return torch.cat(outputs), batch.mixer.states[2, 1].clone()

    whole = run([], True)
    assert whole[0].isfinite().all()
    for prompt in (True, False):
        assert all(map(same_bits, run([1, 2, 3, 70, 199], prompt), whole))
