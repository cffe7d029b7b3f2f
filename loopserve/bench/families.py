"""Other families at their real shapes, with random weights."""

import gc
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, random_model, shape_of
from loopserve.bench.shapes import SHAPES
from loopserve.bench.stock_generate import generate_rate
from loopserve.bench.throughput import throughput_row
from loopserve.bench.workloads import Workload
from loopserve.shapes import ModelShape


def families(setup: Setup) -> Iterator[Row]:
    for name, workloads in setup.preset.families.items():
        if workloads := list(filter(setup.selected, workloads)):
            with tempfile.TemporaryDirectory() as folder, setup.load(**random_model(name, Path(folder))) as llm:
                shape, rows = shape_of(llm.engine), []
                for workload in workloads:
                    requests = workload.requests(shape)
                    runs = [timing.run(llm.engine, requests, workload.running) for _ in range(setup.repeats)]
                    rows.append(throughput_row(setup, llm.engine, workload, runs))
            for row, theirs in zip(rows, _in_transformers(setup, SHAPES[name], shape, workloads), strict=True):
                yield {"shape": name, **row, "transformers_tokens_per_s": theirs}


def _in_transformers(
    setup: Setup, config: Mapping[str, Any], shape: ModelShape, workloads: Sequence[Workload]
) -> list[float | None]:
    """The rate of `generate` for one batch of each workload, if this is a looped family that transformers has."""
    if shape.num_loops == 1 or find_spec("transformers") is None:
        return [None] * len(workloads)
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if config["model_type"] not in CONFIG_MAPPING:
        return [None] * len(workloads)
    build: Any = AutoModelForCausalLM.from_config
    with setup.device:
        other = build(AutoConfig.for_model(**config), dtype=getattr(torch, setup.options["dtype"])).eval()
    rates: list[float | None] = []
    for workload in workloads:
        batch = workload.requests(shape)[: workload.running]
        prompts = torch.tensor([prompt for prompt, _ in batch], device=setup.device)
        two_way = {"token_type_ids": torch.ones_like(prompts)} if shape.prefix_lm else {}
        generate_rate(other, prompts, 2, **two_way)
        rates.append(median(generate_rate(other, prompts, workload.output, **two_way) for _ in range(setup.repeats)))
    del other
    gc.collect()
    return rates
