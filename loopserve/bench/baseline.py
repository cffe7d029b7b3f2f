"""A one-loop checkpoint with its real weights, against transformers' `generate` in the same process."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Workload
from loopserve.checkpoint import locate
from loopserve.errors import ConfigError

PROMPT, OUTPUT = 32, 64


def transformers(setup: Setup) -> Iterator[Row]:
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
