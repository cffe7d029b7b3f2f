"""The operations in PyTorch. A CPU runs these, and the kernels are tested against them."""

from contextlib import AbstractContextManager, nullcontext

from loopserve.ops.reference.attention import attend, plan_attention
from loopserve.ops.reference.layers import add_norm, enter, exit_gate, gather_picks, linear, project_qkv, rotary, swiglu
from loopserve.ops.reference.penalties import adjust
from loopserve.ops.reference.sampler import sample
from loopserve.ops.reference.slots import advance, copy_skipped, decide, open_rows, receive, send

__all__ = [
    "add_norm",
    "adjust",
    "advance",
    "attend",
    "compiling",
    "copy_skipped",
    "decide",
    "enter",
    "exit_gate",
    "gather_picks",
    "linear",
    "open_rows",
    "plan_attention",
    "project_qkv",
    "receive",
    "rotary",
    "sample",
    "send",
    "swiglu",
]


def compiling() -> AbstractContextManager[bool]:
    return nullcontext(False)
