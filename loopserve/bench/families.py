"""Other families at their real shapes, with random weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from loopserve.bench import timing
from loopserve.bench.beside_transformers import family_rates
from loopserve.bench.routing import set_routing, share_read
from loopserve.bench.setup import Row, Setup, random_model, shape_of
from loopserve.bench.shapes import SHAPES
from loopserve.bench.throughput import throughput_row


def families(setup: Setup) -> Iterator[Row]:
    for name, workloads in setup.preset.families.items():
        if workloads := list(filter(setup.selected, workloads)):
            with tempfile.TemporaryDirectory() as folder, setup.load(**random_model(name, Path(folder))) as llm:
                shape, rows = shape_of(llm.engine), []
                for workload in workloads:
                    requests = workload.requests(shape)
                    set_routing(llm.engine, workload.routes_evenly)
                    runs = [timing.run(llm.engine, requests, workload.running) for _ in range(setup.repeats)]
                    row = throughput_row(setup, llm.engine, workload, runs)
                    rows.append(row | {"share_of_experts_read": share_read(llm.engine, workload.running)})
            for row, theirs in zip(rows, family_rates(setup, SHAPES[name], shape, workloads), strict=True):
                yield {"shape": name, **row, "transformers_tokens_per_s": theirs}
