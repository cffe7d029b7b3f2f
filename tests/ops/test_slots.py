from itertools import product

import pytest
import torch

from loopserve.ops import reference
from loopserve.ops.limits import RESULT_WORDS, SCRATCH_RECORD
from loopserve.ops.reference.blocks import hidden_row_of
from loopserve.planning.plan import DRAFT, NEVER, SAMPLE, ExitRule
from loopserve.worker.pinned import stamp
from tests.ops.twins import DEVICE, MARKS, buffers, compare, junk_state, kernels, put

pytestmark = MARKS


def random_tick(decode_seqs, prefill_rows, copies_kv, coda, decoding=None, window=1, rule=ExitRule.GATE, **sizes):
    """Slots at mixed depths that draft in all ways, some of them stopped, and prefill rows in one more slot."""
    decoding, count = decoding or decode_seqs, decode_seqs + 1
    state = junk_state(
        torch.float32,
        slots=decode_seqs + 2,
        window=window,
        prefill_rows=prefill_rows,
        records=4 * (decoding + count * window) + 256,
        copies_kv=copies_kv,
        num_layers=1,
        outer_layers=int(coda),
        **sizes,
    )
    slots, decode, rows, windows = state.slots, state.decode, state.rows, (count, window)
    max_loops, first = torch.randint(1 + coda, 5, (count,)), torch.randint(10, 14, (count,))
    depth = (torch.randint(4, windows) % max_loops[:, None]).sort(descending=True).values
    exited = (torch.rand(windows) < 0.2) * (coda or window > 1) * (depth.roll(1, 1) > 0)
    depth = torch.where(exited, depth.clamp(min=1 + coda), depth)
    place = (torch.arange(window) - first[:, None]) % window
    draft_pass = torch.tensor([1, 1, 2, NEVER - 1])[torch.randint(4, (count,))] + coda if window > 1 else first + NEVER
    for view, values in (
        (slots.open_positions, (torch.rand(count) < 0.8) * torch.randint(1, window + 1, (count,))),
        (decode.token, torch.randint(3, (count * window,))),
        (decode.draft, torch.randint(-1, 3, (count * window,))),
        (decode.drafted_at, torch.randint(1, 4, (count * window,))),
        (decode.copied, torch.randint(-1, 3, (count * window,))),
        (slots.position, first),
        (slots.max_loops, max_loops),
        (decode.depth, depth.gather(1, place).flatten()),
        (decode.exited, exited.gather(1, place).flatten()),
        (slots.min_loops, torch.randint(1, 3, (count,))),
        (decode.survival, torch.rand(count * window)),
        (slots.exit_threshold, torch.rand(count) * 1.3),
        (decode.since_rule, torch.randint(2, (count * window,))),
        (slots.exit_delay, torch.randint(2, (count,))),
        (slots.trace_end, torch.randint(8, 14, (count,))),
        (slots.last_position, torch.randint(13, 20 + 2 * window, (count,))),
        (slots.stop_count, torch.randint(3, (count,))),
        (slots.draft_pass, draft_pass),
        (slots.block, torch.randint(1, 5, (count,))),
        (slots.copies, torch.randint(window, (count,))),
        (slots.predicts, (draft_pass < 9) | (torch.rand(count) < 0.3 * (window > 1))),
        (state.stops, torch.randint(2, 12, state.stops[:count].shape)),
        (state.trace, torch.randint(1, 5, state.trace[:count].shape)),
        (state.history, torch.randint(3, state.history.shape)),
        (rows.decode_slot, torch.randperm(count)[:decode_seqs]),
    ):
        put(view, values)
    slots.exit_rule[:], slots.forced_end[:] = rule, torch.arange(count + 1) % 18
    slots.reads[:] = rows.reads[:] = slots.is_constrained[:] = slots.runs_alone[:] = 0
    slots.may_draft[:], slots.copies[count], state.report.logprob[:] = 1, 3, 0
    records = torch.randperm(len(state.pool) - 1, device=DEVICE).int() + 1
    offered, held, state.page_table[count, :, :64] = (
        each.view(4, -1) for each in records.split([4 * decoding, 4 * count * window, 256])
    )
    state.new_records[:decoding] = offered.T[:, : state.new_records.shape[1]]
    state.page_table[torch.arange(count)[:, None], :, first[:, None] + torch.arange(window)] = held.T.reshape(
        *windows, 4
    )
    state.pool.normal_()

    prefill = slice(decoding, decoding + prefill_rows)
    slots.max_loops[count], slots.stop_count[count], slots.last_position[count] = 4, 0, 50
    rows.slot[prefill], rows.position[prefill] = count, torch.arange(prefill_rows, device=DEVICE)
    rows.depth[prefill], rows.last[prefill] = torch.randint(4, (prefill_rows,)), torch.randint(2, (prefill_rows,))
    rows.task[prefill] = torch.randint(2, (prefill_rows,)) * 2
    rows.exited[prefill], rows.ends[prefill] = (
        torch.randint(2, (prefill_rows,)) * coda * (1 - rows.last[prefill].cpu()),
        0,
    )
    rows.task[decoding + prefill_rows - 1] = SAMPLE
    for view, value in zip(
        state.counts, (decoding, decoding + prefill_rows // 2, decoding + prefill_rows), strict=False
    ):
        view.fill_(value)
    state.counts.decode_seqs.fill_(decode_seqs)
    return state


@pytest.mark.parametrize("copies_kv", [False, True], ids=["alias", "copy"])
@pytest.mark.parametrize("decoding", [1, 7, 260])
@pytest.mark.parametrize(
    ("rule", "coda"), [(ExitRule.GATE, False), (ExitRule.NONE, False), (ExitRule.STATE_CHANGE, True)]
)
def test_bookkeeping(decoding, copies_kv, rule, coda):
    state = random_tick(decoding, 9, copies_kv, coda, rule=rule)
    compare(state, lambda ops: ops.prepare_rows(state))
    stopped = state.slots.open_positions[state.rows.slot[:decoding]] == 0
    idle = (stopped | (state.rows.exited[:decoding] != 0)).tolist()
    assert (state.rows.record[:decoding] == SCRATCH_RECORD).tolist() == idle
    assert (state.rows.hidden_row[:decoding] == len(state.page_table)).tolist() == idle

    state.gate[: decoding + 9].normal_()
    state.change[: decoding + 9].uniform_()
    compare(state, lambda ops: ops.decide_exits(state))
    put(state.report.token, torch.randint(8, (int(state.report.logit_rows),)))
    compare(state, lambda ops: ops.accept_tokens(state))
    if copies_kv:
        compare(state, lambda ops: ops.copy_skipped(state))


def draw_mostly_the_next_token(state):
    row = state.report.row[: int(state.report.logit_rows)]
    following = state.decode.token[hidden_row_of(state, state.rows.slot[row], state.rows.position[row] + 1)]
    put(state.report.token, torch.where(torch.rand_like(following.float()) < 0.8, following.clamp(min=0), 1))


@pytest.mark.parametrize(
    ("decode_seqs", "decoding", "window", "coda", "copies_kv"),
    [(40, 400, 16, False, False), (140, 200, 8, False, True), (40, 70, 4, True, False), (24, 150, 16, True, True)],
)
def test_draft_windows(decode_seqs, decoding, window, coda, copies_kv):
    state = random_tick(decode_seqs, 9, copies_kv, coda, decoding, window)
    rows, report = state.rows, state.report
    compare(state, lambda ops: ops.prepare_rows(state))
    before = {name: view.clone() for name, view in buffers(state).items() if not view.is_floating_point()}
    kernels.prepare_rows(state)
    assert all(torch.equal(buffers(state)[name], view) for name, view in before.items()), "it is not idempotent"
    present = report.loops[:decoding] != 0
    assert len(rows.penalised_row[:decoding][present].unique()) == present.sum() > decode_seqs
    state.gate[: decoding + 9].normal_()
    compare(state, lambda ops: ops.decide_exits(state))
    assert (rows.task[:decoding] == DRAFT).any()

    draw_mostly_the_next_token(state)
    report.logprob[: int(report.logit_rows) : 9], state.slots.runs_alone[:decode_seqs:5] = torch.nan, 1
    compare(state, lambda ops: ops.accept_tokens(state))
    assert report.slot[:decoding][report.outcome[:decoding] > 0].bincount().max() > 1, "no window gave two tokens"
    assert report.rejects_from[:decoding].any(), "no draft token was rejected"
    if copies_kv:
        compare(state, lambda ops: ops.copy_skipped(state))


@pytest.mark.parametrize(
    ("depths", "drafting", "rows", "places"),
    [
        ([3, 2, 1, 0], (1, 1), 8, [0, 1, 2, 3]),
        ([1, 1, 0], (1, 3), 8, [2]),
        ([1, 1, 1, 0], (1, 3), 8, [0, 1, 2, 3]),
        ([1, 1, 1, 0], (1, 3), 2, [0, 1]),
        ([1, 1], (1, 3), 8, [0, 1]),
        ([3, 3, 1, -1, 0, 0], (1, 3), 8, [0, 1, 4, 5]),
        ([2, -2, 2, 1, 0], (NEVER, 1), 8, [0, 1, 2]),
    ],
)
def test_which_positions_of_a_window_get_rows(depths, drafting, rows, places):
    """A negative depth is that of a position that has exited."""
    state = random_tick(1, 1, False, False, rows, window=8)
    slot, slots, depths = int(state.rows.decode_slot[0]), state.slots, torch.tensor(depths)
    slots.position[slot], slots.open_positions[slot] = 16, len(depths)
    slots.draft_pass[slot], slots.block[slot] = drafting
    put(state.decode.depth[8 * slot :], depths.abs())
    put(state.decode.exited[8 * slot :], depths < 0)
    compare(state, lambda ops: ops.prepare_rows(state))
    assert (state.report.position[:rows][state.report.loops[:rows] != 0] - 16).tolist() == places


@pytest.mark.parametrize(
    ("context", "followers"),
    [
        ([1, 2, 3, 4, 5, 9, 2], []),
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4]),
        ([1, 2, 3, 4, 1, 2, 7, 8, 9, 1, 2], [7, 8]),
        ([6, 1, 2, 3, 4, 1, 2, 7, 8, 9, 6, 1, 2], [3, 4, 1, 2, 7, 8]),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 9, 5], [6, 7, 1, 2]),
        ([9, 1, 2, 1, 2], [1, 2]),
        ([1, 2, 3, 0, 5, 1, 2], [3]),
        ([1, 2, 3, 4, *[9] * 2100, 1, 2], [3, 4]),
    ],
    ids=["one token", "two", "the latest", "the longest", "after an edit", "a cycle", "a stop token", "far back"],
)
def test_what_is_copied_from_the_context(context, followers):
    state = random_tick(1, 1, False, False, window=16, positions=2200)
    slots, last = state.slots, len(context) - 1
    slots.stop_count[2], state.stops[2, 0], slots.copies[2], slots.last_position[2] = 1, 0, 15, 2200
    state.rows.places[0], state.rows.position[1], state.rows.logit_row[1] = 0, last - 1, 0
    state.report.token[0] = context[-1]
    put(state.history[2], context[:-1])
    slots.forced_end[2] = 0
    compare(state, lambda ops: ops.accept_tokens(state))
    assert state.history[2, last : last + int(slots.open_positions[2])].tolist() == [context[-1], *followers]


@pytest.mark.parametrize(("waited", "prefill_ends", "due"), [(0, 0, False), (30, 0, True), (0, 1, True)])
def test_exited_rows_end_once_they_have_waited_or_a_coda_runs_anyway(waited, prefill_ends, due):
    state = random_tick(30, 9, False, coda=True, rule=ExitRule.STATE_CHANGE)
    state.counts.waited.fill_(waited)
    state.rows.ends[33], state.change[:] = prefill_ends, 9
    kernels.prepare_rows(state)
    compare(state, lambda ops: ops.decide_exits(state))
    exited = state.rows.last[:30] | state.rows.exited[:30]
    assert exited.any()
    assert state.rows.ends[:30].tolist() == (exited * due).tolist()
    assert int(state.counts.waited) == int(exited.sum()) * (not due)


@pytest.mark.parametrize(("coda", "decoding", "window"), [(False, 60, 1), (False, 240, 8), (True, 60, 1)])
def test_a_constrained_row_waits_for_the_mask_of_its_own_position_and_token(coda, decoding, window):
    """By slot: no constraint, right masks, those of other positions, of other tokens, none, and two publications."""
    state, index = random_tick(60, 9, False, coda, decoding, window), torch.arange(61)
    put(state.slots.is_constrained, index % 6 > 0)
    for slot, place in product(index[index % 6 != 4].tolist(), range(window)):
        position, kind = int(state.slots.position[slot]) + place, slot % 6
        token = int(state.decode.token[slot * window + position % window]) + (kind == 3)
        number = 7 + (kind == 5 and place > 0)
        state.masks.stamps[slot, position % window] = stamp(position - window * (kind == 2), token, number)
    state.rows.ends[decoding] = 1
    kernels.prepare_rows(state)
    compare(state, lambda ops: ops.decide_exits(state))
    kind, draws = state.rows.slot[:decoding] % 6, state.rows.task[:decoding] == SAMPLE
    exited = (state.rows.last[:decoding] | state.rows.exited[:decoding]) != 0
    assert {1, 2, 3, 4} <= set(kind[exited].tolist())
    assert torch.equal(draws, exited & ((kind < 2) | (kind == 5)))
    draw_mostly_the_next_token(state)
    compare(state, lambda ops: ops.accept_tokens(state))
    finals = state.report.slot[:decoding][state.report.outcome[:decoding] > 0].bincount(minlength=61)
    assert finals[5::6].max() == 1


@pytest.mark.parametrize("count", [0, 5, 4500])
def test_messages(count):
    def host(*shape):
        return torch.full(shape, -1, dtype=torch.int32, pin_memory=DEVICE == "cuda")

    commands, addresses, values = host(3, 9001), torch.randperm(5000)[:count], torch.randint(2**31, (count,))
    put(commands[2], torch.cat([torch.tensor([count]), addresses, values]))
    report = torch.randint(2**31, (9 + 200 * RESULT_WORDS,), dtype=torch.int32, device=DEVICE)
    logit_rows, loop_words = min(count, 150), count % 7
    report[0], report[1], size = logit_rows, loop_words, 9 + logit_rows * RESULT_WORDS + loop_words
    for ops in (reference, kernels):
        words = torch.full((5000,), -1, dtype=torch.int32, device=DEVICE)
        reports, turn = host(3, len(report)), torch.tensor([2], dtype=torch.int32, device=DEVICE)
        ops.apply_commands(commands, turn, words)
        ops.send_report(report, 9, reports, turn)
        assert int(turn) == 0
        assert words[addresses].tolist() == values.tolist()
        assert (words != -1).sum() == count
        assert reports[reports != -1].tolist() == reports[2, :size].tolist() == report[:size].tolist()
