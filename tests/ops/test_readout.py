"""Exit rules that read logits, and per-loop outputs, in a batch of all rules and of rows that ask for nothing."""

import pytest
import torch

from loopserve.ops import reference
from loopserve.ops.limits import LOOP_HEADER, RESULT_WORDS
from loopserve.planning.plan import DRAFT, READ, SAMPLE, ExitRule
from tests.ops.test_slots import random_tick
from tests.ops.twins import DEVICE, MARKS, compare, kernels, put

pytestmark = MARKS

SEQS = 13


def entries(ops, state):
    """By row, since their order is free."""
    state.report.loop_words.zero_()
    ops.report_loops(state)
    words = (
        state.report.body[int(state.report.logit_rows) * RESULT_WORDS :][: int(state.report.loop_words)].cpu().clone()
    )
    found = {}
    while len(words):
        found[int(words[1])], words = words[: words[0]], words[words[0] :]
    return found


@pytest.mark.parametrize(("coda", "width", "window"), [(False, 1, 1), (False, 2, 4), (True, 1, 1)])
@pytest.mark.parametrize("vocab", [131, pytest.param(49152, marks=pytest.mark.gpu)])
def test_matches_its_twin(vocab, coda, width, window):
    state = random_tick(SEQS, 9, False, coda, SEQS * width, window, vocab_size=vocab)
    slots, rows, index, last = state.slots, state.rows, torch.arange(SEQS + 2), SEQS * width + 8
    put(slots.exit_rule, index % len(ExitRule))
    put(slots.loop_logprobs, torch.tensor([-1, 0, 3, -1, 20])[index % 5])
    put(slots.loop_hidden_states, index % 7 == 0)
    slots.reads[:] = (
        (slots.loop_logprobs >= 0) | (slots.loop_hidden_states != 0) | (slots.exit_rule >= ExitRule.ENTROPY)
    )
    slots.open_positions[slots.reads != 0], slots.max_loops[:], slots.trace_end[:] = 1, 4, 0
    state.decode.exited[:], state.decode.depth[:] = 0, torch.randint(4, state.decode.depth.shape)
    slots.exit_threshold[slots.exit_rule == ExitRule.KL], state.decode.survival[-window:] = 99, 0.7
    rows.reads[last], rows.depth[last], rows.exited[last], rows.task[last], rows.hidden_row[last] = 1, 2, 0, READ, 3
    state.kept_rows[:] = torch.randperm(state.kept_rows.numel(), device=DEVICE).view(-1, 4)
    state.kept_rows[5] = state.kept_rows[5, 0].clone()  # the KL rule alone keeps one row
    for view in (state.gate, state.hidden, state.logits, state.kept_logits):
        view.normal_(std=2)
    state.kept_logits.sub_(state.kept_logits[:, :vocab].amax(1, keepdim=True))
    state.kept_logits[:, vocab] = state.kept_logits[:, :vocab].logsumexp(1)
    state.change.uniform_()

    kernels.prepare_rows(state)
    compare(state, lambda ops: ops.decide_exits(state))
    read = (rows.reads[: last + 1] != 0).nonzero()[:, 0]
    assert (rows.task[read] == READ).all() and 4 < len(read) <= SEQS
    compare(state, lambda ops: ops.read_logits(state))
    assert {READ, SAMPLE, *[DRAFT] * (window > 1)} == set(rows.task[read].tolist())

    put(state.report.token, torch.randint(vocab, (int(state.report.logit_rows),)))
    found, wanted = entries(kernels, state), entries(reference, state)
    assert found.keys() == wanted.keys() and len(found) > 3
    for row, entry in found.items():
        assert len(entry) >= LOOP_HEADER
        assert torch.equal(entry, wanted[row])
    compare(state, lambda ops: ops.accept_tokens(state))
