"""What a `TrainableModel` returns."""

from typing import NamedTuple

from torch import Tensor


class Scores(NamedTuple):
    logprobs: Tensor
    """[sample, completion token], in at least float32, and 0 past a completion's end."""
    mask: Tensor
    """True where there is a token."""


class DetailedScores(NamedTuple):
    """A field that was not asked for is None. Values are 0 where their mask is false."""

    logprobs: Tensor
    mask: Tensor
    entropy: Tensor | None = None
    """[sample, token]: the entropy of the distribution that was sampled, in nats, without a gradient."""
    loop_logprobs: Tensor | None = None
    """[sample, token, loop]: the token's log-probability, had it been drawn after that loop."""
    gate_logits: Tensor | None = None
    """[sample, token, loop], in a model with a gate. The sigmoid is the chance to exit there, having come so far."""
    loop_mask: Tensor | None = None
    """True for the loops that ran."""


class Unrolled(NamedTuple):
    logits: Tensor
    """[sample, position, loop, vocabulary]: the next token's logits, if the position exited after that loop."""
    gate_logits: Tensor
    """[sample, position, loop]. The sigmoid is the chance to exit after that loop, having come so far.

    A model without a gate has no entries along the last dimension.
    """
    depths: Tensor
    """[sample, position]: the loop whose KV later positions saw from there on, counted from 1."""
