"""Checks what a trainer passes in, and pads rollouts into tensors."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopserve.checks import Checker
from loopserve.config import ModelShape
from loopserve.errors import InvalidRequestError
from loopserve.params import MAX_TEMPERATURE

_check = Checker(InvalidRequestError)


class Padded(NamedTuple):
    """A batch of rollouts, padded on the right, where causal attention hides the padding."""

    tokens: Tensor  # [sample, position]
    depths: Tensor  # the loops that each position ran
    predicts: Tensor  # the positions that a completion token was sampled from
    targets: Tensor  # [sample, completion token]
    mask: Tensor  # the targets that are not padding


def pad_rollouts(
    shape: ModelShape, prompt_ids: object, completion_ids: object, exit_depths: object, device: torch.device
) -> Padded:
    prompts = _check.items("prompt_ids", prompt_ids)
    completions, exits = _check.items("completion_ids", completion_ids), _check.items("exit_depths", exit_depths)
    if not len(prompts) == len(completions) == len(exits):
        raise InvalidRequestError(
            "prompt_ids, completion_ids and exit_depths need one entry per sample, "
            f"and have {len(prompts)}, {len(completions)} and {len(exits)}"
        )
    if not prompts:
        raise InvalidRequestError("there are no samples to score")
    rows = [
        _lay_out(shape, index, *sample) for index, sample in enumerate(zip(prompts, completions, exits, strict=True))
    ]
    tokens, depths, predicts, targets, mask = (_pad(column, device) for column in zip(*rows, strict=True))
    return Padded(tokens, depths, predicts.bool(), targets, mask.bool())


def _lay_out(shape: ModelShape, index: int, prompt: Any, completion: Any, exits: Any) -> tuple[list[int], ...]:
    """One row of each field of `Padded`."""
    prompt = _integers(f"prompt_ids[{index}]", prompt, 0, shape.vocab_size - 1)
    completion = _integers(f"completion_ids[{index}]", completion, 0, shape.vocab_size - 1)
    exits = _integers(f"exit_depths[{index}]", exits, 1, shape.num_loops)
    if not prompt:
        raise InvalidRequestError(f"prompt_ids[{index}] is empty")
    if len(exits) != len(completion):
        raise InvalidRequestError(
            f"sample {index} has {len(completion)} completion tokens and {len(exits)} exit depths"
        )
    _require_room(shape, f"sample {index}", len(prompt) + len(completion))
    max_loops = exits[0] if exits else 1  # a sample that was aborted early has no tokens
    if exits and max(exits) > max_loops:
        raise InvalidRequestError(
            f"exit_depths[{index}] reaches {max(exits)}, above its first entry ({max_loops}), which is max_loops. "
            "Pass a sample's whole exit_depths"
        )
    scored = [1] * len(completion)
    # A depth belongs to the position before the token that it is reported with, and the last token never ran.
    depths = [max_loops] * len(prompt) + exits[1:]
    return prompt + completion[:-1], depths, _shifted(scored, len(prompt) - 1, len(depths)), completion, scored


def _shifted(row: list[int], start: int, length: int) -> list[int]:
    return [0] * start + row + [0] * (length - start - len(row))


def _pad(rows: Sequence[list[int]], device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([_shifted(row, 0, width) for row in rows], dtype=torch.int64, device=device)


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
