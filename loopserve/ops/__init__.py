"""Each operation exists twice: in PyTorch (`reference`, which a CPU runs) and in Triton (`kernels`).

No operation allocates anything that outlives it, and none touches a row past the counts in `Batch.counts`.
"""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from loopserve.ops.state import Batch


class Ops(Protocol):
    def compiling(self) -> AbstractContextManager[bool]:
        """If this yields True, operations called inside are compiled, in parallel, and not run."""

    def receive(self, ring: Tensor, turn: Tensor, words: Tensor) -> None:
        """Apply the message `ring[turn]`, which is `n, n addresses, n values`, to `words`."""

    def send(self, outbox: Tensor, head: int, ring: Tensor, turn: Tensor) -> None:
        """Copy the first `head` words of the report and its picks to `ring[turn]`, then advance `turn`."""

    def open_rows(self, batch: Batch) -> None:
        """Fill in the live rows from their slots, enter their grants in the table, and find each row's record."""

    def plan_attention(self, batch: Batch) -> Any:
        """Work out, once for all layers, what `attend` needs."""

    def rotary(self, batch: Batch) -> None:
        """Fill `turns` for each row's position."""

    def enter(self, batch: Batch, embedding: Tensor, norm: Tensor, eps: float) -> None:
        """Start `residual` from the embedding at depth 0 and from `hidden` after that, and fill `normed`."""

    def project_qkv(self, batch: Batch, weight: Tensor, layer: int) -> None:
        """Rotate adjacent channels of Q and K. Q goes to `query`, K and V to the row's record."""

    def attend(self, batch: Batch, plan: Any, layer: int) -> None:
        """Causal attention over the records that the table names, into `attended`."""

    def linear(self, batch: Batch, x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
        """`out = x @ weight.T` for the first `count` rows."""

    def swiglu(self, batch: Batch, weight: Tensor) -> None:
        """`inner = silu(gate) * up`, where the rows of `weight` alternate gate and up."""

    def add_norm(self, batch: Batch, branch_norm: Tensor | None, norm: Tensor, eps: float, closing: bool) -> None:
        """Add `branch`, normed if given a norm, to `residual`. Norm that into `normed`, or `hidden` if `closing`."""

    def exit_gate(self, batch: Batch, weight: Tensor, bias: Tensor) -> None:
        """Fill `gate` from `hidden`, in float32."""

    def decide(self, batch: Batch) -> None:
        """Settle which live rows leave the loop, send the others one loop deeper, and list the picks."""

    def gather_picks(self, batch: Batch) -> None:
        """Put the state of each pick into `normed`, for the head."""

    def adjust(self, batch: Batch) -> None:
        """Fill `adjusted` for each slot that is about to draw and has a bias or a penalty."""

    def sample(self, batch: Batch) -> None:
        """Draw or score each pick's token, into the report. Raw log-probabilities are those of `logits`."""

    def advance(self, batch: Batch) -> None:
        """Move each slot that has drawn a token to its next position, or stop it."""

    def copy_skipped(self, batch: Batch) -> None:
        """For the copy layout: fill the records of the loops that a leaving row skips."""
