"""Each operation exists twice: in PyTorch (`reference`, which a CPU runs) and in Triton (`kernels`).

No operation allocates anything that outlives it, and none touches a row past the counts in `Batch.counts`.
"""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from loopserve.ops.state import Batch, ExitRule, Stage
from loopserve.ops.weights import Junction, Mixing, Projection


class Ops(Protocol):
    def compiling(self) -> AbstractContextManager[bool]:
        """If this yields True, operations called inside are compiled, in parallel, and not run."""

    def receive(self, ring: Tensor, turn: Tensor, words: Tensor) -> None:
        """Apply the message `ring[turn]`, which is `n, n addresses, n values`, to `words`."""

    def send(self, outbox: Tensor, head: int, ring: Tensor, turn: Tensor) -> None:
        """Copy the first `head` words of the report and its picks to `ring[turn]`, then advance `turn`."""

    def open_rows(self, batch: Batch) -> None:
        """Fill in the live rows from their slots, enter their grants in the table, and find each row's record."""

    def select(self, batch: Batch, stage: Stage) -> Batch:
        """The batch with only the rows that are due for this stage. It is valid until the next call."""

    def plan_attention(self, batch: Batch) -> Any:
        """Work out, once for all layers, what `attend` needs."""

    def rotary(self, batch: Batch) -> None:
        """Fill `turns` for each row's position."""

    def enter(
        self, batch: Batch, embedding: Tensor, scale: float, norm: Tensor, eps: float, state_norm: Tensor | None = None
    ) -> None:
        """Start `residual` from the scaled embedding at depth 0 and from `hidden` after that, and fill `normed`.

        `state_norm` is applied to `residual` first.
        """

    def project_qkv(self, batch: Batch, projection: Projection, layer: int) -> None:
        """Rotate adjacent channels of Q and K. Q goes to `query`, K and V to the row's record."""

    def attend(self, batch: Batch, plan: Any, layer: int, scale: float) -> None:
        """Causal attention over the records that the table names, into `attended`."""

    def linear(self, batch: Batch, x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
        """`out = x @ weight.T` for the first `count` rows."""

    def swiglu(self, batch: Batch, weight: Tensor) -> None:
        """`inner = silu(gate) * up`, where the rows of `weight` alternate gate and up."""

    def project_branch(self, batch: Batch, x: Tensor, weight: Tensor, following: Tensor | None = None) -> None:
        """`branch = x @ weight.T`, in a form that only the same set's `fold_branch` and `add_norm` can read.

        `following` is a hint: a matrix that will be read soon.
        """

    def fold_branch(self, batch: Batch, out: Tensor) -> None:
        """Put `branch` into `out` as a plain float32 matrix, with the bits that `add_norm` would see."""

    def join_branch(self, batch: Batch, terms: Tensor) -> None:
        """Make `branch` the sum of `terms` [term, row, hidden], added in order. Without any terms it is zero."""

    def add_norm(self, batch: Batch, junction: Junction, norm: Tensor | None, eps: float, closing: bool) -> None:
        """Join `branch` to `residual`. Put that, after `norm`, into `normed`, or into `hidden` if `closing`."""

    def plan_runs(self, batch: Batch) -> Any:
        """Work out, once for all layers, what `mix` needs."""

    def mix(self, batch: Batch, plan: Any, mixing: Mixing, layer: int) -> None:
        """Mamba-2 from `mixer.projected` to `mixer.gated`. A slot's state moves on, and starts anew at position 0."""

    def start_state(self, batch: Batch, spread: float) -> None:
        """Fill `hidden` with a first state and then `residual`.

        The state is normal noise, cut at three deviations, and hashed from `batch.seed` and the position.
        """

    def recall(self, batch: Batch) -> None:
        """Copy `hidden` to `recalled`, and clear `residual`."""

    def keep_state(self, batch: Batch) -> None:
        """Make `residual` the state in `hidden`. `gate` gets the size of the change, relative to the new state's."""

    def exit_gate(self, batch: Batch, weight: Tensor, bias: Tensor) -> None:
        """Fill `gate` from `hidden`, in float32."""

    def decide(self, batch: Batch, rule: ExitRule) -> None:
        """Settle which live rows leave the loop and which end, send the others one loop deeper, and list the picks.

        In a tick with room for guesses every live position is a pick.

        A coda costs about as much as a loop. So rows park until their waiting adds up to a tick of all live rows,
        unless nothing else is in the loop or a scripted row needs the coda anyway.
        """

    def gather_picks(self, batch: Batch, norm: Tensor | None, eps: float, scale: float) -> None:
        """Put the state of each pick, normed and scaled, into `normed`, for the head."""

    def adjust(self, batch: Batch) -> None:
        """Fill `adjusted` for each pick that is about to draw and has a bias or a penalty."""

    def sample(self, batch: Batch) -> None:
        """Draw or score each pick's token, into the report. Raw log-probabilities are those of `logits`."""

    def advance(self, batch: Batch) -> None:
        """Walk each wave from its front, as far as its guesses hold, and drop the rest.

        A token is final if its position has left the loop and all before it are final. The last answer starts the
        next position, if it does not end the sample and the wave has room.
        """

    def copy_skipped(self, batch: Batch) -> None:
        """For the copy layout: fill the records of the loops that a leaving row skips."""
