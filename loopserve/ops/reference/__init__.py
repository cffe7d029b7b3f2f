"""The operations in PyTorch. A CPU runs these, and the kernels are tested against them."""

from contextlib import AbstractContextManager, nullcontext

from loopserve.ops.reference.attention import attend, plan_attention
from loopserve.ops.reference.layers import (
    add_norm,
    enter,
    exit_gate,
    fold_branch,
    gather_picks,
    join_branch,
    linear,
    project_branch,
    project_qkv,
    rotary,
    swiglu,
)
from loopserve.ops.reference.mamba import mix, plan_runs
from loopserve.ops.reference.penalties import adjust
from loopserve.ops.reference.sampler import sample
from loopserve.ops.reference.slots import advance, copy_skipped, decide, open_rows, receive, send
from loopserve.ops.reference.stages import keep_state, recall, select, start_state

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
    "fold_branch",
    "gather_picks",
    "join_branch",
    "keep_state",
    "linear",
    "mix",
    "open_rows",
    "plan_attention",
    "plan_runs",
    "project_branch",
    "project_qkv",
    "recall",
    "receive",
    "rotary",
    "sample",
    "select",
    "send",
    "start_state",
    "swiglu",
]


def compiling() -> AbstractContextManager[bool]:
    return nullcontext(False)
