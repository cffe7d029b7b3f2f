"""The operations in Triton. Every sum has one order that depends on its row alone, whatever the batch or the tile."""

from loopserve.ops.kernels.attention import attend, plan_attention
from loopserve.ops.kernels.launch import compiling
from loopserve.ops.kernels.mail import receive, send
from loopserve.ops.kernels.matmul import linear, project_qkv, swiglu
from loopserve.ops.kernels.penalties import adjust
from loopserve.ops.kernels.rowwise import add_norm, enter, exit_gate, gather_picks, rotary
from loopserve.ops.kernels.sampler import sample
from loopserve.ops.kernels.slots import advance, copy_skipped, decide, open_rows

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
