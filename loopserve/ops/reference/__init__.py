"""The operations in PyTorch. A CPU runs these, and the kernels are tested against them."""

from contextlib import AbstractContextManager, nullcontext

from loopserve.ops.reference.attention import attend, plan_attention
from loopserve.ops.reference.convolution import plan_history
from loopserve.ops.reference.drafts import accept_tokens
from loopserve.ops.reference.exits import decide_exits
from loopserve.ops.reference.experts import expert_swiglu, project_experts, route_rows
from loopserve.ops.reference.layers import (
    add_norm,
    cap_logits,
    embed,
    exit_signals,
    export_branch,
    gather_logit_rows,
    import_branch,
    linear,
    linears,
    project_branch,
    project_qkv,
    rotary,
    sum_states,
    swiglu,
)
from loopserve.ops.reference.mamba import plan_mamba, run_mamba
from loopserve.ops.reference.mixing import carry_sums, mix_sums
from loopserve.ops.reference.penalties import apply_penalties
from loopserve.ops.reference.readout import read_logits, report_loops
from loopserve.ops.reference.relative import prepare_heads
from loopserve.ops.reference.sampler import sample
from loopserve.ops.reference.slots import apply_commands, copy_skipped, prepare_rows, send_report
from loopserve.ops.reference.stages import load_state, select_rows, start_states, store_state, unless_empty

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


def compiling() -> AbstractContextManager[bool]:
    return nullcontext(False)
