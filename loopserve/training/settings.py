"""Decides under which sampling settings each token is scored."""

import reprlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from loopserve.engine.episodes import open_turn
from loopserve.engine.request import SamplingSetup
from loopserve.errors import InvalidRequestError
from loopserve.planning.plan import NO_RECORDS, SequenceGroup
from loopserve.sampling_params import SamplingParams
from loopserve.settings.checks import Checker
from loopserve.training.inputs import Sample, Turn, temperatures

_NEUTRAL = {
    **dict.fromkeys(("top_p", "repetition_penalty"), 1),
    **dict.fromkeys(("top_k", "min_p", "presence_penalty", "frequency_penalty", "min_tokens"), 0),
    **dict.fromkeys(("logit_bias", "allowed_token_ids")),
}
"""Besides the temperature and a constraint, the settings that shape a distribution, with the values that do nothing."""

_check = Checker(InvalidRequestError)


def resolve(
    entries: Sequence[Sequence[Sample]], temperature: object, sampling_params: object, vocab_size: int
) -> tuple[list[Sample], list[float]]:
    """The samples and their temperatures. They have `turns` only if the temperatures do not say it all."""
    samples = [sample for entry in entries for sample in entry]
    if temperature is not None and sampling_params is not None:
        raise InvalidRequestError("pass temperature or sampling_params, not both")
    if sampling_params is not None:
        pairs = zip(entries, _for_each_entry(sampling_params, len(entries), vocab_size), strict=True)
        samples = [_drawn_with(sample, params) for entry, params in pairs for sample in entry]
    elif temperature is not None or not any(sample.turns for sample in samples):
        stated = temperatures(1.0 if temperature is None else temperature, len(samples))
        return [sample._replace(turns=()) for sample in samples], stated
    elif any(any(sample.is_scored) and not sample.turns for sample in samples):
        raise InvalidRequestError("only some samples are the engine's outputs, so pass temperature or sampling_params")
    for group in {turn.setup.group for sample in samples for turn in sample.turns}:
        temperatures(group.params.temperature, 1)
        for name in ("logit_bias", "allowed_token_ids"):
            _check.integer(f"each token id of {name}", max(getattr(group.params, name) or [0]), 0, vocab_size - 1)
        _check.integer("each stop token", max(group.stop_tokens, default=0), 0, vocab_size - 1)
    firsts = [sample.turns[0].setup.group.params.temperature if sample.turns else 1.0 for sample in samples]
    pairs_of_turns = ((turn, first) for sample, first in zip(samples, firsts, strict=True) for turn in sample.turns)
    if all(_has_only_temperature(turn.setup.group, first) for turn, first in pairs_of_turns):
        samples = [sample._replace(turns=()) for sample in samples]
    return samples, firsts


def _has_only_temperature(group: SequenceGroup, temperature: float) -> bool:
    return not group.is_constrained and _shaping(group.params) == _NEUTRAL | {"temperature": temperature}


def _shaping(params: SamplingParams) -> dict[str, object]:
    values = {name: getattr(params, name) for name in ("temperature", *_NEUTRAL)}
    return values | {"logit_bias": params.logit_bias or None}


def _for_each_entry(given: object, count: int, vocab_size: int) -> list[SamplingParams]:
    """Checked copies, with `top_k` as the engine resolves it."""
    is_shared = isinstance(given, SamplingParams)
    listed = [given] if is_shared else _check.items("sampling_params, unless it is a SamplingParams,", given)
    if not is_shared and len(listed) != count:
        raise InvalidRequestError(f"there are {count} outputs or prompts, and {len(listed)} sampling_params")
    copies = []
    for params in listed:
        if not isinstance(params, SamplingParams):
            raise _check.refuse("each entry of sampling_params", "a SamplingParams", params)
        copies.append(replace(params, top_k=params.top_k if 0 < params.top_k < vocab_size else 0))
    return copies * count if is_shared else copies


def _drawn_with(sample: Sample, params: SamplingParams) -> Sample:
    """An engine's output is checked against `params`. Its constraint is not, since tools bring their own."""
    if not sample.turns:
        return sample._replace(turns=_turns_of(sample, params))
    for turn in sample.turns:
        drawn = _shaping(turn.setup.group.params)
        for name, value in _shaping(params).items():
            if value != drawn[name]:
                raise InvalidRequestError(
                    f"sampling_params has {name}={reprlib.repr(value)}, and an output was drawn with "
                    f"{reprlib.repr(drawn[name])}. Leave sampling_params out to score each output as it was drawn"
                )
    return sample


def _turns_of(sample: Sample, params: SamplingParams) -> list[Turn]:
    """Each run of generated tokens counts as one request."""
    turns, start = [], 0
    tokens, depths = np.array([sample.tokens, sample.depths], np.int32)
    for is_scored, run in groupby(sample.is_scored):
        end = start + len(list(run))
        if is_scored:
            if params.min_tokens or params.structured_outputs is not None:
                raise InvalidRequestError(
                    "min_tokens and structured_outputs depend on the request's stop tokens and grammar, "
                    "so they need the engine's outputs instead of lists of tokens"
                )
            group = SequenceGroup(
                prompt=tokens[:start],
                prompt_depths=depths[:start],
                open_turn=open_turn(depths[:start]),
                params=params,
                max_tokens=end - start,
                max_loops=sample.max_loops,
                stop_tokens=frozenset(),
                trace=NO_RECORDS,
            )
            turns.append(Turn(SamplingSetup(group), sample.tokens[start:end]))
        start = end
    return turns
