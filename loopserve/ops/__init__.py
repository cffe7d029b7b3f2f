"""Each operation exists twice: in PyTorch (`reference`, which a CPU runs) and in Triton (`kernels`).

No operation allocates anything that outlives it, and none touches a row past the counts in `DeviceState.counts`.
"""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from loopserve.ops.state import DeviceState, ExitRule, Stage
from loopserve.ops.weights import MambaWeights, QkvWeights, Residual


class Ops(Protocol):
    def compiling(self) -> AbstractContextManager[bool]:
        """If this yields True, operations called inside are compiled, in parallel, and not run."""

    def apply_commands(self, ring: Tensor, turn: Tensor, words: Tensor) -> None:
        """Apply the message `ring[turn]`, which is `n, n addresses, n values`, to `words`."""

    def send_report(self, outbox: Tensor, head: int, ring: Tensor, turn: Tensor) -> None:
        """Copy the first `head` words of the report and its picks to `ring[turn]`, then advance `turn`."""

    def prepare_rows(self, state: DeviceState) -> None:
        """Fill in the live rows from their slots, enter their grants in the table, and find each row's record."""

    def select_stage(self, state: DeviceState, stage: Stage) -> DeviceState:
        """The batch with only the rows that are due for this stage. It is valid until the next call."""

    def plan_attention(self, state: DeviceState) -> Any:
        """Work out, once for all layers, what `attend` needs."""

    def rotary(self, state: DeviceState) -> None:
        """Fill `cos_sin` for each row's position."""

    def embed(
        self,
        state: DeviceState,
        embedding: Tensor,
        scale: float,
        norm: Tensor,
        eps: float,
        state_norm: Tensor | None = None,
    ) -> None:
        """Start `residual` from the scaled embedding at depth 0 and from `hidden` after that, and fill `normed`.

        `state_norm` is applied to `residual` first.
        """

    def project_qkv(self, state: DeviceState, projection: QkvWeights, layer: int) -> None:
        """Rotate adjacent channels of Q and K. Q goes to `query`, K and V to the row's record."""

    def attend(self, state: DeviceState, plan: Any, layer: int, scale: float) -> None:
        """Causal attention over the records that the table names, into `attended`."""

    def linear(self, state: DeviceState, x: Tensor, weight: Tensor, out: Tensor, count: Tensor) -> None:
        """`out = x @ weight.T` for the first `count` rows."""

    def swiglu(self, state: DeviceState, weight: Tensor) -> None:
        """`inner = silu(gate) * up`, where the rows of `weight` alternate gate and up."""

    def project_branch(self, state: DeviceState, x: Tensor, weight: Tensor, following: Tensor | None = None) -> None:
        """`branch = x @ weight.T`, in a form that only the same set's `export_branch` and `add_norm` can read.

        `following` is a hint: a matrix that will be read soon.
        """

    def export_branch(self, state: DeviceState, out: Tensor) -> None:
        """Put `branch` into `out` as a plain float32 matrix, with the bits that `add_norm` would see."""

    def import_branch(self, state: DeviceState, terms: Tensor) -> None:
        """Make `branch` the sum of `terms` [term, row, hidden], added in order. Without any terms it is zero."""

    def add_norm(
        self, state: DeviceState, residual_rule: Residual, norm: Tensor | None, eps: float, closing: bool
    ) -> None:
        """Join `branch` to `residual`. Put that, after `norm`, into `normed`, or into `hidden` if `closing`."""

    def plan_mamba(self, state: DeviceState) -> Any:
        """Work out, once for all layers, what `run_mamba` needs."""

    def run_mamba(self, state: DeviceState, plan: Any, weights: MambaWeights, layer: int) -> None:
        """Mamba-2 from `mamba.projected` to `mamba.gated`. A slot's state moves on, and starts anew at position 0."""

    def init_state(self, state: DeviceState, spread: float) -> None:
        """Fill `hidden` with a first state and then `residual`.

        The state is normal noise, cut at three deviations, and hashed from `state.seed` and the position.
        """

    def load_state(self, state: DeviceState) -> None:
        """Copy `hidden` to `adapter_input`, and clear `residual`."""

    def store_state(self, state: DeviceState) -> None:
        """Make `residual` the state in `hidden`. `gate` gets the size of the change, relative to the new state's."""

    def exit_gate(self, state: DeviceState, weight: Tensor, bias: Tensor) -> None:
        """Fill `gate` from `hidden`, in float32."""

    def decide_exits(self, state: DeviceState, rule: ExitRule) -> None:
        """Settle which live rows leave the loop and which end, send the others one loop deeper, and list the picks.

        In a tick with room for guesses every live position is a pick.

        A coda costs about as much as a loop. So rows park until their waiting adds up to a tick of all live rows,
        unless nothing else is in the loop or a scripted row needs the coda anyway.
        """

    def gather_logit_rows(self, state: DeviceState, norm: Tensor | None, eps: float, scale: float) -> None:
        """Put the state of each pick, normed and scaled, into `normed`, for the head."""

    def apply_penalties(self, state: DeviceState) -> None:
        """Fill `adjusted` for each pick that is about to draw and has a bias or a penalty."""

    def sample(self, state: DeviceState) -> None:
        """Draw or score each pick's token, into the report. Raw log-probabilities are those of `logits`."""

    def accept_tokens(self, state: DeviceState) -> None:
        """Walk each wave from its front, as far as its guesses hold, and drop the rest.

        A token is final if its position has left the loop and all before it are final. The last answer starts the
        next position, if it does not end the sample and the wave has room.
        """

    def copy_skipped(self, state: DeviceState) -> None:
        """For the copy layout: fill the records of the loops that a leaving row skips."""
