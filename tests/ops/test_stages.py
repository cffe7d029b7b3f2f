import pytest
import torch

from loopserve.ops.state import Phase
from tests.ops.twins import DEVICE, DTYPES, MARKS, compare, in_bucket, junk_state, noise, put

pytestmark = MARKS


@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize(("prompt_start", "decoding"), [(0, 0), (5, 4), (270, 260)])
def test_select(phase, prompt_start, decoding):
    state = junk_state(torch.float32, prefill_rows=300, outer_layers=2)
    rows, sizes = state.rows, torch.tensor([3, 1, 7, 2, 4, 6])
    count, state.page_table[:] = prompt_start + int(sizes.sum()), torch.randint(300, state.page_table.shape)

    def by_tile(most, *of_tiles):
        return torch.cat([torch.randint(most, (prompt_start,)), torch.tensor(of_tiles).repeat_interleave(sizes)])

    position = torch.cat([torch.randint(-1, 8, (prompt_start,)), torch.arange(count - prompt_start)])
    put(rows.position, position)
    put(rows.depth, by_tile(3, 0, 2, 1, 0, 3, 3))
    put(rows.exited, by_tile(2, 0, 0, 0, 0, 0, 0))
    put(rows.ends, by_tile(2, 0, 0, 0, 0, 1, 1) * (position >= 0))
    for view in (rows.slot, rows.token, rows.hidden_row, rows.record, rows.table_start):
        put(view, torch.randint(4, (count,)))
    put(rows.tile_start, prompt_start + sizes.cumsum(0) - sizes)
    put(rows.tile_rows, sizes)
    for view, value in (
        (state.counts.prompt_start, prompt_start),
        (state.counts.decoding, decoding),
        (state.counts.computed, count),
        (state.counts.tiles, 6),
    ):
        view.fill_(value)
    compare(state, lambda ops: ops.select_rows(state, phase))
    assert int(state.stage_counts.tiles) == (4 if phase == Phase.CORE else 2)


@pytest.mark.parametrize(
    ("dtype", "width"), [*((dtype, 40) for dtype in DTYPES), pytest.param(torch.bfloat16, 5280, marks=pytest.mark.gpu)]
)
def test_the_state_that_is_carried_from_loop_to_loop(dtype, width):
    state = in_bucket(junk_state(dtype, outer_layers=2, hidden_size=width), 16)
    state.counts.computed.fill_(9)
    put(state.rows.position, torch.randint(5000, (9,)))
    for view in (state.rows.hidden_row, state.rows.tick_row):
        put(view, torch.randperm(30, device=DEVICE)[:9])
    state.residual[:9].normal_()
    put(state.rows.depth, [0] * 9)
    compare(state, lambda ops: ops.start_states(state, None, 1e-5, 0.6, None))
    compare(state, lambda ops: ops.load_state(state))
    state.residual[:9].normal_()
    compare(state, lambda ops: ops.store_state(state, None, 1e-5, 1.0))
    assert state.adapter_input[:9].isfinite().all()
    assert (state.change > 0).sum() == 9


@pytest.mark.parametrize("outer_layers", [0, 2])
def test_a_damped_loop_moves_the_state_part_of_the_way(outer_layers):
    state = in_bucket(junk_state(torch.float32, outer_layers=outer_layers, hidden_size=40), 16)
    state.counts.computed.fill_(3)
    for view in (state.rows.hidden_row, state.rows.tick_row):
        put(view, [7, 2, 9])
    old = noise(3, 40)
    (state.hidden if outer_layers else state.loop_input)[[7, 2, 9], :40] = old
    state.residual[:3].normal_()
    norm = noise(40)
    compare(state, lambda ops: ops.store_state(state, norm, 1e-5, 0.25))
    output = torch.nn.functional.rms_norm(state.residual[:3], [40], norm, 1e-5)
    torch.testing.assert_close(state.hidden[[7, 2, 9], :40], 0.75 * old + 0.25 * output)


def test_the_gate_reads_the_state_and_not_the_preludes_output():
    state = in_bucket(junk_state(torch.float32, outer_layers=2, hidden_size=40), 16)
    state.counts.computed.fill_(9)
    put(state.rows.hidden_row, torch.randperm(12)[:9])
    state.hidden[:, :40].normal_()
    weight, bias = torch.randn(1, 40, device=DEVICE), torch.randn(1, device=DEVICE)
    compare(state, lambda ops: ops.exit_signals(state, weight, bias))
    wanted = (state.hidden[state.rows.hidden_row[:9], :40] * weight).sum(1) + bias
    torch.testing.assert_close(state.gate[:9], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_second", [False, True])
def test_two_states_that_are_summed(has_second):
    state = in_bucket(junk_state(torch.float16, has_inner_state=True), 16)
    state.counts.computed.fill_(4)
    put(state.rows.hidden_row, [7, 2, 9, 4])
    put(state.rows.depth, [0, 1, 0, 2])
    state.residual[:4].normal_()
    state.hidden[[2, 4]] = noise(2, 80)
    second, *norms = noise(3, 40, dtype=torch.float16)
    compare(state, lambda ops: ops.start_states(state, norms[0], 1e-5, None, None))
    compare(state, lambda ops: ops.start_states(state, None, 1e-5, None, second if has_second else None))
    assert torch.equal(state.hidden[9], torch.cat([state.residual[2], second if has_second else state.residual[2]]))
    compare(state, lambda ops: ops.sum_states(state, *((None, norms[0]) if has_second else (norms[1], None)), 1e-5))
    assert state.normed[:4].isfinite().all()
