"""Checks what a trainer passes in."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopserve.engine.request import SamplingSetup
from loopserve.errors import InvalidRequestError
from loopserve.inputs import TokensPrompt
from loopserve.outputs import RequestOutput
from loopserve.planning.shapes import ModelShape
from loopserve.sampling_params import MAX_TEMPERATURE
from loopserve.settings.checks import Checker

_check = Checker(InvalidRequestError)


class Turn(NamedTuple):
    """Generated tokens, and how they were drawn. The setup has all the tokens before them as its prompt."""

    setup: SamplingSetup
    tokens: list[int]


class Sample(NamedTuple):
    tokens: list[int]
    depths: list[int]
    """For each token, the exit depth that it was generated with, or 0 if it was given."""
    prompt_length: int
    """The generated tokens from here on are scored."""
    turns: Sequence[Turn] = ()
    """The scored tokens, in order, if it is known how they were drawn."""

    @property
    def max_loops(self) -> int:
        return next(filter(None, self.depths), 1)  # a sample that was aborted early has no tokens

    @property
    def loops(self) -> list[int]:
        """The loops of each position but the last. A token's depth is that of the position before it."""
        most = self.max_loops
        return [depth or most for depth in self.depths[1:]]

    @property
    def is_scored(self) -> list[bool]:
        return [False] * self.prompt_length + [depth > 0 for depth in self.depths[self.prompt_length :]]


def read_rollouts(shape: ModelShape, prompt_ids: object, completion_ids: object, exit_depths: object) -> list[Sample]:
    prompts = _check.items("prompt_ids", prompt_ids)
    completions, exits = _check.items("completion_ids", completion_ids), _check.items("exit_depths", exit_depths)
    if not len(prompts) == len(completions) == len(exits):
        raise InvalidRequestError(
            "prompt_ids, completion_ids and exit_depths need one entry per sample, "
            f"and have {len(prompts)}, {len(completions)} and {len(exits)}"
        )
    samples = []
    for index, prompt in enumerate(prompts):
        tokens, depths = _prompt(shape, f"prompt_ids[{index}]", prompt)
        completion = _integers(f"completion_ids[{index}]", completions[index], 0, shape.vocab_size - 1)
        generated = _integers(f"exit_depths[{index}]", exits[index], 0, shape.loop_limit)
        if len(generated) != len(completion):
            raise InvalidRequestError(
                f"sample {index} has {len(completion)} completion tokens and {len(generated)} exit depths"
            )
        samples.append(Sample(tokens + completion, depths + generated, len(tokens)))
    return _checked(shape, samples)


def read_episodes(shape: ModelShape, episodes: object) -> list[list[Sample]]:
    """The samples of each entry: a `RequestOutput`, a list of them with one for each turn, or a continuation."""
    entries = []
    for index, episode in enumerate(_check.items("the episodes", episodes)):
        name, outputs = f"episode {index}", episode if isinstance(episode, list | tuple) else [episode]
        if outputs and all(isinstance(each, RequestOutput) for each in outputs):
            entries.append(_read_outputs(shape, name, outputs))
        elif isinstance(episode, Mapping) and episode.get("prompt_exit_depths") is not None:
            tokens, depths = _prompt(shape, name, episode)
            first = next((at for at, depth in enumerate(depths) if depth), len(tokens))
            entries.append([Sample(tokens, depths, first)])
        else:
            wanted = "a result of output.continuation() or a RequestOutput, unless the tokens and depths follow"
            raise _check.refuse(name, wanted, episode)
    _checked(shape, [sample for samples in entries for sample in samples])
    return entries


def _read_outputs(shape: ModelShape, name: str, outputs: Sequence[RequestOutput]) -> list[Sample]:
    """Each sample of the last output, after the samples of the others that its prompt continues."""
    last, chosen = outputs[-1], [_continued(name, *pair) for pair in pairwise(outputs)]
    start, samples = len(outputs[0].prompt_token_ids), []
    for index, sample in enumerate(last.outputs):
        tokens, depths = _prompt(shape, name, last.continuation(index=index))
        turns = [
            Turn(output.sampling_setup, drawn)
            for output, drawn in zip(outputs, (*chosen, sample.token_ids), strict=True)
            if drawn and isinstance(output.sampling_setup, SamplingSetup)
        ]
        samples.append(Sample(tokens, depths, start, turns))
        if turns and sum(len(turn.tokens) for turn in turns) != sum(samples[-1].is_scored):
            raise InvalidRequestError(f"{name} has generated tokens that are in none of its outputs: list every turn")
    return samples


def _continued(name: str, output: RequestOutput, following: RequestOutput) -> list[int]:
    """The tokens of the sample that the following request continues. One sample may be the start of another."""
    found = []
    for index, sample in enumerate(output.outputs):
        episode = output.continuation(index=index)
        tokens, depths = episode["prompt_token_ids"], episode["prompt_exit_depths"]
        given = following.prompt_token_ids, following.prompt_exit_depths or []
        if [each[: len(tokens)] for each in given] == [tokens, depths]:
            found.append(sample.token_ids)
    if not found:
        raise InvalidRequestError(f"each turn of {name} needs a prompt from continuation() of the turn before it")
    return max(found, key=len)


def _prompt(shape: ModelShape, name: str, prompt: Any) -> tuple[list[int], list[int]]:
    given = None
    if isinstance(prompt, Mapping):
        if unknown := [key for key in prompt if key not in TokensPrompt.__annotations__]:
            raise InvalidRequestError(f"{name} has the key {unknown[0]!r}, which output.continuation() does not give")
        name, prompt, given = (
            f"prompt_token_ids of {name}",
            *map(prompt.get, ("prompt_token_ids", "prompt_exit_depths")),
        )
    if not (tokens := _integers(name, prompt, 0, shape.vocab_size - 1)):
        raise InvalidRequestError(f"{name} is empty")
    depths = [0] * len(tokens) if given is None else _integers("prompt_exit_depths", given, 0, shape.loop_limit)
    if len(depths) != len(tokens) or depths[0]:
        raise InvalidRequestError(f"prompt_exit_depths needs one entry for each of {name}, and 0 for the first")
    return tokens, depths


def _checked(shape: ModelShape, samples: list[Sample]) -> list[Sample]:
    if not samples:
        raise InvalidRequestError("there are no samples to score")
    for index, sample in enumerate(samples):
        _require_room(shape, f"sample {index}", len(sample.tokens))
        most, depths = sample.max_loops, sample.depths
        if max(depths) > most:
            raise InvalidRequestError(
                f"exit_depths[{index}] reaches {max(depths)}, above its first entry ({most}), which is max_loops. "
                "Pass a sample's whole exit_depths. If its prompt was a continuation, pass that in prompt_ids"
            )
        if any(0 < depth < most and not before for before, depth in pairwise(depths)):
            raise InvalidRequestError(
                f"a later turn of sample {index} does not start at depth {most}: an episode keeps one max_loops"
            )
    return samples


def _integers(name: str, values: object, low: int, high: int) -> list[int]:
    items = _check.items(name, values)
    if set(map(type, items)) == {int} and low <= min(items) and max(items) <= high:
        return items
    return [_check.integer(f"each entry of {name}", item, low, high) for item in items]


def _require_room(shape: ModelShape, owner: str, length: int) -> None:
    if length > shape.max_positions:
        raise InvalidRequestError(f"{owner} has {length} tokens, and the model has {shape.max_positions} positions")


def temperatures(value: object, samples: int) -> list[float]:
    values = [value] * samples if isinstance(value, Real) else value
    values = _check.items("temperature, unless it is a number,", values)
    if len(values) != samples:
        raise InvalidRequestError(f"there are {samples} samples and {len(values)} temperatures")
    if 0 in values:
        raise InvalidRequestError("temperature 0 has no gradient: score greedy samples at temperature 1")
    return [_check.number("temperature", each, 0, MAX_TEMPERATURE, above=True) for each in values]


def token_matrix(shape: ModelShape, tokens: object, device: torch.device) -> Tensor:
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64) or tokens.ndim != 2:
        raise _check.refuse("tokens", "an int32 or int64 tensor of shape [samples, positions]", tokens)
    if not tokens.numel():
        raise InvalidRequestError("tokens is empty")
    _require_room(shape, "each row of tokens", tokens.shape[1])
    for extreme in tokens.aminmax():
        _check.integer("each entry of tokens", int(extreme), 0, shape.vocab_size - 1)
    return tokens.to(device, torch.int64)


def thresholds(value: object, tokens: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full_like(tokens, _check.number("exit_threshold", value, 0, 1), dtype=torch.float32)
    if value.shape != tokens.shape:
        raise InvalidRequestError(f"exit_threshold has shape {list(value.shape)}, and tokens has {list(tokens.shape)}")
    for extreme in value.detach().aminmax():
        _check.number("each entry of exit_threshold", float(extreme), 0, 1)
    return value.detach().to(tokens.device, torch.float32)
