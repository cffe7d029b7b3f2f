"""What is run: seeded random prompts, with exits replayed from a seeded trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from loopserve.planning.shapes import ModelShape
from loopserve.sampling_params import SamplingParams

# The share of tokens that exit two loops early, one loop early and not early. It is synthetic, and its mean for four
# loops, 3.24, is the one reported for the real Ouro-1.4B.
EXIT_MIX = (0.16, 0.44, 0.40)
FULL_DEPTH = (1.0,)
ANSWER_TOKENS = 8

Request = tuple[list[int], SamplingParams]


def with_params(requests: Sequence[Request], **changes: Any) -> list[Request]:
    return [(prompt, replace(params, **changes)) for prompt, params in requests]


@dataclass(frozen=True)
class Workload:
    name: str
    prompt: int
    output: int
    concurrency: int
    waves: int = 2
    """The number of prompts, as a multiple of the concurrency."""
    n: int = 1
    """Samples per prompt. Above 1 they are drawn at temperature 1 and top-p 0.95; otherwise decoding is greedy."""
    mix: tuple[float, ...] = EXIT_MIX
    """The shares of tokens that exit after each of the last loops."""
    shared: int = 0
    """How many of the prompt's first tokens all requests have in common."""
    longest_output: int | None = None
    """If set, the outputs' lengths are spread evenly from `output` to this, in a random order."""
    answers: int = 1
    """Each prompt comes so many times, with other last `ANSWER_TOKENS`."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    routes_evenly: bool = False
    """In the `families` suite: whether rows take a model's experts in turn, whatever its router says."""

    @property
    def running(self) -> int:
        """The requests that are submitted at once."""
        return self.concurrency * self.n * self.answers

    def at(self, *concurrencies: int) -> list[Self]:
        return [replace(self, concurrency=concurrency) for concurrency in concurrencies]

    def requests(self, shape: ModelShape, seed: int = 0) -> list[Request]:
        """Each sample is a separate request, because the samples of one request would share an exit trace."""
        random = np.random.default_rng(seed)
        depths = np.maximum(shape.num_loops - np.arange(len(self.mix))[::-1], shape.fewest_loops)
        lengths = np.linspace(self.output, self.longest_output or self.output, self.concurrency * self.waves)
        if self.longest_output:
            random.shuffle(lengths)
        prefix = random.integers(shape.vocab_size, size=self.shared).tolist()
        requests: list[Request] = []
        for length in lengths.round().astype(int).tolist():
            prompt = prefix + random.integers(shape.vocab_size, size=self.prompt - self.shared).tolist()
            for copy in range(self.n * self.answers):
                if copy and copy % self.n == 0:
                    prompt = prompt[:-ANSWER_TOKENS] + random.integers(shape.vocab_size, size=ANSWER_TOKENS).tolist()
                params = SamplingParams(
                    temperature=1 if self.n > 1 else 0,
                    top_p=0.95 if self.n > 1 else 1,
                    seed=len(requests),
                    max_tokens=length,
                    ignore_eos=True,
                    logprobs=self.logprobs,
                    prompt_logprobs=self.prompt_logprobs,
                    exit_trace=random.choice(depths, length, p=self.mix).tolist(),
                )
                requests.append((prompt, params))
        return requests


@dataclass(frozen=True)
class Preset:
    shape: str
    throughput: list[Workload]
    families: Mapping[str, list[Workload]]
    """The workloads of the `families` suite, by the name of a shape."""
    jobs: list[Workload]
    speculated: list[Workload]
    """The workloads of the `speculation` suite."""
    served: list[Workload]
    """The workloads of the `http` suite."""
    compared: list[Workload]
    """The workloads on which the copy and alias KV layouts are compared."""
    card: list[Workload]
    """The workloads of the `card` suite."""
    capped: Workload
    """Long outputs, in a pool that holds `CAPPED_SHARE` of them at full depth."""
    in_flight: Workload
    """The requests that are suspended."""
    updated: tuple[Workload, ...]
    """The requests that are open when the weights change."""
    training: Workload
    longest_trained: int
    """The tokens of the one long sequence in the second batch of the `training` suite."""
    cycles: int
    """How often the `cycles` suite suspends and resumes."""
    queues: tuple[int, int]
    """The few and the many waiting requests of the `host` suite."""
    outputs: tuple[int, int]
    """The short and the long output length of the `host` suite."""


CAPPED_SHARE = 0.4
WARM_UP = Workload("warm-up", 8, 4, 2)

_job = partial(Workload, waves=1, mix=FULL_DEPTH)
_SHORT, _LONG = Workload("short", 128, 128, 1), Workload("long", 1024, 128, 1)
_CONTEXT = Workload("context", 16384, 256, 1, waves=1)
_LOGPROBS, _TINY = _job("logprobs", 64, 128, 128, logprobs=20), _job("tiny", 32, 32, 1024)
_CHOICES = _job("choices", 500 + 80 + ANSWER_TOKENS, 1, 100, shared=500, answers=4, prompt_logprobs=1)
_SMALL_CHOICES = replace(_CHOICES, prompt=32 + 8 + ANSWER_TOKENS, concurrency=4, shared=32)
_SMALL_SHORT, _SMALL_LONG = Workload("short", 16, 16, 1), Workload("long", 96, 16, 4)
_FULL, _SMALL_FULL = (
    Workload("full depth", 128, 128, 32, mix=FULL_DEPTH),
    Workload("full depth", 8, 8, 4, mix=FULL_DEPTH),
)

PRESETS = {
    "gpu": Preset(
        shape="ouro-1.4b",
        throughput=[
            *_SHORT.at(1, 16, 32, 64, 128),
            *_LONG.at(32, 64),
            Workload("rollout", 512, 256, 16, waves=1, n=8),
            _CONTEXT,
            Workload("fewshot", 1024 + 64, 128, 256, waves=1, shared=1024),
            Workload("reasoning", 128, 512, 128, waves=1, longest_output=2560),
        ],
        families={
            "dory-4b": [*_FULL.at(1, 32), replace(_CONTEXT, mix=FULL_DEPTH)],
            "dory-4b-nvfp4": _FULL.at(1, 32),
            "hrm-text-1b": _FULL.at(1, 32),
            "inkling-2-mini": [*_FULL.at(1, 32), replace(_FULL, name="even routing", routes_evenly=True)],
            "huginn-0125": [_FULL, replace(_FULL, name="1 to 32 loops", waves=1, mix=(1 / 32,) * 32)],
            **{name: [_FULL] for name in ("nanbeige-4.2-3b", "llama-3.2-1b", "qwen2.5-1.5b", "qwen3-1.7b")},
            "granite-4.0-h-350m": [_FULL],
        },
        jobs=[
            _job("prompts", 2048, 1, 32),
            _job("prompts", 16000, 1, 2),
            _CHOICES,
            _job("perplexity", 1024, 1, 64, prompt_logprobs=0),
            _LOGPROBS,
            _TINY,
        ],
        speculated=[
            _job(name, prompt, output, concurrency)
            for name, prompt, output, concurrency in (
                ("chat", 500, 256, 1),
                ("chat", 500, 256, 8),
                ("short", 128, 256, 32),
                ("short", 128, 128, 128),
                ("reasoning", 128, 1024, 64),
                ("long", 1024, 128, 64),
                ("editing", 500, 256, 1),
                ("scoring", 1, 1024, 32),
            )
        ],
        served=[
            *_job("short", 128, 128, 1).at(1, 16, 32, 64, 128),
            *_TINY.at(1, 1024),
            *_LOGPROBS.at(1, 128),
            *_job("chat", 16, 128, 1, logprobs=20).at(1, 128),
            *_job("tools", 16, 128, 1).at(1, 128),
            *_job("episodes", 500 + 64, 16, 1, shared=500, logprobs=0).at(1, 128),
            *_CHOICES.at(1, 100),
        ],
        compared=[*_SHORT.at(64), *_LONG.at(32)],
        card=[*_job("short", 128, 128, 1).at(1, 32, 128), _job("long", 1024, 128, 64)],
        capped=Workload("capped", 64, 384, 64, waves=1),
        in_flight=Workload("short", 128, 128, 64, waves=1),
        updated=(
            Workload("short", 128, 128, 1, waves=1),
            Workload("short", 128, 128, 64, waves=1),
            Workload("long", 1024, 128, 64, waves=1),
            Workload("reasoning", 128, 2048, 32, waves=1),
        ),
        training=Workload("training", 128, 896, 16, waves=1),
        longest_trained=8192,
        cycles=100,
        queues=(1000, 10000),
        outputs=(200, 2000),
    ),
    "cpu": Preset(
        shape="ouro-small",
        throughput=[
            *_SMALL_SHORT.at(1, 16),
            _SMALL_LONG,
            Workload("rollout", 32, 16, 2, waves=1, n=4),
            Workload("fewshot", 64 + 8, 8, 8, waves=1, shared=64),
            Workload("reasoning", 8, 8, 4, waves=1, longest_output=40),
        ],
        families={"granite-4.0-h-350m": [_SMALL_FULL]},
        jobs=[
            _job("prompts", 256, 1, 2),
            _SMALL_CHOICES,
            _job("logprobs", 8, 8, 8, logprobs=20),
        ],
        speculated=[
            _job(name, 64, 48, concurrency)
            for name, concurrency in (("chat", 1), ("chat", 8), ("editing", 1), ("scoring", 4))
        ],
        served=[
            *_job("short", 16, 16, 1).at(1, 16),
            _job("chat", 8, 8, 8, logprobs=20),
            _job("tools", 8, 64, 4),
            _job("episodes", 32 + 8, 4, 4, shared=32, logprobs=0),
            _SMALL_CHOICES,
        ],
        compared=[*_SMALL_SHORT.at(8), _SMALL_LONG],
        card=_job("short", 16, 16, 1).at(1, 16),
        capped=Workload("capped", 8, 48, 8, waves=1),
        in_flight=Workload("short", 16, 16, 8, waves=1),
        updated=(Workload("short", 16, 16, 8, waves=1),),
        training=Workload("training", 8, 8, 4, waves=1),
        longest_trained=64,
        cycles=5,
        queues=(1000, 10000),
        outputs=(20, 200),
    ),
}
PRESETS["gpu-8b"] = replace(
    PRESETS["gpu"],
    shape="qwen3-8b",
    jobs=[
        _job("prompts", 2048, 1, 32),
        _job("prompts", 16000, 1, 2),
        _job("context", 16000, 256, 8),
        *_job("short", 128, 128, 1).at(1, 32, 256),
    ],
)
