"""Weights that an operation takes together."""

from typing import NamedTuple

from torch import Tensor


class QkvWeights(NamedTuple):
    """From a normed state to Q, K and V, whose rows `weight` stacks."""

    weight: Tensor
    bias: Tensor | None = None  # for Q and K, or for all three
    head_norms: Tensor | None = None  # [Q or K, channel], applied before RoPE
    eps: float = 0.0


class Residual(NamedTuple):
    """How a branch joins the residual stream: `sum_norm(residual + branch_scale * branch_norm(branch))`."""

    branch_norm: Tensor | None = None
    branch_scale: float = 1.0
    sum_norm: Tensor | None = None


class MambaWeights(NamedTuple):
    """A Mamba-2 layer between its two products."""

    taps: Tensor  # [channel, 1, tap], the oldest input's first
    bias: Tensor | None
    step_bias: Tensor  # [head], like the next two
    log_rate: Tensor  # a state decays by exp(-step * exp(log_rate))
    skip: Tensor
    norm: Tensor
    eps: float
    step_limits: tuple[float, float]
