"""Stepping an engine, and comparing what it gave."""

import time
from itertools import cycle
from random import Random
from threading import Event

import pytest
import torch

from loopserve.planning.plan import Drafting
from loopserve.scheduler.speculation import random_schedules


def force_drafts(llm, block=None, rows=8):
    """Drafts in these blocks, with this many rows for each sample, or else in all the ways that there are."""
    capacity = llm.engine.info.capacity
    fixed = cycle([(Drafting(capacity.passes.of(1), block, copies=15, predicts=True), rows)])
    llm.engine.scheduler.speculation.forced = fixed if block else random_schedules(Random(0), capacity)
    return llm


def finish(engine):
    """Step until nothing is left. Returns the last outputs by request id."""
    results = {}
    while engine.has_unfinished_requests():
        results |= {output.request_id: output for output in engine.step() if output.finished}
    return results


def stall(engine, until, tokens=3):
    """Steps do nothing from some tokens on, until `until()` holds. So another thread's call always lands in mid-output.

    Returns an event that is set at the first such step.
    """
    advance, goal, stalled = engine._advance, engine.stats().decoded_tokens + tokens, Event()

    def advance_or_stall(before_wait=None):
        if engine.stats().decoded_tokens < goal or until():
            return advance(before_wait)
        stalled.set()
        if before_wait is not None:
            before_wait()
        time.sleep(0.001)

    engine._advance = advance_or_stall
    return stalled


def write_unchecked(engine, name, tensor):
    """Write a weight that an update would refuse."""
    engine.executor.write_weight(name, tensor, set())


def assert_same(output, reference, device="cpu"):
    """Bit for bit on a GPU, and up to float32 rounding on a CPU."""
    tolerance = 0 if device == "cuda" else 1e-4
    assert_same_logprobs(output.prompt_logprobs, reference.prompt_logprobs, tolerance)
    for sample, wanted in zip(output.outputs, reference.outputs, strict=True):
        assert sample.token_ids == wanted.token_ids
        assert sample.exit_depths == wanted.exit_depths
        assert (sample.text, sample.finish_reason) == (wanted.text, wanted.finish_reason)
        assert sample.token_logprobs == pytest.approx(wanted.token_logprobs, rel=0, abs=tolerance)
        assert_same_logprobs(sample.logprobs, wanted.logprobs, tolerance)
        for loops in zip(sample.loop_outputs or (), wanted.loop_outputs or (), strict=True):
            for own, other in zip(*loops, strict=True):
                assert_same_logprobs(*([each.logprobs] for each in (own, other)), tolerance)
                assert own.exit_signal == other.exit_signal or abs(own.exit_signal - other.exit_signal) <= tolerance
                torch.testing.assert_close(own.hidden_state, other.hidden_state, rtol=0, atol=tolerance)


def assert_same_logprobs(found, wanted, tolerance):
    """With a tolerance, ranks are not compared: rounding can swap two unlikely tokens that are not even listed."""
    if not tolerance or found is None or wanted is None:
        assert found == wanted
        return

    def values(positions):
        return {(at, token): own.logprob for at, each in enumerate(positions) for token, own in (each or {}).items()}

    assert len(found) == len(wanted)
    assert values(found) == pytest.approx(values(wanted), rel=0, abs=tolerance)
