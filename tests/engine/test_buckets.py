"""Which graph a tick gets."""

from itertools import product

import pytest

from loopserve.planning.shapes import Capacity
from loopserve.worker.graphs import Buckets


@pytest.mark.parametrize(
    ("slots", "prefill_rows"), [(1, 1), (3, 61), (256, 1000), (64, 1024), (256, 2048), (512, 2048)]
)
def test_up_to_the_default_capacity_a_tick_has_a_bucket_with_less_than_a_tile_to_spare(slots, prefill_rows):
    capacity = Capacity(slots=slots, positions=64, loops=4, prefill_rows=prefill_rows, records=999, copies_kv=False)
    buckets = Buckets(capacity)
    fitted = {tick: buckets.fit(*tick) for tick in product(range(1, capacity.rows + 1), (False, True))}
    assert sorted(set(fitted.values())) == sorted(buckets.all)
    for (rows, prompts), bucket in fitted.items():
        assert rows <= bucket.rows <= min(rows + 127, capacity.rows) and bucket.prompts == prompts
