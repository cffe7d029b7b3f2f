"""The pipeline's scheduler under random traffic, on the fake device."""

from collections import Counter
from functools import partial

import pytest

from loopserve.scheduler.pipeline import PipelineScheduler
from tests.scheduler import fake_device
from tests.scheduler.fake_device import FakeEngine, sequence
from tests.scheduler.test_scheduler import run_traffic


class Checked(PipelineScheduler):
    """Fails if a tick needs what an overlapping one has yet to write, or if that one could overwrite an admission."""

    def __init__(self, capacity, caching, stages):
        super().__init__(capacity, caching, stages)
        self.plans = []

    def schedule(self, admit_new=True):
        if (plan := super().schedule(admit_new)) is not None:
            assert plan.overlaps < self._stages
            slots = {*plan.decode_slots.tolist(), *(running.slot for running in plan.admitted)}
            for earlier in self.plans[len(self.plans) - plan.overlaps :]:
                assert slots.isdisjoint([*earlier.decode_slots, *earlier.prefill.slot])
                assert set(plan.prefill.hidden_row[plan.prefill.depth > 0]).isdisjoint(earlier.prefill.hidden_row)
            self.plans.append(plan)
        return plan


@pytest.fixture(params=[2, 3])
def stages(request, monkeypatch):
    monkeypatch.setattr(fake_device, "Scheduler", partial(Checked, stages=request.param))
    return request.param


def test_random_traffic_gives_each_sequence_its_own_result(stages):
    events = sum((run_traffic(seed, copies=seed % 2 == 1) for seed in range(12)), Counter())
    assert min(events[name] for name in ("preemptions", "hits", "restarted followers")) > 0, events


def test_one_long_prompt_and_then_the_decode_rows_are_split_evenly(stages):
    engine = FakeEngine(slots=6, records=900, chunk=6, run_ahead=stages)
    engine.scheduler.add(sequence([1] * 30, 1))
    engine.finish()
    plans = engine.scheduler.plans
    assert {(plan.rows, plan.overlaps) for plan in plans[stages - 1 : 20 * stages]} == {(6 // stages, stages - 1)}

    for key in range(6):
        own = sequence([2], 30, key=key)
        own.group.stop_tokens = frozenset()
        engine.scheduler.add(own)
    for _ in range(15 * stages):
        engine.step()
    assert {(len(plan.decode_slots), plan.overlaps) for plan in plans[-10:]} == {(6 // stages, stages - 1)}
