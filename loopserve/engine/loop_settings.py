"""Checks and resolves what a request says about loops: how many, the exit rule, a trace and per-loop outputs."""

import numpy as np

from loopserve.engine.loop_outputs import MAX_BYTES, bytes_for_each_loop
from loopserve.engine.protocol import ModelInfo
from loopserve.errors import InvalidRequestError, blaming
from loopserve.planning.plan import ExitRule, Ints, SequenceGroup
from loopserve.planning.shapes import FIXED_LOOPS, NO_EARLY_EXIT, ModelShape
from loopserve.sampling_params import NO_EXIT_THRESHOLDS, SamplingParams
from loopserve.settings.checks import Checker

_check = Checker(InvalidRequestError)


def max_loops(params: SamplingParams, model: ModelInfo) -> int:
    shape, default = model.shape, model.loop_defaults.max_loops
    more = ". The engine's option loop_limit (--loop-limit) allows more" if shape.loop_limit > 1 else ""
    if shape.has_fixed_loops and params.max_loops not in (None, default):
        reason = FIXED_LOOPS.format(shape.num_loops)
        raise InvalidRequestError(f"max_loops ({params.max_loops}) is not possible, because {reason}", "max_loops")
    if (params.max_loops or 0) > shape.loop_limit:
        raise InvalidRequestError(
            f"max_loops ({params.max_loops}) is above the model's number of loops ({shape.loop_limit} at most){more}",
            "max_loops",
        )
    if params.max_loops is None and params.min_loops > default:
        hint = ". Raise max_loops too" if params.min_loops <= shape.loop_limit else more
        bound = "the model's number of loops" if default == shape.num_loops else "the default max_loops"
        raise InvalidRequestError(f"min_loops ({params.min_loops}) is above {bound} ({default}){hint}", "min_loops")
    return params.max_loops or default


def trace(params: SamplingParams, max_loops: int, max_tokens: int, has_open_turn: bool) -> Ints:
    first = 0 if has_open_turn else 1  # a new turn's first token comes from a prompt position
    depths = list(params.exit_trace or ())[first:]
    for index, depth in enumerate(depths, first):
        if not params.min_loops <= depth <= max_loops:
            wanted = f"from min_loops to max_loops ({params.min_loops} to {max_loops})"
            with blaming("exit_trace"):
                raise _check.refuse(f"exit_trace[{index}]", wanted, depth)
    return np.array(depths[: max_tokens - first], np.int32)


def resolve_exit_rule(params: SamplingParams, model: ModelInfo) -> ExitRule:
    """A rule without a threshold is allowed with per-loop outputs, where it chooses the signal that they report."""
    needs_threshold = params.loop_logprobs is None and not params.loop_hidden_states
    name, params.exit_threshold = model.loop_defaults.resolve(params.exit_rule, params.exit_threshold, needs_threshold)
    return ExitRule[name.upper()]


def check_equal_depths(group: SequenceGroup, shape: ModelShape) -> None:
    """In a model without early exit, every depth that a request states must be its `max_loops`."""
    for name, depths in (("exit_trace", group.trace), ("prompt_exit_depths", group.prompt_depths)):
        if not shape.exits_early and depths is not None and ((depths > 0) & (depths < group.max_loops)).any():
            raise InvalidRequestError(f"{name} has a depth below max_loops ({group.max_loops}): {NO_EARLY_EXIT}", name)


def check_output_size(group: SequenceGroup, shape: ModelShape) -> None:
    params, loops = group.params, group.max_loops
    size = params.n * group.max_tokens * loops * bytes_for_each_loop(params, shape.hidden_size)
    if group.reports_loops and size > MAX_BYTES:
        raise InvalidRequestError(
            f"per-loop outputs for {params.n} x {group.max_tokens} tokens of {loops} loops could take "
            f"{size / 2**30:.1f} GiB, and a request may take {MAX_BYTES // 2**30}: lower max_tokens, n or max_loops",
            "max_tokens",
        )


def replay_if_depths_are_known(group: SequenceGroup) -> None:
    """Per-loop outputs need the slot's kept logits, so they are scored a position at a time."""
    params, missing = group.params, len(group.forced) - 1 - len(group.trace)
    threshold, rule = params.exit_threshold, group.exit_rule
    off = NO_EXIT_THRESHOLDS.get(rule.name.lower())
    never_exits = rule == ExitRule.NONE or threshold is None or threshold == off
    if not group.reports_loops and (not missing or never_exits or params.min_loops == group.max_loops):
        group.trace = np.concatenate([group.trace, np.full(missing, group.max_loops, np.int32)])
        group.is_replay = True
