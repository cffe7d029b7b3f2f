"""The distinct requests of a verification. Arms repeat them, so that each is run alone only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from random import Random
from typing import Any

from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams

# Every three cases take the next sampler. Within those, the exit rule goes gate, delayed gate, trace.
_SAMPLERS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.0},
    {"temperature": 1.5},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 0.0},
    {"temperature": 2.0, "top_k": 20, "min_p": 0.001},
)
_EXTRAS: dict[int, dict[str, Any]] = {
    1: {"logprobs": 5},
    3: {"n": 3},
    4: {"logprobs": 2, "prompt_logprobs": 0},
    6: {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": {1: 2.0}},
    8: {"n": 2, "logprobs": 0},
    9: {"logprobs": 5, "prompt_logprobs": 3},
}
_ROUND = 3 * len(_SAMPLERS)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    prompt: list[int]
    params: SamplingParams
    built_in: bool

    @property
    def positions(self) -> int:
        return len(self.prompt) + (self.params.max_tokens or 0)

    @property
    def stops_early(self) -> bool:
        return bool(self.params.stop or self.params.stop_token_ids)


def varied_params(random: Random, max_tokens: int, threshold: float, loops: int) -> Iterator[SamplingParams]:
    """Greedy and sampled settings under each exit rule, without end. EOS is ignored, so that the work is known."""
    for index in cycle(range(_ROUND)):
        length = max_tokens - index % 4 * (max_tokens // 16)
        rules: tuple[dict[str, Any], ...] = (
            {},
            {"exit_delay": 1},
            {"exit_trace": [random.randint(1, loops) for _ in range(length)]},
        )
        yield SamplingParams(
            seed=random.getrandbits(63),
            max_tokens=length,
            ignore_eos=True,
            exit_threshold=threshold,
            **_SAMPLERS[index // 3] | rules[index % 3] | _EXTRAS.get(index, {}),
        )


def stopping_cases(finished: Sequence[tuple[Case, RequestOutput]]) -> list[Case]:
    """Variants that stop on something from the middle of their own output, which no fixed stop could be sure to do."""
    made = []
    for case, output in [pair for pair in finished if len(pair[1].outputs[0].text) > 2][:2]:
        text = output.outputs[0].text
        made.append(_variant(case, "a stop string", stop=[text[len(text) // 2 :][:3]]))
    for case, output in finished[2:4]:
        tokens = output.outputs[0].token_ids
        made.append(_variant(case, "a stop token", stop_token_ids=[tokens[len(tokens) // 2]]))
    return made


def _variant(case: Case, what: str, **changes: Any) -> Case:
    return replace(case, name=f"{case.name} with {what}", params=replace(case.params, **changes))
