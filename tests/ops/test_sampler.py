import math

import pytest
import torch

from loopserve.ops import reference
from loopserve.planning.plan import DRAFT, READ, SAMPLE, SCORE
from tests.ops.twins import DEVICE, MARKS, compare, in_bucket, junk_state, kernels, put

pytestmark = MARKS

NEUTRAL = {
    "has_penalties": 0,
    "allowed_count": 0,
    "min_tokens": 0,
    "forced_end": 0,
    "is_constrained": 0,
    "prompt_length": 2**20,
    "inverse_temperature": 1.0,
    "min_p_cutoff": -math.inf,
    "top_k": 0,
    "top_p": 1.0,
    "logprobs": 5,
    "prompt_logprobs": 5,
}
SETTINGS = [
    {"inverse_temperature": 0.0},
    {},
    {"inverse_temperature": 2.5},
    {"inverse_temperature": 1e20},
    {"inverse_temperature": 1e-6},
    {"top_k": 1},
    {"top_k": 7, "inverse_temperature": 0.3},
    {"top_p": 0.6},
    {"top_p": 1e-30},
    {"min_p_cutoff": -1.5},
    {"min_p_cutoff": 0.0},
    {"min_p_cutoff": -3.0, "top_k": 20, "top_p": 0.8, "inverse_temperature": 0.7},
    {"min_p_cutoff": -0.5, "top_k": 60},
]


def with_logit_rows(settings, vocab, processed=False):
    count = len(settings)
    state = in_bucket(
        junk_state(torch.float32, slots=count, prefill_rows=1, vocab_size=vocab, processed=processed), count
    )
    state.report.logit_rows.fill_(count)
    for view in (state.report.row, state.rows.slot, state.rows.position, state.rows.penalised_row):
        put(view, torch.arange(count))
    put(state.rows.task, [SAMPLE] * count)
    for name, neutral in NEUTRAL.items():
        put(getattr(state.slots, name), [own.get(name, neutral) for own in settings])
    for view in (state.slots.key_low, state.slots.key_high):
        put(view, torch.randint(-(2**31), 2**31, (count,)))
    state.logits[:count].normal_(std=2)
    return state


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
@pytest.mark.parametrize("vocab", [131, 9001, pytest.param(49152, marks=pytest.mark.gpu)])
def test_matches_its_twin(vocab, processed):
    state = with_logit_rows([*SETTINGS, {"inverse_temperature": 3.0, "top_k": 2}], vocab, processed)
    state.rows.task[len(SETTINGS)], state.rows.target[len(SETTINGS)] = SCORE, vocab - 1
    if processed:  # its log-probabilities near -1e20 would set the tolerance for all
        state.slots.inverse_temperature[3] = 4
    compare(state, lambda ops: ops.sample(state))
    assert state.report.logprob[: len(SETTINGS) + 1].isfinite().all()


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
def test_a_forced_token_replaces_the_draw_even_if_a_filter_drops_it(processed):
    forced = [{"inverse_temperature": 0.0}, {"top_k": 3}, {"top_k": 3}, {}]
    state = with_logit_rows([*(own | {"forced_end": 9} for own in forced), {}], 131, processed)
    tokens = state.logits[:4].argsort(descending=True)[range(4), [1, 2, 3, 100]]
    state.history[range(4), range(1, 5)], state.rows.task[4] = tokens.int(), READ
    compare(state, lambda ops: ops.sample(state))
    assert state.report.token[:5].tolist() == [*tokens.tolist(), -1]
    assert state.report.rank[:4].tolist() == [2, 3, 4, 101]
    assert state.report.logprob[:4].isfinite().tolist() == [not processed, True, not processed, True]


@pytest.mark.parametrize("vocab", [131, 9001, pytest.param(151936, marks=pytest.mark.gpu)])
def test_only_tokens_in_the_hosts_mask_are_drawn_unless_it_is_empty(vocab):
    plain = {"has_penalties": 1, "is_constrained": 1, "top_p": 0.9}
    state = with_logit_rows([plain, plain, plain, plain | {"is_constrained": 0}], vocab)
    slots = state.slots
    slots.repetition_penalty[:], slots.presence_penalty[:], slots.frequency_penalty[:], slots.bias_count[:] = 1, 0, 0, 0
    state.history[:], slots.prompt_length[:], state.masks.words[:] = 0, 1, 0
    state.masks.words[0, 0, 0], state.masks.words[0, 0, -1], state.masks.words[1] = -(2**31) + 2, 1, 0x10001
    compare(state, lambda ops: ops.apply_penalties(state))
    allowed = [row.isfinite().nonzero()[:, 0].tolist() for row in state.penalised_logits[:4]]
    assert allowed == [[1, 31, (vocab - 1) // 32 * 32], [*range(0, vocab, 16)], [], [*range(vocab)]]
    compare(state, lambda ops: ops.sample(state))
    assert all(
        token in (own or range(vocab)) for token, own in zip(state.report.token[:4].tolist(), allowed, strict=True)
    )


@pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernel"])
def test_ties_and_logits_that_are_not_finite(ops):
    state = with_logit_rows(
        [{"inverse_temperature": 0.0, "logprobs": 3}, {"top_k": 1, "logprobs": 3}, {}, {}, {}], 131, processed=True
    )
    state.logits[:2, [90, 40, 77]] = 30.0
    state.logits[2, 5], state.logits[3, 6], state.logits[4] = math.nan, math.inf, math.nan
    ops.sample(state)
    report = state.report
    assert report.token[0] == 40
    assert report.top_tokens[:2, :3].tolist() == [[40, 77, 90]] * 2
    assert report.logprob[:2].tolist() == pytest.approx([0, -math.log(3)])
    assert report.logprob[2:5].isnan().all()
    assert report.token[2:5].tolist() == [0, 0, 0]


@pytest.mark.parametrize("by", ["key", "position"])
@pytest.mark.parametrize(
    ("setting", "weights"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"inverse_temperature": 2.0}, [64, 16, 4, 1, 1]),
        ({"top_k": 2}, [8, 4, 0, 0, 0]),
        ({"top_p": 0.8}, [8, 4, 2, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [8, 4, 0, 0, 0]),
        ({"min_p_cutoff": math.log(0.2)}, [8, 4, 2, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(setting, weights, by):
    draws = 8000
    state = with_logit_rows([setting] * draws, 5, processed=True)
    state.logits[:] = torch.tensor([8.0, 4, 2, 1, 1], device=DEVICE).log()
    if by == "key":
        state.rows.position[:] = 3
    else:
        state.slots.key_low[:], state.slots.key_high[:] = 0, 0
    (kernels if DEVICE == "cuda" else reference).sample(state)
    wanted = torch.tensor(weights) / sum(weights)
    token = state.report.token[:draws].cpu()
    spread = (wanted * (1 - wanted) / draws).sqrt()
    assert ((token.bincount(minlength=5) / draws - wanted).abs() <= 4 * spread).all()
    torch.testing.assert_close(state.report.logprob[:draws].cpu(), wanted.log()[token])


def test_a_draft_reports_only_the_token_that_would_be_drawn():
    state = with_logit_rows(SETTINGS, 131)
    kernels.sample(state)
    drawn = state.report.token[: len(SETTINGS)].clone()
    state.report.token[:], state.report.logprob[:], state.rows.task[:] = -1, 7, DRAFT
    compare(state, lambda ops: ops.sample(state))
    assert state.report.token[: len(SETTINGS)].equal(drawn)
    assert (state.report.logprob == 7).all()


def test_top_p_draws_the_same_token_whether_or_not_its_cutoff_is_searched_for():
    tokens = []
    for processed in (False, True):
        torch.manual_seed(1)
        state = with_logit_rows(
            [{"top_p": share / 25, "inverse_temperature": 0.6} for share in range(1, 25)], 131, processed
        )
        kernels.sample(state)
        tokens.append(state.report.token[:24].tolist())
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
@pytest.mark.parametrize("vocab", [131, 9001, pytest.param(49152, marks=pytest.mark.gpu)])
def test_bias_and_penalties_match_their_twin(vocab, processed):
    state = with_logit_rows(
        [
            {"has_penalties": 1, "inverse_temperature": 0.0},
            {"has_penalties": 1, "top_p": 0.7},
            {},
            {"has_penalties": 1},
        ],
        vocab,
        processed,
    )
    state.rows.task[3], state.rows.target[3] = SCORE, 1
    slots, likely = state.slots, state.logits[:2].topk(12).indices
    for view, values in (
        (state.rows.position, [40, 63]),
        (slots.prompt_length, [41, 9]),
        (slots.repetition_penalty, [4.0, 0.7]),
        (slots.frequency_penalty, [0.0, 0.6]),
        (slots.presence_penalty, [0.5, -0.3]),
        (slots.bias_count, [0, 3]),
    ):
        put(view, values)
    put(state.history[0], likely[0, torch.randint(8, (41,))])
    put(state.history[1], likely[1, torch.randint(8, (64,))])
    put(state.bias_tokens[1], likely[1, [0, 5, 11]])
    put(state.bias_values[1], [-100.0, 1.5, 2.0])
    compare(state, lambda ops: ops.apply_penalties(state))
    assert state.penalised_logits.isfinite().all(1).tolist() == [True, True, False, False]
    compare(state, lambda ops: ops.sample(state))
    assert state.report.token[0] != likely[0, 0]


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
@pytest.mark.parametrize("vocab", [131, 9001, pytest.param(49152, marks=pytest.mark.gpu)])
def test_masks_match_their_twin(vocab, processed):
    cases = [
        {"allowed_count": 3, "inverse_temperature": 0.0},
        {"allowed_count": 3, "top_k": 20},
        {"allowed_count": 100, "top_p": 0.7, "min_tokens": 3},
        {"min_tokens": 3, "inverse_temperature": 0.0},
        {"min_tokens": 2, "inverse_temperature": 0.0},
    ]
    state = with_logit_rows([{"has_penalties": 1} | case for case in cases], vocab, processed)
    shared = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "bias_count": 0}
    for name, value in (shared | {"prompt_length": 3, "stop_count": 2}).items():
        getattr(state.slots, name).fill_(value)
    state.logits[:5, 0] = -20
    likely = state.logits[:5].topk(100).indices
    state.rows.position[:5], state.history[:5] = 4, 0  # two tokens have been generated
    state.stops[:5, :2], state.allowed_tokens[:5, :100] = likely[:, :2], likely.flip(1)
    state.allowed_tokens[0, 0], state.logits[0, 0] = 0, 50
    compare(state, lambda ops: ops.apply_penalties(state))
    assert state.penalised_logits[:5].isfinite().sum(1).tolist() == [3, 3, 98, vocab - 2, vocab]
    compare(state, lambda ops: ops.sample(state))
    tokens = state.report.token[:5].tolist()
    assert (tokens[0], tokens[3], tokens[4]) == (0, likely[3, 2], likely[4, 0])
    assert tokens[1] in likely[1, -3:] and tokens[2] in likely[2, 2:]
    assert not state.report.top_logprobs[:5, :5].isnan().any()
