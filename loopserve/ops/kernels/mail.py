"""Messages between host and device. The rings may be pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.kernels.launch import Pointer, Value, card, launch
from loopserve.ops.state import PICK_WORDS


@triton.jit(do_not_specialize=["stride"])
def _receive(ring: Pointer, turn: Pointer, words: Pointer, stride: Value, BLOCK: tl.constexpr) -> None:
    message = ring + tl.load(turn) * stride
    count = tl.load(message, volatile=True)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        address = tl.load(message + 1 + at, at < count, 0, volatile=True)
        tl.store(words + address, tl.load(message + 1 + count + at, at < count, volatile=True), at < count)


def receive(ring: Tensor, turn: Tensor, words: Tensor) -> None:
    programs = min(16, card(words.device).multiprocessors)
    launch(_receive, (programs,), ring, turn, words, ring.stride(0), BLOCK=1024)


@triton.jit(do_not_specialize=["head", "stride", "length"])
def _send(
    outbox: Pointer,
    head: Value,
    ring: Pointer,
    turn: Pointer,
    stride: Value,
    length: Value,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.load(turn)
    size = head + tl.load(outbox) * WORDS
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(ring + index * stride + at, tl.load(outbox + at, at < size), at < size)
    tl.debug_barrier()
    tl.store(turn, (index + 1) % length)


def send(outbox: Tensor, head: int, ring: Tensor, turn: Tensor) -> None:
    launch(_send, (1,), outbox, head, ring, turn, ring.stride(0), len(ring), WORDS=PICK_WORDS, BLOCK=4096, num_warps=8)
