"""Weight matrices in 8 or 4 bits: the formats, and their one layout in memory.

A weight is `(code - zero point) * group scale`, rounded to the model's dtype, times its output's float32 scale. Each
GEMM widens codes in that way just before it multiplies them, so a matrix is never whole in 16 bits.

A *panel* is PANEL outputs, which one warp's tensor core instruction takes together. An *atom* is ATOM inputs of a
panel, in one piece of memory. It starts with lines of one byte for each output. With 8 bits, line `i` has input `i`.
With 4 bits, line `8 * j + i` has input `16 * j + i` in the low half and the input eight further on in the high half.
One transposed load then gives each thread the codes that the instruction wants from it. After the lines come each
output's group scales in turn, each followed by any zero point.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loopserve.checkpoint.quantization import E2M1_VALUES
from loopserve.ops.limits import ATOM, PANEL


class Codes(IntEnum):
    """What the bits of a weight stand for."""

    INT8 = 1
    E4M3 = 2
    E2M1 = 3
    INT4 = 4
    """From 0 to 15. Without zero points, 8 stands for zero."""


class Format(NamedTuple):
    codes: Codes
    group: int = 0
    """The inputs that share a group scale: 16, 32 or ATOM, or 0 for no such scales. Larger groups repeat theirs."""
    has_zero_points: bool = False

    @property
    def bits(self) -> int:
        return 8 if self.codes in (Codes.INT8, Codes.E4M3) else 4

    @property
    def code_bytes(self) -> int:
        """Of an atom."""
        return PANEL * ATOM * self.bits // 8

    def scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of group scales and zero points, in a model of `dtype`."""
        return torch.float8_e4m3fn if self.codes == Codes.E2M1 else dtype

    def atom_bytes(self, dtype: torch.dtype) -> int:
        scales = ATOM // self.group * (1 + self.has_zero_points) if self.group else 0
        return self.code_bytes + PANEL * scales * self.scale_dtype(dtype).itemsize


INT8, MXFP8, NVFP4 = Format(Codes.INT8), Format(Codes.E4M3, 32), Format(Codes.E2M1, 16)


@dataclass(frozen=True)
class PackedMatrix:
    format: Format
    panels: Tensor  # [panel, atom, byte]
    scales: Tensor  # [output], float32
    inputs: int
    dtype: torch.dtype  # the model's

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), self.inputs

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes + self.scales.nbytes

    def store(
        self,
        outputs: Tensor,
        codes: Tensor,
        scales: Tensor,
        group_scales: Tensor | None = None,
        zero_points: Tensor | None = None,
    ) -> None:
        """Write these outputs. `codes` has a byte for each input, and the last two a number for each group.

        Group scales of E2M1 codes must not be negative.
        """
        lines, groups = self._lines(), self._groups()
        at = outputs // PANEL, outputs % PANEL
        codes = functional.pad(codes.view(torch.uint8), (0, -self.inputs % ATOM))
        if self.format.bits == 4:
            low, high = torch.unflatten(codes, 1, (-1, 2, 8)).unbind(2)
            codes = low | high << 4
        lines[at] = codes.reshape(len(outputs), *lines.shape[2:])
        if group_scales is not None:
            group_scales = group_scales.float()
            if self.format.codes == Codes.E4M3:  # the kernels need them to be at most 1, and float16 near to that
                largest = group_scales.amax(1).clamp_min(torch.finfo().tiny)
                group_scales, scales = group_scales / largest[:, None], scales * largest
            pairs = torch.stack([group_scales] if zero_points is None else [group_scales, zero_points.float()], 2)
            pairs = functional.pad(pairs, (0, 0, 0, lines.shape[2] * ATOM // self.format.group - pairs.shape[1]))
            stored = pairs.to(self.format.scale_dtype(self.dtype)).view(torch.uint8)
            groups[at] = stored.reshape(len(outputs), *groups.shape[2:])
        self.scales[outputs] = scales

    def widen(self, start: int, stop: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights of the outputs from `start` to `stop - 1`."""
        scales, panels, stored = self.scales[start:stop, None], slice(start // PANEL, -(-stop // PANEL)), self.format
        lines = self._lines()[panels]
        if stored.bits == 4:
            lines = torch.unflatten(lines, 3, (-1, 8))
            lines = torch.stack([lines & 15, lines >> 4], 4).flatten(3)
        if stored.codes == Codes.E2M1:
            values = _e2m1_values(lines.device)[lines.int()]
        else:
            kind = {Codes.INT8: torch.int8, Codes.E4M3: torch.float8_e4m3fn, Codes.INT4: torch.uint8}[stored.codes]
            values = lines.view(kind).to(torch.float32, memory_format=torch.contiguous_format)
        if stored.group:
            groups = self._groups()[panels].contiguous().view(stored.scale_dtype(self.dtype)).float()
            groups = torch.unflatten(groups, 3, (ATOM // stored.group, -1))
            values = torch.unflatten(values, 3, (-1, stored.group))
            if stored.codes == Codes.INT4:
                values -= groups[..., 1:] if stored.has_zero_points else 8
            values = values.mul_(groups[..., :1]).to(self.dtype)
        rows = values.flatten(2).flatten(0, 1)[start % PANEL :][: len(scales), : self.inputs]
        return rows.to(dtype).mul_(scales)

    def _lines(self) -> Tensor:
        """[panel, output, atom, line]"""
        return torch.unflatten(self.panels[..., : self.format.code_bytes], 2, (-1, PANEL)).permute(0, 3, 1, 2)

    def _groups(self) -> Tensor:
        """[panel, output, atom, byte]"""
        after = self.panels[..., self.format.code_bytes :]
        return torch.unflatten(after, 2, (PANEL, after.shape[2] // PANEL)).transpose(1, 2)


def stored_data(matrix: Tensor | PackedMatrix) -> Tensor:
    """What a GEMM reads of a matrix, apart from any scales of its outputs."""
    return matrix.panels if isinstance(matrix, PackedMatrix) else matrix


def panel_shape(stored: Format, outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int, int]:
    return -(-outputs // PANEL), -(-inputs // ATOM), stored.atom_bytes(dtype)


@cache
def _e2m1_values(device: torch.device) -> Tensor:
    return torch.tensor(E2M1_VALUES, device=device)
