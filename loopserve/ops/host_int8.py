"""Int8 matrices in a CPU's memory, laid out for the one kernel of PyTorch that multiplies them by float32 quickly.

That kernel adds up chosen lines of an 8-bit table, each times a factor. With a line for each input, and the
activations as factors, the sums are the outputs. Each is taken in order, so a row's bits do not depend on the batch.
"""

import torch
from torch import Tensor

from loopserve.ops.packed import PackedMatrix

HAS_KERNEL = hasattr(torch.ops.quantized, "embedding_bag_byte_rowwise_offsets")
_WIDTH = 192  # outputs of a panel, whose sums stay in registers. Threads divide the panels among them.
_OFFSET = 128  # the table's bytes are unsigned
_LINE_END = torch.tensor([1, -_OFFSET], dtype=torch.float32, device="cpu").view(torch.uint8)  # a scale and a bias
_ROWS_AT_ONCE = 32  # since the kernel takes a copy of the activations for each panel


class HostInt8Matrix(PackedMatrix):
    """`panels` is [panel, input, byte]: a byte for each output, and then the line's end."""

    @staticmethod
    def panel_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
        return -(-outputs // _WIDTH), inputs, _WIDTH + len(_LINE_END)

    def store(
        self,
        outputs: Tensor,
        codes: Tensor,
        scales: Tensor,
        group_scales: Tensor | None = None,
        zero_points: Tensor | None = None,
    ) -> None:
        panels = outputs // _WIDTH
        self.panels[panels, :, outputs % _WIDTH] = codes.view(torch.uint8) ^ _OFFSET
        self.panels[panels.unique(), :, _WIDTH:] = _LINE_END
        self.panels[-1, :, len(self.scales) % _WIDTH or _WIDTH : _WIDTH] = _OFFSET  # zeros after the last output
        self.scales[outputs] = scales

    def widen(self, start: int, stop: int, dtype: torch.dtype = torch.float32) -> Tensor:
        panels, scales = self._covering(start, stop)
        codes = panels[..., :_WIDTH].mT.flatten(0, 1)[start % _WIDTH :][: len(scales)]
        return codes.to(dtype).sub_(_OFFSET).mul_(scales[:, None])

    def project(self, x: Tensor, start: int, stop: int) -> Tensor:
        """`x @ self.widen(start, stop).T`, in float32."""
        panels, scales = self._covering(start, stop)
        if len(x) > _ROWS_AT_ONCE:
            return torch.cat([self.project(rows, start, stop) for rows in x.split(_ROWS_AT_ONCE)])
        table, shape = panels.flatten(0, 1), (len(panels), *x.shape)
        lines = torch.arange(len(table), dtype=torch.int32, device="cpu").view(len(panels), 1, -1).expand(shape)
        firsts = torch.arange(0, lines.numel(), self.inputs, dtype=torch.int32, device="cpu")
        sums: Tensor = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            table, lines.flatten(), firsts, per_sample_weights=x.float().expand(shape).flatten()
        )
        by_row = sums.view(len(panels), len(x), _WIDTH).transpose(0, 1).flatten(1)
        return by_row.narrow(1, start % _WIDTH, len(scales)) * scales

    def _covering(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The panels that hold these outputs, and the outputs' scales."""
        return self.panels[start // _WIDTH : -(-stop // _WIDTH)], self.scales[start:stop]
