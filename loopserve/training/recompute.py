"""Activation checkpointing for a step whose result other kernels have already computed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_TENSOR = object()


def recomputed(function: Callable[..., Any], results: Sequence[Tensor], *arguments: object) -> tuple[Tensor, ...]:
    """`results`, with the gradient of `function(*arguments)`, which only the backward pass runs.

    Tensors may be nested in lists, tuples and dataclasses. The backward pass frees them as it does any saved tensor.
    """
    tensors: list[Tensor] = []

    def take(value: object) -> object:
        if isinstance(value, Tensor):
            tensors.append(value)
            return _TENSOR
        return value

    skeleton = _map(take, arguments)

    def call(given: Iterator[Tensor]) -> Any:
        return function(*_map(lambda value: next(given) if value is _TENSOR else value, skeleton))

    outputs: tuple[Tensor, ...] = _Recomputed.apply(call, list(results), *tensors)  # type: ignore[no-untyped-call]
    return outputs


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _map(function, field) for name, field in vars(value).items()})
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_map(function, item) for item in value)
    return function(value)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], results: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        inputs = [saved.detach().requires_grad_(need) for saved, need in zip(ctx.saved_tensors, needs, strict=True)]
        with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            results = ctx.call(iter(inputs))
            pairs = zip([results] if isinstance(results, Tensor) else results, gradients, strict=True)
            used = [(result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad]
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            if not used:
                return (None,) * (2 + len(needs))
            outputs, given = zip(*used, strict=True)
            found = iter(torch.autograd.grad(outputs, wanted, given, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)
