import pytest
import torch

from loopserve.ops import MambaWeights
from loopserve.planning.shapes import MambaShape
from tests.ops.twins import DTYPES, MARKS, compare, in_bucket, junk_state, kernels, noise, put, same_bits

pytestmark = [*MARKS, pytest.mark.usefixtures("each_kernel")]

SMALL = MambaShape(layers=2, heads=2, head_dim=6, groups=2, state_size=5, taps=3)
REAL = MambaShape(layers=2, heads=48, head_dim=32, groups=1, state_size=128, taps=4)
GROUPED = MambaShape(layers=2, heads=8, head_dim=64, groups=2, state_size=256, taps=4)


def random_weights(shape, dtype):
    channels, heads = shape.convolved_size, shape.heads
    taps, bias = noise(channels, 1, shape.taps, dtype=dtype, scale=0.5), noise(channels, dtype=dtype)
    norm = noise(shape.inner_size, dtype=dtype)
    return MambaWeights(taps, bias, noise(heads) - 2, noise(heads), noise(heads), norm, 1e-5, (0.0, 1e30))


def set_rows(state, others, prompts):
    """Both lists hold runs as (slot, start, stop). `others` are the decode and rebuilt rows."""
    rows = [(slot, position) for slot, start, stop in others + prompts for position in range(start, stop)]
    slot, position = torch.tensor(rows).T
    put(state.rows.slot, slot)
    put(state.rows.position, position)
    state.counts.prompt_start.fill_(sum(stop - start for _, start, stop in others))
    state.counts.computed.fill_(len(rows))
    return len(rows)


def run_mamba(ops, state, weights):
    ops.run_mamba(state, ops.plan_mamba(state), weights, 1)


@pytest.mark.parametrize(
    ("dtype", "shape", "length"),
    [
        *((dtype, SMALL, 29) for dtype in DTYPES),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in ((torch.bfloat16, REAL, 300), (torch.float32, GROUPED, 40))
        ),
    ],
)
def test_decode_rebuilt_and_prompt_rows_in_one_batch(dtype, shape, length):
    """Slot 1 has stopped, slot 2 has prompt rows and later rebuilt ones, and slots 2 and 5 start on junk."""
    state, weights = junk_state(dtype, slots=6, prefill_rows=length + 30, mamba=shape), random_weights(shape, dtype)
    count = set_rows(
        state, [(0, 47, 48), (1, -1, 0), (3, 1, 2), (2, 14, 18)], [(2, 0, 14), (4, 22, 22 + length), (5, 0, 1)]
    )
    for slot in (0, 3, 4):
        state.mamba.conv_states[slot, 1].normal_()
        state.mamba.recent[slot, 1].uniform_(0, 0.5)
    state.mamba.ssm_states[[0, 4], 1] = noise(2, *state.mamba.ssm_states.shape[2:])
    state.mamba.conv_states[3, 1, 1:] = 0  # what position 0 leaves
    state.mamba.projected[:count].normal_()
    ignore = "mamba.projected", "mamba.inputs", "mamba.runs", "counts.runs", "counts.prompt_run_start"
    inputs = state.mamba.projected.clone()
    compare(
        state,
        lambda ops: (state.mamba.projected.copy_(inputs), run_mamba(ops, in_bucket(state, count), weights)),
        ignore,
    )
    assert state.mamba.gated[:count].isfinite().all(1).tolist() == [row != 1 for row in range(count)]
    assert state.mamba.ssm_states[[1, 3, 5]].isnan().all() and state.mamba.ssm_states[:, 0].isnan().all()


@pytest.mark.gpu
def test_a_row_has_the_same_bits_however_its_run_is_cut():
    state, weights = junk_state(torch.bfloat16, prefill_rows=200, mamba=REAL), random_weights(REAL, torch.bfloat16)
    inputs = noise(200, REAL.projected_size)

    def run(cuts, prompt):
        outputs = []
        for start, stop in zip([0, *cuts], [*cuts, 200], strict=True):
            runs = [(2, start, stop)]
            count = set_rows(state, runs * (not prompt), runs * prompt)
            state.mamba.projected[:count] = inputs[start:stop]
            run_mamba(kernels, in_bucket(state, count), weights)
            outputs.append(state.mamba.gated[:count].clone())
        return torch.cat(outputs), state.mamba.ssm_states[2, 1].clone()

    for prompt in (True, False):
        whole = run([], prompt)
        assert whole[0].isfinite().all()
        assert all(map(same_bits, run([1, 2, 3, 15, 16, 70, 199], prompt), whole))
