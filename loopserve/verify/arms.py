"""The ways of running the cases. To add one, add an entry to `ARMS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loopserve.ops.limits import MIN_SPAN
from loopserve.verify import evidence
from loopserve.verify.cases import Case
from loopserve.verify.evidence import Evidence

MOST_SAMPLES = 128


class Facts(NamedTuple):
    """The properties of the model and the device that decide whether an arm applies."""

    has_graphs: bool
    loops: int
    exits_early: bool
    has_exit_rule: bool
    shares_prefixes: bool
    has_text: bool
    has_constraints: bool
    longest_prompt: int
    can_speculate: bool
    prefix_lm: bool = False


class Need(NamedTuple):
    met: Callable[[Facts], bool]
    reason_to_skip: str


@dataclass(frozen=True)
class Arm:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """Overrides of `EngineConfig`. Arms with the same resulting config share one engine."""
    concurrency: int = 32
    takes: Callable[[Case], object] = lambda case: True
    shows: Evidence | None = None
    needs: Need | None = None
    cache: str | None = None
    """"cold" or "warm" lets requests share prefixes. With None each has a different cache salt, so none are shared."""
    cancels: bool = False
    updates_weights: bool = False
    """Writes a weight again with the same values every few steps, so that all KV is rebuilt."""
    small_pool: bool = False
    """Makes the KV pool just large enough for the largest built-in request."""
    speculates: bool = False
    """If the engine speculates, forces drafts in all kinds of blocks, whether or not they save time."""
    compares_states: bool = False
    """Also compare the state after every loop with the reference engine's. Needs synchronous scheduling."""
    has_episodes: bool = False
    """Runs the turns of episodes in place of the other cases. A warm cache then holds the first turns' outputs."""


_GPU = Need(lambda facts: facts.has_graphs, "it makes no difference on a CPU")
_LOOPS = Need(lambda facts: facts.loops > 1 and facts.exits_early, "the model has one loop, or no early exit")
_GATE = Need(lambda facts: facts.loops > 1 and facts.has_exit_rule, "the model has one loop, or no exit rule")
_ROOM_TO_DELAY = Need(lambda facts: facts.loops > 2 and facts.has_exit_rule, "no exit rule has three loops to act in")
_SHARING = Need(lambda facts: facts.shares_prefixes, "the model cannot share prefixes")
_CAUSAL = Need(lambda facts: not facts.prefix_lm, "the model's prompts attend both ways")
_KEPT_TURNS = Need(lambda facts: facts.shares_prefixes and not facts.prefix_lm, "the model cannot keep a turn's KV")
_LONG_SHARING = Need(
    lambda facts: facts.shares_prefixes and facts.longest_prompt > MIN_SPAN, "no prefix is long enough to be read once"
)
_TEXT = Need(lambda facts: facts.has_text, "the outputs have no text, or there is no tokenizer")
_CONSTRAINTS = Need(lambda facts: facts.has_constraints, "there is no tokenizer for constraints, or no EOS token")
_SPECULATION = Need(lambda facts: facts.can_speculate, "the model or the pipeline cannot speculate")

_COPY = {"kv_layout": "copy"}
_SYNCHRONOUS_COPY = _COPY | {"async_scheduling": False, "speculate": False}


def _at(name: str, concurrency: int, options: Mapping[str, Any]) -> Arm:
    return Arm(f"{name}-{concurrency}", options, concurrency, shows=evidence.running(concurrency))


def _chunked(chunk: int) -> Arm:
    needs = Need(
        lambda facts: facts.longest_prompt > chunk and not facts.prefix_lm,
        "the model's context is shorter than a chunk, or its prompts cannot be cut",
    )
    return Arm(f"chunk-{chunk}", {"max_num_batched_tokens": chunk}, 16, shows=evidence.cut_at(chunk), needs=needs)


def _preempting(name: str, options: Mapping[str, Any]) -> Arm:
    return Arm(name, options, 48, shows=evidence.PREEMPTED, cache="cold", small_pool=True, speculates=True)


def _speculating(name: str, concurrency: int, options: Mapping[str, Any], **more: Any) -> Arm:
    options = {**options, "speculate": True}
    return Arm(name, options, concurrency, shows=evidence.DRAFTED, needs=_SPECULATION, speculates=True, **more)


ARMS = (
    *(_at("concurrency", count, {}) for count in (1, 4, 16, 32, 64, MOST_SAMPLES)),
    Arm("gate", takes=lambda case: case.is_gated(0), shows=evidence.MIXED_DEPTHS, needs=_GATE),
    Arm("delayed-gate", takes=lambda case: case.is_gated(1), shows=evidence.DELAYED, needs=_ROOM_TO_DELAY),
    Arm("trace", takes=lambda case: case.params.exit_trace, shows=evidence.REPLAYED, needs=_LOOPS),
    Arm("cold-cache", cache="cold", shows=evidence.COLD, needs=_SHARING),
    Arm("warm-cache", cache="warm", shows=evidence.WARM, needs=_SHARING),
    Arm(
        "shared-prefix",
        takes=lambda case: len(case.prompt) > MIN_SPAN,
        shows=evidence.READ_ONCE,
        needs=_LONG_SHARING,
        cache="cold",
    ),
    Arm("cancellations", cache="cold", cancels=True, shows=evidence.CANCELLED),
    Arm("weight-updates", concurrency=8, cache="cold", updates_weights=True, shows=evidence.UPDATED),
    Arm("text-stops", concurrency=16, takes=lambda case: case.params.stop, shows=evidence.TEXT_STOP, needs=_TEXT),
    Arm("token-stops", concurrency=16, takes=lambda case: case.params.stop_token_ids, shows=evidence.TOKEN_STOP),
    Arm(
        "n-samples", concurrency=16, takes=lambda case: case.params.n > 1, shows=evidence.SHARED_PROMPT, needs=_SHARING
    ),
    Arm(
        "scores",
        concurrency=16,
        takes=lambda case: case.params.logprobs is not None,
        shows=evidence.SCORED,
        needs=_CAUSAL,
        cache="warm",
    ),
    Arm("inside-loops", concurrency=16, takes=lambda case: case.looks_inside, shows=evidence.READ_OUT, cache="cold"),
    Arm(
        "constraints",
        concurrency=8,
        takes=lambda case: case.params.structured_outputs,
        shows=evidence.CONSTRAINED,
        needs=_CONSTRAINTS,
    ),
    Arm("episodes", concurrency=8, shows=evidence.TURN_REUSED, needs=_KEPT_TURNS, cache="warm", has_episodes=True),
    Arm(
        "episodes-rebuilt",
        {"max_num_batched_tokens": 61},
        4,
        shows=evidence.TURN_REBUILT,
        needs=_CAUSAL,
        has_episodes=True,
    ),
    Arm("route-mapped", {"command_route": "mapped"}),
    Arm("route-copy", {"command_route": "copy"}),
    Arm("eager", {"enforce_eager": True}, needs=_GPU),
    *(_at("copy-layout", count, _COPY) for count in (16, MOST_SAMPLES)),
    Arm("synchronous", _SYNCHRONOUS_COPY, needs=_GPU),
    Arm(
        "copy-states",
        _SYNCHRONOUS_COPY,
        takes=lambda case: case.built_in and case.params.exit_trace,
        shows=evidence.REPLAYED,
        needs=_LOOPS,
        compares_states=True,
    ),
    _speculating("speculation", 4, {}),
    _speculating("speculation-updates", 8, {}, updates_weights=True),
    _speculating("speculation-copy", 32, _COPY, cache="cold", cancels=True),
    *map(_chunked, (7, 61)),
    _preempting("preemption", {"max_num_batched_tokens": 333}),
    _preempting("copy-preemption", _COPY | {"max_num_batched_tokens": 128}),
)
