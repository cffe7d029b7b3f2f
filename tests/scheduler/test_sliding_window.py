"""Pages that have left the window are freed, and none that a query can still reach."""

from collections import Counter
from random import Random

import pytest

from loopserve.planning.shapes import Capacity
from loopserve.scheduler.kv_cache_manager import KVCacheManager
from loopserve.scheduler.sequence import RunningSequence, Sequence
from loopserve.scheduler.speculation import random_schedules
from tests.scheduler.fake_device import LOOPS, FakeEngine, alone, sequence

LONGEST = 60


def endless(prompt, max_tokens, **more):
    own = sequence(prompt, max_tokens, **more)
    own.group.stop_tokens = frozenset()
    return own


def run_traffic(seed):
    random, events = Random(seed), Counter()
    layout = {"sliding_window": random.choice((1, 2, 5, 9)), "full_pages": random.choice((0, 1, 2)), "sliding_pages": 3}
    chunk, copies = random.choice((1, 3, 7)), random.random() < 0.3
    sizes = {"slots": 1, "positions": 64, "loops": LOOPS, "prefill_rows": chunk, "copies_kv": copies, **layout}
    least = next(count for count in range(400) if Capacity(records=count, **sizes).tokens_in_pool(LOOPS) >= LONGEST)
    assert least < (LONGEST - 1) * LOOPS
    records, caching = least + random.choice((0, 0, 20, 200)), random.random() < 0.7
    engine = FakeEngine(3, records, chunk, copies, caching, random.choice((1, 3)), random.choice((1, 4)), **layout)
    scheduler, submitted = engine.scheduler, []
    scheduler.speculation.forced = random_schedules(random, scheduler.capacity)
    for _ in range(4):
        prompt = random.choices((1, 2), weights=(20, 1), k=random.choice((3, 12, 45)))
        first = endless(prompt, random.choice((5, LONGEST - len(prompt))), max_loops=random.choice((LOOPS, LOOPS, 2)))
        submitted += [first, *(Sequence(first.group, 1) for _ in range(random.randrange(2)))]
    for own in submitted:
        scheduler.add(own)
    while engine.busy:
        engine.step()
        events["rings"] += any(running.most_in_flight for running in scheduler.running.values())
    for own in submitted:
        assert (own.data.token_ids, own.data.exit_depths) == alone(own)
    assert scheduler.kv.available == scheduler.kv.pool.total
    return events + Counter(preemptions=scheduler.preemptions, hits=scheduler.kv.hit_tokens)


def test_random_traffic_in_pools_that_cannot_hold_a_whole_sequence():
    events = sum(map(run_traffic, range(40)), Counter())
    assert min(events[name] for name in ("preemptions", "hits", "rings")) >= 5, events


@pytest.mark.parametrize("fault", ["early trim", "no limit on the ring"])
def test_the_fake_device_notices_a_lost_page(monkeypatch, fault):
    if fault == "early trim":
        trim = KVCacheManager.trim
        monkeypatch.setattr(KVCacheManager, "trim", lambda kv, running, length: trim(kv, running, length + 1))
    else:
        monkeypatch.setattr(Capacity, "sliding_margin", 1)
        monkeypatch.setattr(RunningSequence, "most_in_flight", property(lambda _: None, lambda *_: None))
    engine = FakeEngine(
        chunk=1 if fault == "early trim" else 8, caching=False, run_ahead=1, sliding_window=4, sliding_pages=1
    )
    engine.scheduler.add(endless([1] * 20, 40))
    with pytest.raises(AssertionError, match="lost a page"):
        engine.finish()


@pytest.mark.parametrize(("caching", "whole_prompt"), [(True, 10), (False, 0)])
def test_an_output_holds_one_page_for_each_loop_that_has_left_the_window(caching, whole_prompt):
    engine = FakeEngine(chunk=1, caching=caching, run_ahead=1, sliding_window=6, sliding_pages=3)
    engine.scheduler.add(own := endless([1] * 10, 50))
    while own.generated < 45:
        engine.step()
    engine.scheduler._trim()
    loops, pages = own.loops_by_position(), engine.scheduler.kv.pool.pages
    assert pages.total - pages.num_free == loops.sum() + 3 * (loops[:whole_prompt].sum() + loops[-5:].sum())


@pytest.mark.parametrize(("tokens", "kept"), [(4, True), (40, False)])
def test_only_an_output_that_is_still_whole_stays_in_the_cache(tokens, kept):
    engine = FakeEngine(sliding_window=6, sliding_pages=1)
    engine.scheduler.add(endless([1, 2, 3], tokens))
    engine.finish()
    cache = engine.scheduler.kv.prefix_cache
    assert (cache.idle_records, cache.output_records > 0) == (3 * LOOPS, kept)
