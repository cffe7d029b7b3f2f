"""The memory-bound operations of a layer, with gradients: in PyTorch in `reference`, and fused in `triton`."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Layout(NamedTuple):
    """Indices among a batch's positions, the rows that run one loop, and the places in attention's padded input.

    A position of a shared prompt has its KV in several places, and its query in one.
    """

    row_positions: Tensor
    row_places: Tensor  # where each row's query goes
    position_rows: Tensor  # -1 for a position that does not run
    place_rows: Tensor  # the row whose query is in each place, or -1
    place_positions: Tensor  # the position whose KV is in each place
    copies: Tensor  # the places, sorted by that position
    copy_starts: Tensor  # [position + 1]: where each position's places start in `copies`


class LayerOps(Protocol):
    def pre_norm(self, stream: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The stream, and its RMS norm in the weight's dtype.

        The residual connection goes on from the returned stream, so that one kernel can add the two gradients.
        """

    def add_normed(self, stream: Tensor, branch: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
        """The stream plus `scale` times the branch's RMS norm."""

    def swiglu(self, both: Tensor) -> Tensor:
        """The columns of gate and up alternate."""

    def pad_heads(
        self, heads: Tensor, earlier: Tensor | None, cos_sin: Tensor, layout: Layout, kv_heads: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Applies RoPE, and returns Q, K and V as [place, head, channel], and every position's latest KV.

        `heads` is [row, head of Q then K then V, channel], and `cos_sin` is complex, as [position, pair of channels].
        A position that does not run keeps its `earlier` KV, which is [position, K or V, head, channel].
        """

    def unpad(self, attended: Tensor, layout: Layout) -> Tensor:
        """From [place, channel] to [row, channel]."""
