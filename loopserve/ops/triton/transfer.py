"""Messages between host and device. The rings may be pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.limits import RESULT_WORDS
from loopserve.ops.triton.launch import Pointer, Value, launch


@triton.jit(do_not_specialize=["stride"])
def _apply_commands(ring: Pointer, turn: Pointer, words: Pointer, stride: Value, BLOCK: tl.constexpr) -> None:
    message, lane = ring + tl.load(turn) * stride, tl.arange(0, 256)
    # One thread reads the count. Reads of one host address are serialised, at about a microsecond for each warp.
    count = tl.sum(tl.load(message + lane, lane == 0, 0, volatile=True))
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        address = tl.load(message + 1 + at, at < count, 0, volatile=True)
        tl.store(words + address, tl.load(message + 1 + count + at, at < count, volatile=True), at < count)


def apply_commands(ring: Tensor, turn: Tensor, words: Tensor) -> None:
    launch(_apply_commands, (1,), ring, turn, words, ring.stride(0), BLOCK=4096, num_warps=8)


@triton.jit(do_not_specialize=["header", "stride", "length"])
def _send_report(
    report: Pointer,
    header: Value,
    ring: Pointer,
    turn: Pointer,
    stride: Value,
    length: Value,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.load(turn)
    size = header + tl.load(report) * WORDS + tl.load(report + 1)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(ring + index * stride + at, tl.load(report + at, at < size), at < size)
    tl.debug_barrier()
    tl.store(turn, (index + 1) % length)


def send_report(report: Tensor, header: int, ring: Tensor, turn: Tensor) -> None:
    launch(
        _send_report,
        (1,),
        report,
        header,
        ring,
        turn,
        ring.stride(0),
        len(ring),
        WORDS=RESULT_WORDS,
        BLOCK=4096,
        num_warps=8,
    )
