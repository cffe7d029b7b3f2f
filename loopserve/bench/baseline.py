"""Other ways to generate, beside the engine in the same process."""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.standin import StandIn
from loopserve.bench.workloads import FULL_DEPTH, Workload
from loopserve.checkpoint import locate
from loopserve.engine import Engine
from loopserve.errors import ConfigError

PROMPT, OUTPUT = 32, 64


def _stand_in_rate(engine: Engine, workload: Workload, repeats: int) -> float:
    prompts, batch = [prompt for prompt, _ in workload.requests(shape_of(engine))], workload.concurrency
    with engine._platform.active():
        other, seconds = StandIn(engine._machine.model, engine._platform, batch, workload.prompt, workload.output), []
        other.generate(prompts[:batch])  # a graph's first replay is slower
        for _ in range(repeats):
            start = time.perf_counter()
            for first in range(0, len(prompts), batch):
                other.generate(prompts[first : first + batch])
            seconds.append(time.perf_counter() - start)
    return len(prompts) * workload.output / median(seconds)


def stand_in(setup: Setup) -> Iterator[Row]:
    """At full depth the work is equal. The stand-in cannot leave early."""
    with setup.load() as llm:
        engine = llm.engine
        for workload in setup.short:
            full, early = (
                median(timing.run(engine, requests, workload.concurrency).rate for _ in range(setup.repeats))
                for requests in (
                    own.requests(shape_of(engine)) for own in (replace(workload, mix=FULL_DEPTH), workload)
                )
            )
            engine.suspend("recompute", weights="keep")
            theirs = _stand_in_rate(engine, workload, setup.repeats)
            engine.resume()
            yield {
                "concurrency": workload.concurrency,
                "stand_in_tokens_per_s": theirs,
                "full_depth_tokens_per_s": full,
                "full_depth_speed_up": full / theirs,
                "early_exit_tokens_per_s": early,
                "early_exit_speed_up": early / theirs,
            }


def transformers(setup: Setup) -> Iterator[Row]:
    """A one-loop checkpoint with its real weights, against transformers' `generate`."""
    try:
        from transformers import AutoModelForCausalLM
    except ImportError:
        raise ConfigError("this suite needs transformers: pip install transformers") from None
    if setup.options.get("load_format") == "dummy":
        raise ConfigError("this suite needs a checkpoint, such as --model HuggingFaceTB/SmolLM2-135M-Instruct")
    with setup.load() as llm:
        engine = llm.engine
        if engine.num_loops > 1:
            raise ConfigError("transformers cannot run a looped model without running the checkpoint's own code")
        folder = locate(engine.config.model, revision=engine.config.revision)
        other: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=engine.dtype, use_safetensors=True)
        other.to(engine.device)

        def their_rate(prompts: torch.Tensor, tokens: int) -> float:
            start = time.perf_counter()
            other.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                pad_token_id=0,
            ).tolist()
            return len(prompts) * tokens / (time.perf_counter() - start)

        for batch in (1, 16):
            requests = Workload("batch", PROMPT, OUTPUT, batch, waves=1).requests(shape_of(engine))
            prompts = torch.tensor([prompt for prompt, _ in requests], device=engine.device)
            their_rate(prompts, 2)
            pairs = [
                (timing.run(engine, requests, batch).rate, their_rate(prompts, OUTPUT)) for _ in range(setup.repeats)
            ]
            ours, theirs = map(median, zip(*pairs, strict=True))
            yield {"batch": batch, "tokens_per_s": ours, "transformers_tokens_per_s": theirs, "speed_up": ours / theirs}
