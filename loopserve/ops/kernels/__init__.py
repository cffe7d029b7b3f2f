"""The operations on a GPU. Every sum has one order that depends on its row alone, whatever the batch or the tile."""

from loopserve.ops.kernels.attention import attend, plan_attention
from loopserve.ops.kernels.branch_sums import fold_branch, join_branch
from loopserve.ops.kernels.launch import compiling
from loopserve.ops.kernels.mail import receive, send
from loopserve.ops.kernels.mamba import mix, plan_runs
from loopserve.ops.kernels.matmul import linear, project_branch, project_qkv, swiglu
from loopserve.ops.kernels.penalties import adjust
from loopserve.ops.kernels.rowwise import add_norm, enter, exit_gate, gather_picks, rotary
from loopserve.ops.kernels.sampler import sample
from loopserve.ops.kernels.slots import copy_skipped, decide, open_rows
from loopserve.ops.kernels.stages import keep_state, recall, select, start_state
from loopserve.ops.kernels.waves import advance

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
