"""The distinct requests of a verification, and their prompts. Arms repeat them, so each is run alone only once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from random import Random
from typing import Any

from loopserve.ops.limits import MIN_SPAN
from loopserve.outputs import RequestOutput
from loopserve.planning.shapes import ModelShape
from loopserve.sampling_params import SamplingParams
from loopserve.text import Tokenizer

SHORT = 24  # tokens; prompts up to this length are repeated to fill a batch
SHORT_PROMPTS = 9
TURN_TOKENS, REPLY_TOKENS = 6, 2  # generated in each turn of an episode, and given between its turns

# Split-KV attention splits at multiples of MIN_SPAN. One output crosses MIN_SPAN, and one starts past twice that.
LONG = (70, MIN_SPAN - 4, 2 * MIN_SPAN + 19)

Draw = Callable[[Random], list[int]]
"""Makes one short prompt."""

# Each sampler serves three cases in a row: one with the gate, one with the delayed gate and one with a trace.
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
CONSTRAINT_STEP = "[0-9]{1,3}[a-f]"
_ROUND = 3 * len(_SAMPLERS)


def draw_sums(tokenizer: Tokenizer) -> Draw:
    def draw(random: Random) -> list[int]:
        terms = [f"{random.choice('+-')}{random.randrange(1000)}" for _ in range(random.randint(1, 3))]
        return tokenizer.encode(f"{random.randrange(1000)}{''.join(terms)}=")

    return draw


def draw_noise(vocab_size: int) -> Draw:
    return lambda random: random.choices(range(vocab_size), k=random.randint(3, SHORT))


def built_in_prompts(draw: Draw, random: Random, room: int) -> list[list[int]]:
    """Short prompts, then long ones, cut to `room` tokens. Some share a prefix."""
    short = [draw(random) for _ in range(SHORT_PROMPTS)]
    short[-1] = [*short[0][:-1], *short[-1]][:SHORT]
    long: list[list[int]] = []
    for length in LONG:
        tokens = long[-1][: len(long[-1]) * 2 // 3] if long else []
        while len(tokens) < length:
            tokens += draw(random)
        long.append(tokens[:length])
    return [tokens[:room] for tokens in short + long]


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    prompt: list[int]
    params: SamplingParams
    built_in: bool
    completion: list[int] | None = None
    """Tokens to score, in place of generating."""
    depths: list[int] | None = None
    """The `prompt_exit_depths` of a continuation."""

    def request(self, salt: str | None = None) -> dict[str, Any]:
        scored = {} if self.completion is None else {"completion": self.completion}
        return {"prompt_token_ids": self.prompt, "prompt_exit_depths": self.depths, "cache_salt": salt, **scored}

    @property
    def looks_inside(self) -> bool:
        return bool(self.completion or self.params.exit_rule or self.params.loop_logprobs is not None)

    def is_gated(self, delay: int) -> bool:
        """Whether the family's default exit rule decides this case's exits, with this `exit_delay`."""
        return self.params.exit_trace is None and self.params.exit_delay == delay and not self.looks_inside

    @property
    def positions(self) -> int:
        return len(self.prompt) + (self.params.max_tokens or 0)

    @property
    def stops_early(self) -> bool:
        return bool(self.params.stop or self.params.stop_token_ids)


def varied_params(
    random: Random, max_tokens: int, threshold: float | None, shape: ModelShape
) -> Iterator[SamplingParams]:
    """Greedy and sampled settings under each exit rule, without end. EOS is ignored, so that the work is known."""
    for index in cycle(range(_ROUND)):
        length = max_tokens - index % 4 * (max_tokens // 16)
        rules: tuple[dict[str, Any], ...] = (
            {},
            {"exit_delay": 1},
            {"exit_trace": [random.randint(shape.fewest_loops, shape.num_loops) for _ in range(length)]},
        )
        yield SamplingParams(
            seed=random.getrandbits(63),
            max_tokens=length,
            ignore_eos=True,
            exit_threshold=threshold,
            **_SAMPLERS[index // 3] | rules[index % 3] | _EXTRAS.get(index, {}),
        )


def stopping_cases(finished: Sequence[tuple[Case, RequestOutput]]) -> list[Case]:
    """Variants that stop on a string or token from the middle of their output. A fixed stop might never match."""
    made = []
    for case, output in [pair for pair in finished if len(pair[1].outputs[0].text) > 2][:2]:
        text = output.outputs[0].text
        made.append(_variant(case, "a stop string", stop=[text[len(text) // 2 :][:3]]))
    for case, output in finished[2:4]:
        tokens = output.outputs[0].token_ids
        made.append(_variant(case, "a stop token", stop_token_ids=[tokens[len(tokens) // 2]]))
    return made


def constrained_cases(cases: Sequence[Case]) -> list[Case]:
    """Variants under a regex whose mask changes with nearly every token, and which is too long to end in time."""
    regex = f"({CONSTRAINT_STEP}){{{1000 * (cases[0].params.max_tokens or 1)}}}"
    return [_variant(case, "a regex", structured_outputs={"regex": regex}) for case in (cases[0], cases[4])]


def repeating_case(case: Case) -> Case:
    """Two tokens, drawn at random whatever the model. Drafts are found in the context, and half are right."""
    params = replace(case.params, n=3, allowed_token_ids=[3, 4], temperature=1e4, seed=0)
    return replace(case, name="a text of two tokens", prompt=[3, 3, 4, 4, 3, 3], params=params)


def scoring_cases(case: Case, output: RequestOutput) -> list[Case]:
    """Two variants that score a case's output: under its exit rule, and at its depths. Both must reproduce it."""
    tokens, depths = output.outputs[0].token_ids, output.outputs[0].exit_depths
    variants = _variant(case, "its output scored"), _variant(case, "its output replayed", exit_trace=depths)
    return [replace(variant, completion=tokens) for variant in variants]


def first_turns(cases: Sequence[Case], positions: int) -> list[Case]:
    """Short variants with room for two more turns. If it fits, one generates the last position of a shared part."""
    prompts = {cases[1]: TURN_TOKENS, cases[8]: TURN_TOKENS, cases[SHORT_PROMPTS + 1]: MIN_SPAN}
    turns = [
        replace(_variant(case, "turns", max_tokens=TURN_TOKENS), prompt=case.prompt[:end])
        for case, end in prompts.items()
    ]
    return [case for case in turns if case.positions + 2 * (REPLY_TOKENS + TURN_TOKENS) <= positions]


def next_turn(case: Case, output: RequestOutput, given: int) -> Case:
    """The next turn, whose prompt is this output and `given` more tokens. With 0, it resumes the output."""
    prompt = output.continuation(case.prompt[:given])
    name = f"{case.name}, {'continued' if given else 'carried on'}"
    return replace(case, name=name, prompt=prompt["prompt_token_ids"], depths=prompt["prompt_exit_depths"])


def reading_case(case: Case, rule: str | None, signals: Sequence[float] = ()) -> Case:
    """A variant with per-loop outputs or an exit rule. The threshold is the median of `signals` to mix exits."""
    if rule is None:
        return _variant(case, "per-loop outputs", loop_logprobs=2, loop_hidden_states=True)
    middle = sorted(set(signals))[len(set(signals)) // 2 - 1 :][:2]
    threshold = sum(middle) / len(middle) if middle else None
    settings = {"exit_rule": rule, "exit_threshold": threshold, "exit_trace": None}
    return _variant(case, f"the rule {rule}", loop_logprobs=None if middle else 0, **settings)


def _variant(case: Case, what: str, **changes: Any) -> Case:
    return replace(case, name=f"{case.name} with {what}", params=replace(case.params, **changes))
