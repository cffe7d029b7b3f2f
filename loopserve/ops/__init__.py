"""The operations of a tick. Each exists twice: in PyTorch (`reference`) for a CPU, and in `triton` for a GPU.

On Hopper, `triton` hands the kernels that read most bytes to `cuda`. No operation allocates anything that
outlives it, and none touches a row past the counts in `DeviceState.counts`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from loopserve.ops.packed import PackedMatrix
from loopserve.ops.state import DeviceState, Phase

Matrix: TypeAlias = Tensor | PackedMatrix  # [output, input]


class QkvWeights(NamedTuple):
    """From a normed state to Q, any gate, K and V, whose rows `weight` stacks."""

    weight: Matrix
    bias: Tensor | None = None  # for Q and K, or for all three
    head_norms: Tensor | None = None  # [Q or K, channel], applied before RoPE
    eps: float = 0.0
    gains: Tensor | None = None  # with `head_norms`: Q after RoPE, and the gate, are times `(gain_scale * gains) ** 2`
    gain_scale: float = 1.0
    following: Matrix | None = None  # the branch's last GEMM's, which may be prefetched


class Residual(NamedTuple):
    """How a branch joins the residual stream: `sum_norm(residual + branch_scale * branch_norm(branch + bias))`."""

    branch_norm: Tensor | None = None
    branch_scale: float = 1.0
    sum_norm: Tensor | None = None
    bias: Tensor | None = None  # of the branch's last GEMM, added here so that several ranks add it once
    rates: Tensor | None = None  # the stream then moves `abs(branch_scale * rates)` of the way to the branch instead
    branch_eps: float | None = None  # of `branch_norm`, if not the other norms'


class MambaWeights(NamedTuple):
    """A Mamba-2 layer between its two GEMMs."""

    taps: Tensor  # [channel, 1, tap], the oldest input's first
    bias: Tensor | None
    step_bias: Tensor  # [head], like the next two
    log_rate: Tensor  # a state decays by exp(-step * exp(log_rate))
    skip: Tensor
    norm: Tensor
    eps: float
    step_limits: tuple[float, float]


class SoftCaps(NamedTuple):
    """Bounds on the two linear factors of a SwiGLU. A factor `x` becomes `cap * tanh(x / cap)`."""

    gate: float
    up: float


@dataclass(frozen=True)
class Convolution:
    """A short causal convolution of each channel, with a skip: `scale * (x + sum(taps * latest inputs))`.

    Its inputs are rounded to the model's dtype, in which the history keeps them.
    """

    taps: Tensor  # [tap, channel] in float32, the oldest input's first
    scale: float
    layer: int  # among those that share an entry of the history
    layer_size: int
    start: int  # of its channels within the layer's

    def history(self, state: DeviceState) -> Tensor:
        """[entry, channel]"""
        return state.conv.entries.flatten(0, 2).narrow(1, self.layer * self.layer_size + self.start, self.taps.shape[1])


class Join(NamedTuple):
    """How a branch's output, after a convolution, joins the open sum of its block of layers."""

    convolution: Convolution | None  # None takes `residual` as the sum, in place of any branch
    side: int = 0  # the one of `mixing.open_sums` that gets the new sum. The other has the old one.
    opens: bool = True  # whether there is no old one
    closes: bool = False  # whether the sum is then complete, and goes to `mixing.closed_sums`


class MessageGates(NamedTuple):
    """From the second loop on, an input `x` becomes `(1 - forget) * x + gain * message`.

    A message is a mix of the previous loop's sums. Both factors are the tanh of a low-rank projection of the two.
    """

    queries: Tensor  # [input, channel], in float32
    sums: int  # how many the state has
    down: Tensor  # [input, rank, 2 * channel], from the normed input and the normed message
    forget: Tensor  # [input, channel, rank] in float32, like the next
    gain: Tensor


class Mix(NamedTuple):
    """A branch's inputs, one or three. Each is a mean of normed sums, weighted by the softmax of a query's scores.

    The sums are some that the position carries in `hidden`, those that the stage has closed, and the open one.
    """

    carried: tuple[int, int]  # the first of the sums in `hidden`, and their number
    closed: int  # before the `Join` that comes with this
    queries: Tensor | None  # [1 or input, channel], in float32. None takes the open sum as it is.
    norms: Tensor  # [1 or input, channel], applied last
    gates: MessageGates | None = None

    @property
    def inputs(self) -> int:
        return max(len(part) for part in (self.queries, self.norms, self.gates and self.gates.down) if part is not None)


class LogScaling(NamedTuple):
    """A factor of `1 + rate * log((position + 1) / start)`, where that is above 1."""

    start: int
    rate: float


class HeadWeights(NamedTuple):
    """Attention with a relative bias, between its projections and its scores."""

    key_convolution: Convolution
    value_convolution: Convolution
    query_gains: Tensor  # [head, channel]
    profile_gains: Tensor  # [head, profile]
    profiles: Tensor  # [profile, distance]
    longest_head: float  # the length to which a head of Q or K is clipped
    longest_weights: float  # and the length to which a head's weights for the profiles are
    eps: float  # of the norm of V
    log_scaling: LogScaling | None  # of Q and of the bias


class Ops(Protocol):
    def compiling(self) -> AbstractContextManager[bool]:
        """If this yields True, operations called inside are compiled, in parallel, and not run."""

    def apply_commands(self, ring: Tensor, turn: Tensor, words: Tensor) -> None:
        """Apply the message `ring[turn]`, which is `n, n addresses, n values`, to `words`."""

    def send_report(self, report: Tensor, header: int, ring: Tensor, turn: Tensor) -> None:
        """Copy the report's `header` words and all its entries to `ring[turn]`, then advance `turn`."""

    def prepare_rows(self, state: DeviceState) -> None:
        """Give out the decode rows, enter their new records in the page table, and find each row's record.

        In a draft window, positions past the slot's `draft_pass` always run. Those at it wait until they are a
        `block`, or until no later one can run. Of those before it, the deepest run: the first is needed, and the others
        are optional. A position that has exited needs a row if none before it waits.

        Needed rows are given out in the order of the slots, and then optional ones. A slot that gets fewer than it
        wants runs its earliest positions. Doing this twice changes nothing, which the other ranks rely on.
        """

    def select_rows(self, state: DeviceState, phase: Phase) -> DeviceState:
        """The state with only the rows that are due for this phase. It is valid until the next call."""

    def unless_empty(self, state: DeviceState) -> AbstractContextManager[None]:
        """A graph may skip the operations that are called inside, in a tick in which this state has no rows."""

    def plan_attention(self, state: DeviceState) -> Any:
        """Work out, once for all layers with the same window, the metadata that `project_qkv` and `attend` need."""

    def rotary(self, state: DeviceState) -> None:
        """Fill `cos_sin` for each row's position."""

    def embed(
        self,
        state: DeviceState,
        embedding: Tensor,
        scale: float,
        norm: Tensor | None,
        eps: float,
        state_norm: Tensor | None = None,
    ) -> None:
        """Start `residual` from the scaled embedding at depth 0 and from `hidden` after that, and fill `normed`.

        `state_norm` is applied to `residual` first. In a looped model without a coda, `loop_input` gets a copy.
        """

    def project_qkv(self, state: DeviceState, projection: QkvWeights, layer: int) -> None:
        """The QKV GEMM, with RoPE on adjacent channels. Q goes to `query`, and K and V to the row's record.

        In an int8 pool, each head of K and of V is scaled so that its largest channel is 127.
        """

    def attend(self, state: DeviceState, plan: Any, layer: int, scale: float, extent: int = 0) -> None:
        """Attention over the records that the page table names, times the sigmoid of any gate, into `attended`.

        It is causal, and within `attention_window`. With `prefix_lm`, a prompt row sees its whole prompt.

        With an `extent`, scores at distances below it get `relative.bias`. Each query then also has its score in
        `relative.sinks`, whose value is zero.
        """

    def linear(
        self, state: DeviceState, x: Tensor, weight: Matrix, out: Tensor, count: Tensor, gains: Tensor | None = None
    ) -> None:
        """`out = x @ weight.T * gains` for the first `count` rows."""

    def linears(self, state: DeviceState, products: Sequence[tuple[Tensor, Matrix, Tensor]]) -> None:
        """`linear` of all rows for each `(x, weight, out)`. None reads another's `out`, so they may run at once."""

    def swiglu(
        self, state: DeviceState, weight: Matrix, bias: Tensor | None = None, gains: Tensor | None = None
    ) -> None:
        """`inner = silu(gate) * up`, where the rows of `weight`, `gains` and `bias` alternate gate and up."""

    def project_branch(self, state: DeviceState, x: Tensor, weight: Matrix, following: Matrix | None = None) -> None:
        """`branch = x @ weight.T`, maybe as split-K partial sums, which `export_branch` and `add_norm` can read.

        If the state `has_plain_residual`, this may add the branch to `residual` itself. `add_norm` then leaves out the
        addition, and `branch` is unused.

        `following` is a matrix that will be read soon, and may be prefetched.
        """

    def route_rows(self, state: DeviceState, router: Tensor, bias: Tensor | None) -> None:
        """Choose each row's experts, and sort the rows by expert. A score is `sigmoid(normed @ router.T)`, in float32.

        A row chooses the experts with the highest `score + bias`, the lowest index first among equals. NaN comes last.
        """

    def expert_swiglu(self, state: DeviceState, weight: Matrix, caps: SoftCaps | None) -> None:
        """`swiglu` for each sorted row, from `normed` to `experts.inner`. `weight` stacks the experts' matrices."""

    def project_experts(self, state: DeviceState, weight: Matrix, scale: float) -> None:
        """`project_branch` from `experts.inner`. A row's outputs are weighted by its scores, which sum to `scale`."""

    def export_branch(self, state: DeviceState, out: Tensor) -> None:
        """Put `branch` into `out` as a plain float32 matrix, with the bits that `add_norm` would see."""

    def import_branch(self, state: DeviceState, terms: Tensor) -> None:
        """Make `branch` the sum of `terms` [term, row, hidden], added in order. Without any terms it is zero."""

    def add_norm(
        self,
        state: DeviceState,
        rule: Residual,
        norm: Tensor | None,
        eps: float,
        to_hidden: bool,
        following: Matrix | None = None,
    ) -> None:
        """Add `branch` to `residual`. Put the sum, after `norm`, into `normed`, or into `hidden` if `to_hidden`.

        `following` is the matrix that is read next, and may be prefetched.
        """

    def plan_mamba(self, state: DeviceState) -> Any:
        """Work out, once for all layers, the metadata that `run_mamba` needs."""

    def run_mamba(self, state: DeviceState, plan: Any, weights: MambaWeights, layer: int) -> None:
        """Mamba-2 from `mamba.projected` to `mamba.gated`. A slot's state moves on, and starts anew at position 0."""

    def plan_history(self, state: DeviceState) -> None:
        """Find, once for all convolutions, where each row reads the positions before it and keeps its own input.

        An entry that one row reads and another overwrites is first copied to a spare one.
        """

    def mix_sums(self, state: DeviceState, join: Join | None, mix: Mix, eps: float, to_output: bool) -> None:
        """Do any `join`, and then put the first input into `normed` and the others into `mixing.inputs`.

        With `to_output`, the one input goes to `coda_output` instead, at the row's place in the tick.
        """

    def carry_sums(self, state: DeviceState, join: Join, closed: int, first: int) -> None:
        """Do a stage's last `join`. From sum `first` on, `hidden` gets that sum, normed, and then the closed ones."""

    def prepare_heads(self, state: DeviceState, keys: Tensor, values: Tensor, weights: HeadWeights, layer: int) -> None:
        """Fill `query` and `relative.bias` from `relative.query_side`, and put K and V into the row's record.

        Any columns after K in `keys`, and after V in `values`, are [KV head, lag]: a token's addition to the taps.
        """

    def cap_logits(self, state: DeviceState, cap: float) -> None:
        """Each logit `x` becomes `cap * tanh(x / cap)`."""

    def load_state(self, state: DeviceState) -> None:
        """Copy `hidden` to `adapter_input`, and clear `residual`."""

    def start_states(
        self, state: DeviceState, norm: Tensor | None, eps: float, spread: float | None, second: Tensor | None
    ) -> None:
        """For rows at depth 0, fill both states in `hidden` with `residual` after `norm`, or the second with `second`.

        With a `spread`, the first is normal noise, cut at three deviations and hashed from the seed and the position.
        """

    def sum_states(self, state: DeviceState, state_norm: Tensor | None, norm: Tensor | None, eps: float) -> None:
        """Start `residual` from the sum of the two states in `hidden`, after `state_norm`, and fill `normed`."""

    def store_state(self, state: DeviceState, norm: Tensor | None, eps: float, step: float) -> None:
        """Move the state in `hidden` this share of the way to `residual` after `norm`.

        It starts from `loop_input` if there is one. Otherwise `change` gets the move's size over the new state's.
        """

    def exit_signals(self, state: DeviceState, weight: Tensor | None, bias: Tensor | None) -> None:
        """From `hidden`, in float32: fill `gate` if there is a `weight`, and `change` if there is a `loop_input`."""

    def decide_exits(self, state: DeviceState) -> None:
        """Decide which decode rows exit, send the others one loop deeper, and list the rows that need logits.

        Every row of a slot that `predicts` needs logits. So does a row that is read out, which `read_logits` decides.

        A constrained row that has exited waits until its mask has come.

        A coda costs about as much as a loop, so rows that have exited wait and it runs on several at once. It runs
        when their waiting adds up to a tick of all decode rows, or when a prefill row or a draft needs it anyway.
        """

    def gather_logit_rows(self, state: DeviceState, norm: Tensor | None, eps: float, scale: float) -> None:
        """Put the hidden state of each row that needs logits, normed and scaled, into `normed`, for the head."""

    def read_logits(self, state: DeviceState) -> None:
        """For the rows that are read out: fill `signal`, keep logits that are needed later, and decide exits."""

    def report_loops(self, state: DeviceState) -> None:
        """After sampling, add an entry to the report for each row that gives per-loop outputs, in any order.

        A row that has waited for its mask gives its last loop's entry again, now with the token.
        """

    def apply_penalties(self, state: DeviceState) -> None:
        """Fill `penalised_logits` for each row that is about to draw a token and has a bias, a penalty or a mask.

        Tokens that are not allowed, by `allowed_tokens` or by `masks`, get -inf. So do stop tokens before `min_tokens`.
        """

    def sample(self, state: DeviceState) -> None:
        """Draw or score each logit row's token, into the report. Raw log-probabilities are those of `logits`.

        A forced token takes the place of the drawn one. If no token is allowed, one is drawn from `logits`.
        """

    def accept_tokens(self, state: DeviceState) -> None:
        """Verify each draft window, give its final tokens, and start its next positions.

        A prediction counts from the slot's `draft_pass` on, and after an exit. One that is out of turn counts only if
        the slot `predicts`, since otherwise the codas before it have not run. All positions behind the first one that
        differs from the next token are rejected. A token is final if it and all before it have been drawn.

        Positions that have not run are started anew. The last prediction starts one, and up to `copies` more follow it,
        on the tokens of a scored text, a grammar or the context. A stop token, the length and the window limit them.

        Attention multiplies the values of a block's later positions by zero, which does not hide a NaN. So a position
        whose logits are not finite runs once more, alone, before that is reported.
        """

    def copy_skipped(self, state: DeviceState) -> None:
        """For the copy layout: fill the records of the loops that an exiting row skips."""
