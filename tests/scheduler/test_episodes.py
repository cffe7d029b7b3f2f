"""Episodes with several turns, on a device that checks every read and write."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from loopserve.scheduler.invariants import check_prefixes
from loopserve.scheduler.scheduler import Scheduler
from loopserve.scheduler.sequence import Sequence
from loopserve.scheduler.speculation import random_schedules
from tests.scheduler.fake_device import LOOPS, FakeEngine, alone, sequence

LONGEST = 26
PROMPT = [1, 2, 3]


def next_turn(own, given=(), **options):
    group, data = own.group, own.data
    depths = [0] * len(group.prompt) if group.prompt_depths is None else group.prompt_depths.tolist()
    return sequence(
        [*group.prompt, *data.token_ids, *given],
        depths=[*depths, *data.exit_depths, *(0 for _ in given)],
        **{"max_loops": group.max_loops, "salt": group.cache_salt} | options,
    )


def run(engine, *sequences):
    for own in sequences:
        engine.scheduler.add(own)
    engine.finish()
    for own in sequences:
        assert (own.data.token_ids, own.data.exit_depths) == alone(own)
    return sequences[0]


def first_turn(engine, prompt=PROMPT):
    own = run(engine, sequence(prompt, 8))
    assert own.generated == 8 and len(set(own.data.exit_depths)) > 2
    return own


def random_turn(random, earlier):
    """Few tokens and keys, so that episodes often share turns and often part in the middle of one."""
    options = {"max_tokens": random.randint(1, 6), "key": random.randrange(2), "scores": random.random() < 0.1}
    earlier = [own for own in earlier[-6:] if len(own.group.prompt) + own.generated + 2 + 6 <= LONGEST]
    if not earlier or random.random() < 0.2:
        prompt = random.choices((1, 2), (6, 1), k=random.randint(1, 5))
        return sequence(prompt, max_loops=random.choice((LOOPS, LOOPS, 2)), **options)
    own = next_turn(random.choice(earlier), random.choices((1, 2), k=random.choice((0, 0, 1, 2))), **options)
    if random.random() < 0.15:  # the same tokens as an ordinary prompt
        return sequence(own.group.prompt, max_loops=own.group.max_loops, **options)
    return own


def run_episodes(seed):
    random, events, copies = Random(seed), Counter(), seed % 3 == 0
    engine = FakeEngine(
        slots=random.choice((2, 4, 8)),
        records=random.choice(((LONGEST + 1) * LOOPS, 150, 600)),
        chunk=random.choice((3, 7, 64)),
        copies=copies,
        run_ahead=random.choice((1, 3)),
        window=random.choice((1, 4)),
    )
    scheduler, submitted, ended = engine.scheduler, [], []
    scheduler.speculation.forced = random_schedules(random, scheduler.capacity)
    for _ in range(160):
        chance = random.random()
        if chance < 0.15 and len(scheduler.waiting) < 3:
            first = random_turn(random, ended)
            for own in (first, *(Sequence(first.group, key) for key in range(random.choice((0, 0, 2))))):
                submitted.append(own)
                scheduler.add(own)
        elif 0.15 <= chance < 0.19 and scheduler.running:
            ended.append(random.choice(list(scheduler.running)))
            scheduler.remove(ended[-1])
        elif 0.19 <= chance < 0.21:
            scheduler.kv.prefix_cache.evict(scheduler.kv.prefix_cache.output_records + random.randint(-20, 20))
        elif 0.21 <= chance < 0.22:
            (scheduler.kv.reset_prefix_cache if scheduler.in_flight else scheduler.weights_changed)()
        else:
            engine.step()
            ended += [own for own in engine.finished if own not in ended]
            if chance > 0.85:
                check_prefixes(scheduler)
    engine.finish()

    for own in submitted:
        tokens, exits = alone(own)
        end = None if own in engine.finished else own.generated
        assert (own.data.token_ids, own.data.exit_depths) == (tokens[:end], exits[:end])
        if own.wants_scores and own.generated:
            assert engine.scored.get(own, set()) == set(range(1, len(own.group.prompt)))
        generated = np.flatnonzero(own.generated_loops()[: len(own.group.prompt) - 1])
        if len(generated) and own.generated:
            events["reused" if own.cached_tokens > generated[0] else "rebuilt"] += 1
            events["carried on"] += own.group.open_turn > 0
    assert scheduler.kv.available == scheduler.kv.pool.total
    scheduler.kv.reset_prefix_cache()
    assert scheduler.kv.pool.num_free == scheduler.kv.pool.total
    return events + Counter(preemptions=scheduler.preemptions, drafts=scheduler.drafts_accepted)


def test_random_episodes_give_each_turn_its_own_result():
    events = sum(map(run_episodes, range(24)), Counter())
    assert min(events[name] for name in ("reused", "rebuilt", "carried on", "preemptions", "drafts")) >= 5, events


@pytest.mark.parametrize("copies", [False, True], ids=["alias", "copy"])
def test_a_turn_reads_the_very_records_of_the_one_before(copies):
    engine = FakeEngine(copies=copies)
    first, cache = first_turn(engine), engine.scheduler.kv.prefix_cache
    kept = 7 * LOOPS if copies else sum(first.data.exit_depths[1:])
    assert (cache.idle_records, cache.output_records) == (3 * LOOPS, kept)
    before = engine.scheduler.rows_by_loop.copy()
    second = run(engine, next_turn(first, [7, 7], max_tokens=1))
    assert second.cached_tokens == 3 + 7
    assert (engine.scheduler.rows_by_loop - before)[1:].tolist() == [3] * LOOPS
    assert (cache.idle_records, cache.output_records) == (6 * LOOPS + kept, 0)


def test_outputs_are_evicted_before_any_prompt_and_the_oldest_first():
    engine = FakeEngine()
    old, new, cache = first_turn(engine), first_turn(engine, [4, 5, 6]), engine.scheduler.kv.prefix_cache
    cache.evict(1)
    assert (cache.idle_records, cache.output_records) == (6 * LOOPS, sum(new.data.exit_depths[1:]))
    assert [run(engine, next_turn(own, [7], max_tokens=1)).cached_tokens for own in (old, new)] == [3, 10]


def test_a_sample_that_ran_across_a_weight_update_leaves_nothing():
    engine, own = FakeEngine(), sequence(PROMPT, 8)
    engine.scheduler.add(own)
    while own.generated < 3:
        engine.step()
    engine.drain()
    engine.scheduler.weights_changed()
    run(engine, sequence(PROMPT, 1))  # so the prompt is in the tree again
    assert own in engine.finished and engine.scheduler.kv.prefix_cache.output_records == 0


def test_an_output_puts_no_prompt_into_the_cache():
    engine = FakeEngine()
    run(engine, sequence([1, 9], 1))
    scored = sequence(PROMPT, 8, scores=True, depths=[0] * len(PROMPT))
    run(engine, scored)  # its records are its own, and its first token is taken in the tree
    assert run(engine, sequence(PROMPT, 1)).cached_tokens == 1


def test_an_open_turn_waits_for_the_prefix_that_another_sample_computes(monkeypatch):
    def race():
        leader = sequence([1, 2, 3, 4], depths=[0, LOOPS, 2, 1])
        engine = FakeEngine(chunk=64, run_ahead=1)
        follower = Sequence(leader.group, 1)
        engine.scheduler.add(leader)
        engine.scheduler.add(follower)
        engine.step()
        engine.step()
        engine.scheduler.remove(leader)
        engine.finish()
        assert (follower.data.token_ids, follower.data.exit_depths) == alone(follower)

    race()
    monkeypatch.setattr(Scheduler, "_is_ahead_of_prefix", lambda *_: False)
    with pytest.raises(AssertionError, match="read before it is written"):
        race()


def test_with_slot_state_no_prompt_row_follows_a_rebuilt_row_in_its_tick():
    engine, depths = FakeEngine(chunk=64, caching=False, run_ahead=1), [0, 0, 1, 1, 1, 0, 1, 1, 0]
    own, other = sequence(range(1, 10), max_loops=1, depths=depths), sequence([1], max_loops=1)
    own.group.has_slot_state = True
    engine.scheduler.add(own)
    engine.scheduler.add(other)
    for expected in ([2, 3, 0, 1], [6, 4, 5], [7, 8, 0]):
        engine.step()
        assert [row.position for row in engine.prefill_rows] == expected
    engine.finish()
    assert (own.data.token_ids, own.data.exit_depths) == alone(own)
