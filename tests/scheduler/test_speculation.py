"""Drafts under random traffic on the fake device, and the choice of how to draft."""

from collections import Counter
from itertools import cycle

import numpy as np
import pytest

from loopserve.planning.plan import COPIED, COPIED_RIGHT, FINAL, NEVER, DecodeReport, Drafting
from loopserve.planning.shapes import Capacity
from loopserve.scheduler.draft_costs import BLOCKS, Costs, Samples, per_token
from loopserve.scheduler.speculation import INTERVAL, PAUSE, PROBE, PROBE_SHARE, Speculation
from tests.scheduler.fake_device import FakeEngine, alone, sequence
from tests.scheduler.test_scheduler import run_traffic

OURO = Costs(5.6e8, 2.5e9, 2.0e8, 1 / 128, 196_608, (1, 4, 16, 32, 64, 128, 192, 256, 384, 512))  # on a GPU
GOOD, BAD = [1] * 29 + [2] * 2 + [3], [4] * 32


@pytest.mark.parametrize(("copies", "window"), [(False, 16), (True, 4)], ids=["alias", "copy"])
def test_random_traffic_with_drafts(copies, window):
    events = sum((run_traffic(seed, copies, window) for seed in range(120 - 66 * copies)), Counter())
    assert min(events[name] for name in ("accepted drafts", "rejected drafts", "preemptions", "hits")) > 20, events


def test_drafts_give_up_their_records_before_anyone_is_preempted():
    engine, samples = FakeEngine(window=16, run_ahead=1), [sequence([index + 1], 30, key=3) for index in range(2)]
    scheduler, kv = engine.scheduler, engine.scheduler.kv
    scheduler.speculation.forced = cycle([(Drafting(1, 6, 15, True), 16)])
    for own in samples:
        scheduler.add(own)
    while len(kv.open) < 12:
        assert engine.busy
        engine.step()
    taken = kv.pool.allocate(kv.pool.num_free)
    engine.reports.append(engine._tick(tick := scheduler.schedule()))
    assert (tick.drops_drafts, tick.decode_rows, scheduler.preemptions) == (True, 2, 0)
    kv.pool.free(taken)
    engine.finish()
    assert [own.data.token_ids for own in samples] == [alone(own)[0] for own in samples]


class Batch:
    """Samples that decode, and what the scheduler is told about their tokens."""

    def __init__(self, count, context=200, loops=4):
        capacity = Capacity(
            slots=256, positions=2**16, loops=loops, prefill_rows=8, records=2**20, copies_kv=False, draft_width=16
        )
        self.speculation, self.loops = Speculation(capacity, OURO), loops
        self.slots, self.lengths = np.arange(count, dtype=np.int32), np.full(256, context)
        for slot in range(count):
            self.speculation.admit(slot, sequence([1], max_loops=loops).group)

    def teach(self, settled, slots=None, outcome=FINAL, optional=0):
        slot = (self.slots if slots is None else np.array(slots)).repeat(len(settled))
        same = np.ones_like(slot)
        finals = DecodeReport(slot, same, self.loops * same, same, outcome * same, np.resize(settled, len(slot)), same)
        self.speculation.observe(finals, len(self.slots), len(self.slots), optional * len(self.slots))
        return self

    def tick(self, records=2**20):
        """Its rows, and how the first sample drafts."""
        _, rows, _ = self.speculation.plan(self.slots, self.lengths, records)
        return rows, Drafting(*self.speculation.drafting[0].tolist())

    def choice(self, records=2**20):
        return [self.tick(records) for _ in range(INTERVAL)][-1]


def test_blocks_grow_with_the_share_of_a_tick_that_reads_kv():
    choices = [Batch(*size).teach(GOOD).choice() for size in ((1, 200), (8, 600), (64, 1000))]
    assert {drafting.draft_pass for _, drafting in choices} == {1}
    assert 1 == choices[0][1].block < choices[1][1].block < choices[2][1].block
    rows, drafting = Batch(256).teach(GOOD).choice()
    assert rows > 256 and drafting.block > 1


def test_each_sample_drafts_by_how_well_its_own_drafts_do():
    batch = Batch(16, context=1000).teach(GOOD * 2, range(8)).teach(BAD * 2, range(8, 14)).teach([2] * 64, [14, 15])
    batch.choice()
    assert batch.speculation.drafting[:16, 0].tolist() == [1] * 8 + [NEVER] * 6 + [2] * 2


def test_a_constrained_sample_drafts_only_what_its_grammar_forces():
    batch, group = Batch(2).teach(GOOD), sequence([1]).group
    group.is_constrained = True
    batch.speculation.admit(0, group)
    assert batch.choice()[1] == Drafting(copies=15) and batch.speculation.drafting[1, 0] == 1


def test_drafts_stop_when_records_run_short():
    batch = Batch(16).teach(GOOD)
    assert batch.choice()[0] > 16
    assert batch.choice(records=100) == (16, Drafting())


def test_failing_drafts_stop_apart_from_probes_and_good_ones_start_again():
    batch = Batch(1)
    assert batch.choice()[1].draft_pass == 1
    batch.teach(BAD * 2).choice()
    ticks = [batch.tick() for _ in range(3 * (PAUSE + PROBE))]
    assert sum(drafting.predicts for _, drafting in ticks) >= 3 * PROBE
    assert {(rows, drafting.draft_pass) for rows, drafting in ticks[: PAUSE - 2 * INTERVAL]} == {(1, NEVER)}
    assert batch.teach(GOOD[: PROBE // 4]).choice()[1].draft_pass == 1


def test_probes_are_rare_where_a_prediction_costs_as_much_as_a_loop():
    batch = Batch(1)
    batch.speculation.costs = OURO._replace(head=OURO.launches + OURO.loop)
    batch.teach(BAD * 2).choice()
    assert 0 < sum(batch.tick()[1].predicts for _ in range(6000)) / 6000 <= PROBE_SHARE


def test_copies_get_rows_while_they_are_found_and_right():
    right, wrong = FINAL | COPIED | COPIED_RIGHT, FINAL | COPIED
    assert Batch(64, loops=1).teach([0]).choice()[0] == 64
    assert Batch(64, loops=1).teach([0] * 32, outcome=right, optional=3).choice()[0] > 64
    assert Batch(256, loops=1).teach([0] * 64, outcome=wrong, optional=3).choice() == (256, Drafting())


@pytest.mark.parametrize("block", [1, 3, 6])
def test_the_cost_model_predicts_the_ticks_and_reads_of_a_simulation(block):
    random, shares = np.random.default_rng(0), np.array([0.91, 0.06, 0.02, 0.01])
    window, ticks, reads, tokens = [], 20_000, 0, 0  # a position is its depth and the loop at which it settles
    for _ in range(ticks):
        window.append([0, 1 + random.choice(4, p=shares)])
        is_held = sum(depth == 1 for depth, _ in window) < block
        running = [position for position in window if position[0] != 1 or not is_held]
        reads += len({depth for depth, _ in running})
        for position in running:
            position[0] += 1
        changed = [place for place, (depth, settles) in enumerate(window) if depth == settles > 1]
        del window[min(changed, default=len(window)) + 1 :]
        tokens += sum(depth == 4 for depth, _ in window)
        window = [position for position in window if position[0] < 4]
    samples = Samples(*(np.array([value]) for value in (0.0, 4.0, 4.0, [0.09], [shares @ range(4)])))
    model, way = per_token(samples, np.array([1]), 16), 1 + BLOCKS.tolist().index(block)
    assert (model.ticks[0, way], model.reads[0, way]) == pytest.approx((ticks / tokens, reads / tokens), rel=0.08)
