"""Draft windows under random traffic on the fake device, and the choice of their width."""

from collections import Counter

import numpy as np
import pytest

from loopserve.planning.plan import CONTINUES, REJECTED
from loopserve.planning.shapes import Capacity
from loopserve.scheduler.speculation import LARGE_BATCH, PAUSE, PROBE, Costs, Speculation
from tests.scheduler.test_scheduler import run_traffic

OURO = Costs(tick=3.0e9, head=2.0e8, row=1.0e7, position=196_608)  # about Ouro-1.4B's on a GPU


@pytest.mark.parametrize(("copies", "window"), [(False, 4), (True, 3)], ids=["alias", "copy"])
def test_random_traffic_with_drafts(copies, window):
    events = sum((run_traffic(seed, copies, window) for seed in range(54)), Counter())
    assert min(events[name] for name in ("accepted drafts", "rejected drafts", "preemptions", "hits")) > 20, events


def fresh():
    capacity = Capacity(
        slots=256, positions=2**16, loops=4, prefill_rows=8, records=2**20, copies_kv=False, draft_width=4
    )
    return Speculation(capacity, OURO)


def width(speculation, samples=1, context=200, records=2**20):
    return speculation.choose(speculation.widest(samples, records), samples, samples * context)


def teach(speculation, settled, tokens):
    for _ in range(tokens):
        speculation.observe(
            np.array([[4], [4 - settled]]), np.array([[settled], [CONTINUES if settled < 4 else REJECTED]])
        )


def test_draft_windows_narrow_as_the_batch_or_the_context_grows_or_records_run_short():
    speculation = fresh()
    teach(speculation, 1, 100)
    for widths in (
        [width(speculation, samples) for samples in (1, 16, 40, 64, 65, 256)],
        [width(speculation, records=records) for records in (1000, 30, 20, 15, 0)],
    ):
        assert (widths[0], widths[-1]) == (4, 1)
        assert widths == sorted(widths, reverse=True)
    teach(speculation, 3, 100)
    assert width(speculation, 4, context=200) > width(speculation, 4, context=16_000) == 1


def test_a_large_batch_probes_half_as_long():
    speculation = fresh()
    teach(speculation, 4, 45)
    widths = [width(speculation, LARGE_BATCH) for _ in range(3 * (PAUSE + PROBE // 2))]
    assert sum(each > 1 for each in widths) == 3 * PROBE // 2


def test_failing_drafts_stop_apart_from_probes_and_good_ones_start_again():
    speculation = fresh()
    assert width(speculation) > 1
    teach(speculation, 4, 45)
    widths = [width(speculation) for _ in range(3 * (PAUSE + PROBE))]
    assert sum(each > 1 for each in widths) == 3 * PROBE
    teach(speculation, 2, PROBE // 2)
    assert {width(speculation) > 1 for _ in range(PAUSE)} == {True}
    assert (speculation.accepted, speculation.settled_at.tolist()) == (PROBE // 2, [0, 0, PROBE // 2, 0, 45])
