"""Compares the engine with transformers' greedy `generate`, in the same process."""

import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Request, Workload
from loopserve.checkpoint import locate
from loopserve.errors import ConfigError
from loopserve.planning.shapes import ModelShape

PROMPT, OUTPUT = 32, 64
WARM_UP_TOKENS = 2

# cuDNN's attention is left out, because it makes a new plan for every length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _generate_rate(model: Any, requests: Sequence[Request], count: int, prefix_lm: bool = False) -> float:
    """Tokens per second for one batch, in which each prompt gets exactly `count` new tokens."""
    prompts = torch.tensor([prompt for prompt, _ in requests], device=model.device)
    inputs = {"attention_mask": torch.ones_like(prompts)}
    if prefix_lm:
        inputs["token_type_ids"] = torch.ones_like(prompts)  # the whole prompt attends both ways
    start = time.perf_counter()
    with sdpa_kernel(_ATTENTION):
        tokens: Tensor = model.generate(
            prompts, do_sample=False, min_new_tokens=count, max_new_tokens=count, pad_token_id=0, **inputs
        )
    tokens.cpu()  # waits for the device
    return len(prompts) * count / (time.perf_counter() - start)


def beside_transformers(setup: Setup) -> Iterator[Row]:
    """The `transformers` suite: a one-loop checkpoint with its real weights."""
    if find_spec("transformers") is None:
        raise ConfigError("this suite needs transformers: pip install transformers")
    if setup.outline().shape.num_loops > 1:
        raise ConfigError("this suite needs a model with one loop. For looped ones, use --suite vllm or families")
    if setup.options.get("load_format") == "dummy":
        raise ConfigError("this suite needs a checkpoint, such as --model HuggingFaceTB/SmolLM2-135M-Instruct")
    from transformers import AutoModelForCausalLM

    engine = setup.engine()
    folder = locate(engine.config.model, revision=engine.config.revision, download_dir=engine.config.download_dir)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=engine.dtype, use_safetensors=True)
    model.to(engine.device)

    for batch in (1, 16):
        requests = Workload("batch", PROMPT, OUTPUT, batch, waves=1).requests(shape_of(engine))
        _generate_rate(model, requests, WARM_UP_TOKENS)
        pairs = [
            (timing.run(engine, requests, batch).rate, _generate_rate(model, requests, OUTPUT))
            for _ in range(setup.repeats)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        yield {"batch": batch, "tokens_per_s": ours, "transformers_tokens_per_s": theirs, "speed_up": ours / theirs}


def family_rates(
    setup: Setup, config: Mapping[str, Any], shape: ModelShape, workloads: Sequence[Workload]
) -> list[float | None]:
    """The rate for one batch of each workload, on random weights, if transformers has the looped, unquantised model."""
    if shape.num_loops == 1 or "quantization_config" in config or find_spec("transformers") is None:
        return [None] * len(workloads)
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if config["model_type"] not in CONFIG_MAPPING:
        return [None] * len(workloads)
    build: Any = AutoModelForCausalLM.from_config
    with setup.device:
        model = build(AutoConfig.for_model(**config), dtype=getattr(torch, setup.options["dtype"])).eval()
    rates: list[float | None] = []
    for workload in workloads:
        batch = workload.requests(shape)[: workload.running]
        _generate_rate(model, batch, WARM_UP_TOKENS, shape.prefix_lm)
        rates.append(
            median(_generate_rate(model, batch, workload.output, shape.prefix_lm) for _ in range(setup.repeats))
        )
    del model
    gc.collect()
    return rates
