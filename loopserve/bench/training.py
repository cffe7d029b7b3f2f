"""Whole GRPO steps on one device: rollout, suspend, forward and backward, AdamW, weight update and resume."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.timing import median_run
from loopserve.bench.workloads import Request, with_params
from loopserve.config import EngineConfig
from loopserve.llm import LLM
from loopserve.models.looped_range import loop_options
from loopserve.training import TrainableModel

ENGINE_SHARE = 0.5  # of a GPU's memory. The master weights and the optimizer's state stay beside the engine.
_HANDING_OVER = "suspend_s", "update_s", "resume_s"


def training(setup: Setup) -> Iterator[Row]:
    """A batch of equal lengths, and the same with one long prompt. Of the repeats, the median step is shown."""
    workload, longest = setup.preset.training, setup.preset.longest_trained
    with setup.load(**{"gpu_memory_utilization": ENGINE_SHARE, **setup.options}) as llm:
        shape = shape_of(llm.engine)
        even = with_params(workload.requests(shape), temperature=1)
        ((long_prompt, _),) = replace(workload, prompt=longest - workload.output, concurrency=1).requests(shape, seed=1)
        batches = even, [(long_prompt, even[0][1]), *even[1:]]

        llm.engine.suspend("recompute", weights="discard")
        model = _model(llm, setup)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
        for batch in batches:  # compiles the kernels, and makes the optimizer's state
            depths = [[shape.num_loops] * workload.output] * len(batch)
            model(
                [prompt for prompt, _ in batch], [[0] * workload.output] * len(batch), depths
            ).logprobs.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        llm.engine.update_weights(model.named_parameters())
        llm.engine.resume()

        for batch in batches:
            steps = [_step(llm, model, optimizer, batch) for _ in range(setup.repeats)]
            yield median_run(steps, lambda step: step["step_s"])


def _model(llm: LLM, setup: Setup) -> TrainableModel:
    """The trainable model, with float32 master weights."""
    config, worker = EngineConfig(**setup.options), llm.engine.worker
    if config.load_format == "dummy":
        with torch.device(setup.device):
            return TrainableModel(worker.hf_config, engine_dtype=worker.dtype, seed=config.seed or 0)
    return TrainableModel.from_pretrained(
        worker.folder,
        device=setup.device,
        hf_overrides=loop_options(worker.hf_config) | config.overrides,
        engine_dtype=worker.dtype,
        seed=config.seed or 0,
    )


def _step(llm: LLM, model: TrainableModel, optimizer: torch.optim.Optimizer, batch: list[Request]) -> dict[str, Any]:
    engine, device, seconds = llm.engine, llm.engine.device, dict[str, float]()
    on_gpu, prompts = device.type == "cuda", [prompt for prompt, _ in batch]

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        engine.worker.platform.synchronize()
        seconds[name] = time.perf_counter() - start

    with timed("rollout_s"):
        samples = [output.outputs[0] for output in llm.generate(prompts, [params for _, params in batch])]
    with timed("suspend_s"):
        engine.suspend("recompute", weights="discard")
    held = torch.cuda.memory_allocated(device) if on_gpu else 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    with timed("forward_s"):
        logprobs, mask = model(
            prompts, [sample.token_ids for sample in samples], [sample.exit_depths for sample in samples]
        )
    with timed("backward_s"):
        drawn = logprobs.new_tensor([sample.token_logprobs for sample in samples])
        advantages = torch.linspace(-1, 1, len(batch), device=device)[:, None]
        (-(advantages * (logprobs - drawn).exp())[mask].mean()).backward()
    peak = torch.cuda.max_memory_allocated(device) - held if on_gpu else None
    with timed("optimizer_s"):
        optimizer.step()
        optimizer.zero_grad()
    with timed("update_s"):
        engine.update_weights(model.named_parameters())
    with timed("resume_s"):
        engine.resume()

    lengths = [len(prompt) + len(sample.token_ids) for prompt, sample in zip(prompts, samples, strict=True)]
    return {
        "longest": max(lengths),
        "share_equal": float((logprobs == drawn).double().mean()),
        "gib_per_1024_tokens": peak and peak / 2**30 * 1024 / sum(lengths),
        "tokens_per_s": sum(lengths) / (seconds["forward_s"] + seconds["backward_s"]),
        **seconds,
        "step_s": sum(seconds.values()),
        "share_handing_over": sum(seconds[name] for name in _HANDING_OVER) / sum(seconds.values()),
    }
