"""The operations on a GPU. They are batch-invariant: the order of each sum depends on its own row alone."""

from loopserve.ops.triton.attention import attend, plan_attention
from loopserve.ops.triton.branch_sums import export_branch, import_branch
from loopserve.ops.triton.convolution import plan_history
from loopserve.ops.triton.drafts import accept_tokens
from loopserve.ops.triton.exits import decide_exits
from loopserve.ops.triton.experts import expert_swiglu, project_experts
from loopserve.ops.triton.gemm import linear, linears, project_branch, project_qkv, swiglu
from loopserve.ops.triton.launch import compiling
from loopserve.ops.triton.mamba import plan_mamba, run_mamba
from loopserve.ops.triton.mixing import carry_sums, mix_sums
from loopserve.ops.triton.penalties import apply_penalties
from loopserve.ops.triton.readout import read_logits, report_loops
from loopserve.ops.triton.relative_heads import prepare_heads
from loopserve.ops.triton.routing import route_rows
from loopserve.ops.triton.rowwise import add_norm, embed, exit_signals, gather_logit_rows, rotary, sum_states
from loopserve.ops.triton.sampler import sample
from loopserve.ops.triton.slots import copy_skipped, prepare_rows
from loopserve.ops.triton.soft_caps import cap_logits
from loopserve.ops.triton.stages import load_state, select_rows, start_states, store_state, unless_empty
from loopserve.ops.triton.transfer import apply_commands, send_report

__all__ = [
    "accept_tokens",
    "add_norm",
    "apply_commands",
    "apply_penalties",
    "attend",
    "cap_logits",
    "carry_sums",
    "compiling",
    "copy_skipped",
    "decide_exits",
    "embed",
    "exit_signals",
    "expert_swiglu",
    "export_branch",
    "gather_logit_rows",
    "import_branch",
    "linear",
    "linears",
    "load_state",
    "mix_sums",
    "plan_attention",
    "plan_history",
    "plan_mamba",
    "prepare_heads",
    "prepare_rows",
    "project_branch",
    "project_experts",
    "project_qkv",
    "read_logits",
    "report_loops",
    "rotary",
    "route_rows",
    "run_mamba",
    "sample",
    "select_rows",
    "send_report",
    "start_states",
    "store_state",
    "sum_states",
    "swiglu",
    "unless_empty",
]
