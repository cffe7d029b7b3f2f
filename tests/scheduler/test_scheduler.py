"""The scheduler under random traffic, on a device that checks every read and write."""

from collections import Counter
from random import Random

import pytest

from loopserve.scheduler.prefix_cache import PrefixCache
from loopserve.scheduler.sequence import Sequence
from loopserve.scheduler.speculation import random_schedules
from tests.scheduler.fake_device import LOOPS, FakeEngine, alone, sequence

LONGEST_PROMPT, LONGEST_OUTPUT = 14, 10


def random_sequence(random):
    """Few distinct tokens, so that prompts often share a prefix and often part in the middle of one."""
    prompt = random.choices((1, 2), weights=(6, 1), k=random.randint(1, LONGEST_PROMPT))
    return sequence(
        prompt,
        max_tokens=random.randint(1, LONGEST_OUTPUT),
        max_loops=random.choice((LOOPS, LOOPS, LOOPS, 2, 1)),
        salt=random.choice((None, None, None, "1")),
        key=random.randrange(1000),
        scores=random.random() < 0.3,
    )


def run_traffic(seed, copies, window=1):
    random, events = Random(seed), Counter()
    exact_fit = (LONGEST_PROMPT + LONGEST_OUTPUT - 1 + copies) * LOOPS
    engine = FakeEngine(
        slots=random.choice((1, 3, 8)),
        records=random.choice((exact_fit, exact_fit + 30, 400)),
        chunk=random.choice((1, 3, 7, 64)),
        copies=copies,
        caching=random.random() < 0.85,
        run_ahead=random.choice((1, 2, 3)),
        window=window,
    )
    scheduler, submitted, aborted = engine.scheduler, [], set()
    scheduler.speculation.forced = random_schedules(random, scheduler.capacity)
    for _ in range(200):
        chance = random.random()
        if chance < 0.25 and len(scheduler.waiting) < 6:
            first = random_sequence(random)
            for own in (first, *(Sequence(first.group, key) for key in range(random.choice((0, 0, 2))))):
                submitted.append(own)
                scheduler.add(own)
        elif 0.25 <= chance < 0.32 and (present := [*scheduler.running, *scheduler.waiting][:6]):
            in_prompt = [own for own in scheduler.running if not own.generated]
            victim, waiting = random.choice(in_prompt or present), len(scheduler.waiting)
            scheduler.remove(victim)
            aborted.add(victim)
            events["restarted followers"] += len(scheduler.waiting) > waiting
        elif 0.32 <= chance < 0.34:
            scheduler.kv.prefix_cache.evict(scheduler.kv.prefix_cache.output_records + random.randint(1, 40))
        elif 0.34 <= chance < 0.35:
            scheduler.kv.prefix_cache.clear()
        elif 0.35 <= chance < 0.355 and not scheduler.in_flight:
            scheduler.drop_kv()
        elif 0.355 <= chance < 0.4 and not scheduler.in_flight:
            scheduler.weights_changed()
        else:
            engine.step()
    engine.finish()

    assert Counter(engine.finished) == Counter(own for own in submitted if own not in aborted)
    for own in submitted:
        tokens, exits = alone(own)
        end = own.generated if own in aborted else None
        assert (own.data.token_ids, own.data.exit_depths) == (tokens[:end], exits[:end])
        if own.wants_scores and own.generated:
            assert engine.scored.get(own, set()) == set(range(1, len(own.group.prompt)))
    assert scheduler.kv.available == scheduler.kv.pool.total
    assert len(scheduler.free_slots) == scheduler.capacity.slots
    assert not scheduler.kv.open
    made, accepted = scheduler.drafts_made, scheduler.drafts_accepted
    events += Counter({"accepted drafts": accepted, "rejected drafts": made - accepted})
    return events + Counter(preemptions=scheduler.preemptions, hits=scheduler.kv.hit_tokens)


@pytest.mark.parametrize("copies", [False, True], ids=["alias", "copy"])
def test_random_traffic_gives_each_sequence_its_own_result(copies):
    events = sum((run_traffic(seed, copies) for seed in range(60)), Counter())
    assert min(events[name] for name in ("preemptions", "hits", "restarted followers")) >= 5, events


def test_the_fake_device_notices_a_prefix_that_is_never_written(monkeypatch):
    monkeypatch.setattr(PrefixCache, "invalidate", lambda *_: None)
    engine, leader = FakeEngine(chunk=2), sequence([1] * 10)
    engine.scheduler.add(leader)
    engine.step()
    engine.scheduler.remove(leader)
    engine.scheduler.add(sequence([1] * 10))
    with pytest.raises(AssertionError, match="read before it is written"):
        engine.finish()


def test_an_abort_restarts_those_that_need_scores_from_those_that_need_its_kv():
    engine, prefix = FakeEngine(chunk=64), [1] * 6
    engine.scheduler.add(sequence([*prefix, 9], 1))
    engine.finish()
    aborted, scoring, borrowing = (
        sequence([*prefix, *rest], scores=scores) for rest, scores in (([2, 2], False), ([2, 2, 3], True), ([4], True))
    )
    engine.run_ahead = 1
    for own in (aborted, scoring, borrowing):
        engine.scheduler.add(own)
    engine.step()
    engine.scheduler.remove(aborted)
    assert list(engine.scheduler.waiting) == [scoring, borrowing]
    assert engine.scheduler.kv.prefix_cache.idle_records == 7 * LOOPS
    engine.finish()
    assert engine.scored[borrowing] == set(range(1, 7))


def test_a_large_request_is_not_overtaken_by_small_ones():
    engine = FakeEngine(records=100, caching=False)
    first, large, *small = sequence([1] * 4, 8), sequence([2] * 22, 2), *(sequence([3], 2) for _ in range(5))
    for own in (first, large, *small):
        engine.scheduler.add(own)
    engine.step()
    assert list(engine.scheduler.running) == [first] and engine.scheduler.kv.available > 50
    while large in engine.scheduler.waiting:
        assert all(own in engine.scheduler.waiting for own in small)
        engine.step()
    engine.finish()
    assert len(engine.finished) == 7


def test_a_late_result_does_not_reach_the_next_owner_of_a_slot():
    engine = FakeEngine(slots=1)
    old, new = sequence([1, 2], 30, max_loops=1, key=1), sequence([3, 4], 5, key=2)
    engine.scheduler.add(old)
    engine.step()
    assert [len(logit_rows) for _, logit_rows in engine.reports] == [1, 1]
    engine.scheduler.remove(old)
    engine.scheduler.add(new)
    engine.finish()
    assert old.generated == 1
    assert (new.data.token_ids, new.data.exit_depths) == alone(new)


def test_preemption_takes_the_youngest_and_keeps_the_order_of_arrival():
    engine = FakeEngine(slots=3, records=90)
    scheduler, arrivals = engine.scheduler, [sequence([key + 1], 20, key=key) for key in range(8)]
    for own in arrivals:
        scheduler.add(own)
    overtaking_was_possible = False
    while engine.busy:
        engine.step()
        assert [*scheduler.running, *scheduler.waiting] == [own for own in arrivals if own not in engine.finished]
        overtaking_was_possible |= len({bool(own.generated) for own in scheduler.waiting}) == 2
    assert overtaking_was_possible
