import pytest
import torch

from loopserve.ops import reference
from loopserve.ops.limits import RESULT_WORDS, SCRATCH_RECORD
from loopserve.planning.plan import CONTINUES, DRAFT, REJECTED, SAMPLE, ExitRule
from tests.ops.twins import DEVICE, MARKS, compare, junk_state, kernels, put

pytestmark = MARKS


def random_tick(decode_seqs, prefill_rows, copies_kv, coda, width=1, window=1, rule=ExitRule.GATE, **sizes):
    """Slots at mixed depths, some of them stopped, and prefill rows in one more slot."""
    decoding = decode_seqs * width
    state = junk_state(
        torch.float32,
        slots=decode_seqs + 2,
        window=window,
        prefill_rows=prefill_rows,
        records=8 * decoding + 256,
        copies_kv=copies_kv,
        num_layers=1,
        outer_layers=int(coda),
        **sizes,
    )
    slots, decode, rows, count = state.slots, state.decode, state.rows, decode_seqs + 1
    decode_positions = count * window
    max_loops = torch.randint(1 + coda, 5, (count,))
    exited = (torch.rand(decode_positions) < 0.2) * (coda or window > 1)
    for view, values in (
        (slots.open_positions, (torch.rand(count) < 0.8) * torch.randint(1, window + 1, (count,))),
        (decode.token, torch.randint(3, (decode_positions,))),
        (decode.draft, torch.randint(-1, 3, (decode_positions,))),
        (decode.drafted_at, torch.randint(1, 4, (decode_positions,))),
        (slots.position, torch.randint(10, 14, (count,))),
        (slots.max_loops, max_loops),
        (decode.depth, torch.randint(4, (decode_positions,)) % max_loops.repeat_interleave(window) + exited),
        (slots.min_loops, torch.randint(1, 3, (count,))),
        (decode.survival, torch.rand(decode_positions)),
        (slots.exit_threshold, torch.rand(count) * 1.3),
        (decode.since_rule, torch.randint(2, (decode_positions,))),
        (decode.exited, exited),
        (slots.exit_delay, torch.randint(2, (count,))),
        (slots.trace_end, torch.randint(8, 14, (count,))),
        (slots.last_position, torch.randint(13, 20, (count,))),
        (slots.stop_count, torch.randint(3, (count,))),
        (state.stops, torch.randint(8, state.stops[:count].shape)),
        (state.trace, torch.randint(1, 5, state.trace[:count].shape)),
        (rows.slot, torch.randperm(count)[:decode_seqs].repeat(width)),
    ):
        put(view, values)
    slots.exit_rule[:], slots.reads[:], rows.reads[:], slots.forced_end[:] = (
        rule,
        0,
        0,
        torch.arange(count + 1) % 14,
    )
    slots.is_constrained[:] = 0
    records = torch.randperm(len(state.pool) - 1, device=DEVICE).int() + 1
    state.new_records[:decoding] = records[: 4 * decoding].view(decoding, 4)[:, : state.new_records.shape[1]]
    running, place = rows.slot[:decoding], torch.arange(decoding, device=DEVICE) // decode_seqs
    state.page_table[running, :, slots.position[running] + place] = records[4 * decoding : 8 * decoding].view(
        decoding, 4
    )
    state.page_table[count] = records[8 * decoding :].view(4, 64)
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


@pytest.mark.parametrize("copies_kv", [False, True], ids=["alias", "copy"])
@pytest.mark.parametrize(
    ("decode_seqs", "width", "window", "coda"), [(32, 4, 4, False), (40, 2, 3, True), (40, 1, 4, False)]
)
def test_draft_windows(decode_seqs, width, window, coda, copies_kv):
    state, decoding = random_tick(decode_seqs, 9, copies_kv, coda, width, window), decode_seqs * width
    compare(state, lambda ops: ops.prepare_rows(state))
    empty = state.report.outcomes[:decoding] == REJECTED
    assert len(state.rows.penalised_row[:decoding].unique()) == decoding
    state.gate[: decoding + 9].normal_()
    compare(state, lambda ops: ops.decide_exits(state))
    assert (state.rows.task[:decoding] == DRAFT).any() == (width > 1)

    with_logits = state.report.row[: int(state.report.logit_rows)].clamp(max=decoding - 1)
    next_tokens = state.rows.token[(with_logits + decode_seqs) % decoding]
    put(state.report.token, torch.where(torch.rand_like(next_tokens.float()) < 0.7, next_tokens, 5))
    compare(state, lambda ops: ops.accept_tokens(state))
    outcomes = state.report.outcomes[:decoding].view(width, decode_seqs)
    assert ((outcomes[1:] > CONTINUES) <= (outcomes[:-1] > CONTINUES)).all()
    assert ((outcomes[1:] == REJECTED) >= (outcomes[:-1] == REJECTED)).all()
    assert int(state.slots.open_positions[state.rows.slot[:decode_seqs]].max()) == width
    if width > 1:
        assert (outcomes[1] > CONTINUES).any(), "no draft window gave two tokens"
        assert ((outcomes.flatten() == REJECTED) & ~empty).any(), "no draft token was rejected"
    if copies_kv:
        compare(state, lambda ops: ops.copy_skipped(state))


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


@pytest.mark.parametrize(("coda", "width", "window"), [(False, 1, 1), (False, 2, 4), (True, 1, 1)])
def test_a_constrained_row_waits_for_the_mask_of_its_own_position(coda, width, window):
    state, index = random_tick(60, 9, False, coda, width, window), torch.arange(62)
    put(state.slots.is_constrained, index % 4 > 0)
    state.slots.open_positions[state.slots.is_constrained != 0] = 1
    state.masks.position[:] = state.slots.position.cpu() - (index % 4 == 2).int()
    state.masks.position[index % 4 == 3], state.rows.ends[60 * width] = -1, 1
    kernels.prepare_rows(state)
    compare(state, lambda ops: ops.decide_exits(state))
    kind, task = state.rows.slot[:60] % 4, state.rows.task[:60]
    exited = (state.rows.last[:60] | state.rows.exited[:60]) != 0
    assert {1, 2, 3} <= set(kind[exited].tolist())
    assert torch.equal(task[kind > 0], SAMPLE * (exited & (kind == 1))[kind > 0].int())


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
