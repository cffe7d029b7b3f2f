import math

import pytest
import torch

from loopserve.ops import reference
from loopserve.tasks import GUESS, SAMPLE, SCORE
from tests.ops.twins import DEVICE, MARKS, compare, in_bucket, junk_batch, kernels, put

pytestmark = MARKS

NEUTRAL = {
    "adjusts": 0,
    "coldness": 1.0,
    "floor": -math.inf,
    "top_k": 0,
    "top_p": 1.0,
    "logprobs": 5,
    "prompt_logprobs": 5,
}
SETTINGS = [
    {"coldness": 0.0},
    {},
    {"coldness": 2.5},
    {"coldness": 1e20},
    {"coldness": 1e-6},
    {"top_k": 1},
    {"top_k": 7, "coldness": 0.3},
    {"top_p": 0.6},
    {"top_p": 1e-30},
    {"floor": -1.5},
    {"floor": 0.0},
    {"floor": -3.0, "top_k": 20, "top_p": 0.8, "coldness": 0.7},
    {"floor": -0.5, "top_k": 60},
]


def with_picks(settings, vocab, processed=False):
    count = len(settings)
    batch = in_bucket(
        junk_batch(torch.float32, slots=count, script_rows=1, vocab_size=vocab, processed=processed), count
    )
    batch.report.picks.fill_(count)
    for view in (batch.report.row, batch.rows.slot, batch.rows.position, batch.rows.adjusted):
        put(view, torch.arange(count))
    put(batch.rows.task, [SAMPLE] * count)
    for name, neutral in NEUTRAL.items():
        put(getattr(batch.slots, name), [own.get(name, neutral) for own in settings])
    for view in (batch.slots.key_low, batch.slots.key_high):
        put(view, torch.randint(-(2**31), 2**31, (count,)))
    batch.logits[:count].normal_(std=2)
    return batch


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
@pytest.mark.parametrize("vocab", [131, 9001, pytest.param(49152, marks=pytest.mark.gpu)])
def test_matches_its_twin(vocab, processed):
    batch = with_picks([*SETTINGS, {"coldness": 3.0, "top_k": 2}], vocab, processed)
    batch.rows.task[len(SETTINGS)], batch.rows.target[len(SETTINGS)] = SCORE, vocab - 1
    if processed:  # its log-probabilities near -1e20 would set the tolerance for all
        batch.slots.coldness[3] = 4
    compare(batch, lambda ops: ops.sample(batch))
    assert batch.report.logprob[: len(SETTINGS) + 1].isfinite().all()


@pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "kernel"])
def test_ties_and_broken_logits(ops):
    batch = with_picks([{"coldness": 0.0, "logprobs": 3}, {"top_k": 1, "logprobs": 3}, {}, {}, {}], 131, processed=True)
    batch.logits[:2, [90, 40, 77]] = 30.0
    batch.logits[2, 5], batch.logits[3, 6], batch.logits[4] = math.nan, math.inf, math.nan
    ops.sample(batch)
    report = batch.report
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
        ({"coldness": 2.0}, [64, 16, 4, 1, 1]),
        ({"top_k": 2}, [8, 4, 0, 0, 0]),
        ({"top_p": 0.8}, [8, 4, 2, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [8, 4, 0, 0, 0]),
        ({"floor": math.log(0.2)}, [8, 4, 2, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(setting, weights, by):
    draws = 8000
    batch = with_picks([setting] * draws, 5, processed=True)
    batch.logits[:] = torch.tensor([8.0, 4, 2, 1, 1], device=DEVICE).log()
    if by == "key":
        batch.rows.position[:] = 3
    else:
        batch.slots.key_low[:], batch.slots.key_high[:] = 0, 0
    (kernels if DEVICE == "cuda" else reference).sample(batch)
    wanted = torch.tensor(weights) / sum(weights)
    token = batch.report.token[:draws].cpu()
    spread = (wanted * (1 - wanted) / draws).sqrt()
    assert ((token.bincount(minlength=5) / draws - wanted).abs() <= 4 * spread).all()
    torch.testing.assert_close(batch.report.logprob[:draws].cpu(), wanted.log()[token])


def test_a_guess_is_the_token_that_would_be_drawn_and_no_more():
    batch = with_picks(SETTINGS, 131)
    kernels.sample(batch)
    drawn = batch.report.token[: len(SETTINGS)].clone()
    batch.report.token[:], batch.report.logprob[:], batch.rows.task[:] = -1, 7, GUESS
    compare(batch, lambda ops: ops.sample(batch))
    assert batch.report.token[: len(SETTINGS)].equal(drawn)
    assert (batch.report.logprob == 7).all()


def test_top_p_draws_the_same_token_whether_or_not_its_floor_is_searched_for():
    tokens = []
    for processed in (False, True):
        torch.manual_seed(1)
        batch = with_picks([{"top_p": share / 25, "coldness": 0.6} for share in range(1, 25)], 131, processed)
        kernels.sample(batch)
        tokens.append(batch.report.token[:24].tolist())
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("processed", [False, True], ids=["raw", "processed"])
@pytest.mark.parametrize("vocab", [131, 9001, pytest.param(49152, marks=pytest.mark.gpu)])
def test_bias_and_penalties_match_their_twin(vocab, processed):
    batch = with_picks(
        [{"adjusts": 1, "coldness": 0.0}, {"adjusts": 1, "top_p": 0.7}, {}, {"adjusts": 1}], vocab, processed
    )
    batch.rows.task[3], batch.rows.target[3] = SCORE, 1
    slots, likely = batch.slots, batch.logits[:2].topk(12).indices
    for view, values in (
        (batch.rows.position, [40, 63]),
        (slots.prompt_length, [41, 9]),
        (slots.repetition, [4.0, 0.7]),
        (slots.frequency, [0.0, 0.6]),
        (slots.presence, [0.5, -0.3]),
        (slots.bias_count, [0, 3]),
    ):
        put(view, values)
    put(batch.history[0], likely[0, torch.randint(8, (41,))])
    put(batch.history[1], likely[1, torch.randint(8, (64,))])
    put(batch.bias_tokens[1], likely[1, [0, 5, 11]])
    put(batch.bias_values[1], [-100.0, 1.5, 2.0])
    compare(batch, lambda ops: ops.adjust(batch))
    assert batch.adjusted.isfinite().all(1).tolist() == [True, True, False, False]
    compare(batch, lambda ops: ops.sample(batch))
    assert batch.report.token[0] != likely[0, 0]
