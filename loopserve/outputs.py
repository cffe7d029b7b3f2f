"""What the engine gives back."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypedDict

from msgspec import Struct

from loopserve.errors import InvalidRequestError
from loopserve.inputs import TokensPrompt
from loopserve.settings.checks import Checker

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "abort", "error"]


class Logprob(Struct, frozen=True, gc=False):
    """The garbage collector does not see these, or dicts of them, so keeping millions never stalls the engine."""

    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class LoopOutput:
    """What the model made of one token after one loop."""

    logprobs: dict[int, Logprob] | None
    """The token that was drawn in the end, and the likeliest ones. Always raw. None without `loop_logprobs`."""
    exit_signal: float | None
    """What the exit rule compares with the threshold. None without a rule, and for KL after the first loop."""
    hidden_state: "Tensor | None"
    """In float32, on the CPU. None without `loop_hidden_states`."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LoopOutput) or (self.logprobs, self.exit_signal) != (
            other.logprobs,
            other.exit_signal,
        ):
            return False
        ours, theirs = self.hidden_state, other.hidden_state
        return ours is theirs if ours is None or theirs is None else ours.equal(theirs)


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object that is valid under the tool's schema."""


class ToolCallDelta(NamedTuple):
    """More of the arguments of the reply's call with this number. A call's first delta has its id and name."""

    number: int
    arguments: str
    id: str | None = None
    name: str | None = None
    ends: bool = False


class ReplyDelta(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCallDelta]


class ReplyParser(Protocol):
    """Reads one sample's text, piece by piece."""

    calls: list[ToolCall]
    """The calls that are complete."""
    in_call: bool

    def feed(self, text: str, last: bool) -> ReplyDelta: ...


class WeightSpan(TypedDict):
    """Output tokens `start` to `end - 1` were sampled under this version of the weights."""

    version: int
    start: int
    end: int


class Cursor(NamedTuple):
    """How many tokens and pieces of text a sample had at some moment."""

    tokens: int = 0
    pieces: int = 0


@dataclass
class SampleData:
    """Everything a sample has produced. The lists only grow, so a `Cursor` is a snapshot."""

    token_ids: list[int] = field(default_factory=list)
    exit_depths: list[int] = field(default_factory=list)
    token_logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    logprobs: Sequence[dict[int, Logprob]] | None = None
    pieces: list[str] = field(default_factory=list)
    loop_outputs: Sequence[list[LoopOutput]] | None = None

    def end(self) -> Cursor:
        return Cursor(len(self.token_ids), len(self.pieces))


class CompletionOutput:
    """One sample, from its start to the step that returned it. Later steps do not change it.

    Fields are built on first use, so a step costs the same however long the outputs are. The `new_` fields hold
    what was added since the request's previous output.
    """

    def __init__(
        self,
        index: int,
        data: SampleData,
        since: Cursor,
        finish_reason: FinishReason | None,
        stop_reason: int | str | None,
        new_parser: Callable[[int], ReplyParser] | None = None,
    ) -> None:
        self.new_parser = new_parser
        """Takes the sample's index. None unless the sample may call tools."""
        self.index = index
        self.finish_reason = finish_reason
        self.stop_reason = stop_reason
        """The stop string or the entry of `stop_token_ids` that ended the sample, or the message of an error."""
        self.data, self.since, self.until = data, since, data.end()

    @cached_property
    def text(self) -> str:
        return "".join(self.data.pieces[: self.until.pieces])

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        """The calls in `text` that are whole. One that `max_tokens` or a stop string has cut is left out."""
        if self.new_parser is None:
            return []
        parser = self.new_parser(self.index)
        parser.feed(self.text, self.finish_reason is not None)
        return parser.calls

    @cached_property
    def token_ids(self) -> list[int]:
        return self.data.token_ids[: self.until.tokens]

    @cached_property
    def exit_depths(self) -> list[int]:
        """The loops behind the state that each token was sampled from. Entry 0 is the prompt's."""
        return self.data.exit_depths[: self.until.tokens]

    @cached_property
    def token_logprobs(self) -> list[float]:
        return self.data.token_logprobs[: self.until.tokens]

    @cached_property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        """For each position, the sampled token and the most likely ones. None unless the request asked."""
        return None if self.data.logprobs is None else list(self.data.logprobs[: self.until.tokens])

    @cached_property
    def loop_outputs(self) -> list[list[LoopOutput]] | None:
        """For each token, an entry for each loop behind it. None unless the request asked."""
        return None if self.data.loop_outputs is None else list(self.data.loop_outputs[: self.until.tokens])

    @property
    def cumulative_logprob(self) -> float:
        return sum(self.token_logprobs)

    @cached_property
    def weight_versions(self) -> list[WeightSpan]:
        spans: list[WeightSpan] = []
        for at, version in enumerate(self.data.versions[: self.until.tokens]):
            if not spans or spans[-1]["version"] != version:
                spans.append({"version": version, "start": at, "end": at})
            spans[-1]["end"] = at + 1
        return spans

    @property
    def new_text(self) -> str:
        return "".join(self.data.pieces[self.since.pieces : self.until.pieces])

    @property
    def new_token_ids(self) -> list[int]:
        return self.data.token_ids[self.since.tokens : self.until.tokens]

    @property
    def new_exit_depths(self) -> list[int]:
        return self.data.exit_depths[self.since.tokens : self.until.tokens]

    def starting_at(self, since: Cursor) -> "CompletionOutput":
        """A copy whose `new_` fields hold what was added after `since`."""
        other = copy(self)
        other.since = since
        return other

    def _fields(self) -> dict[str, object]:
        names = "index text token_ids exit_depths token_logprobs logprobs finish_reason stop_reason"
        names += "" if self.data.loop_outputs is None else " loop_outputs"
        names += "" if self.new_parser is None else " tool_calls"
        return {name: getattr(self, name) for name in names.split()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompletionOutput) and self._fields() == other._fields()

    def __repr__(self) -> str:
        return f"CompletionOutput({', '.join(f'{name}={value!r}' for name, value in self._fields().items())})"


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    """None if the prompt came as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    """All `n` samples, in order."""
    finished: bool
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None = None
    """One entry per prompt token, the first of them None. Always raw. None unless the request asked."""
    num_cached_tokens: int = 0
    """Prompt tokens that the first sample took from the prefix cache."""
    prompt_exit_depths: list[int] | None = None
    """The depths that came with the prompt, if any."""
    cache_salt: str | None = field(default=None, repr=False, compare=False)
    end_of_turn_ids: Collection[int] = field(default=(), repr=False, compare=False)
    changed: Collection[int] = field(default=(), repr=False, compare=False)
    """The indexes of the samples that have new tokens, or have ended, since the request's previous output."""
    sampling_setup: object = field(default=None, repr=False, compare=False)
    """Internal. It lets `TrainableModel` score the samples as they were drawn."""

    def continuation(self, token_ids: Sequence[int] = (), index: int = 0) -> TokensPrompt:
        """The prompt of the next turn: this prompt, sample `index` with its depths, and then `token_ids`.

        Without `token_ids` it is the episode so far. An engine that is given that carries the last turn on.
        """
        check = Checker(InvalidRequestError)
        sample = self.outputs[check.integer("index", index, 0, len(self.outputs) - 1)]
        given = [check.integer("each entry of token_ids", token, 0) for token in check.items("token_ids", token_ids)]
        depths = self.prompt_exit_depths or [0] * len(self.prompt_token_ids)
        prompt: TokensPrompt = {
            "prompt_token_ids": self.prompt_token_ids + sample.token_ids + given,
            "prompt_exit_depths": depths + sample.exit_depths + [0] * len(given),
        }
        if self.end_of_turn_ids:
            prompt["end_of_turn_ids"] = sorted(self.end_of_turn_ids)
        if self.cache_salt is not None:
            prompt["cache_salt"] = self.cache_salt
        return prompt


@dataclass(frozen=True)
class EngineStats:
    """A snapshot. A record is the K and V of one position at one loop, for all layers."""

    ticks: int
    graph_captures: int
    graph_replays: int
    eager_ticks: int
    record_bytes: int
    records_total: int
    records_free: int
    """Records of finished outputs count as free, although a continuation can reuse them until they are taken."""
    records_cached: int
    """Held by the prefix cache alone, and evicted when needed."""
    records_peak: int
    """The most records that requests have held at once."""
    slots_used: int
    waiting: int
    """Samples that wait for a slot."""
    preemptions: int
    prefix_queried_tokens: int
    prefix_hit_tokens: int
    rows_per_depth: tuple[int, ...]
    """Positions computed at loop 1, 2, and so on, prompts included and rejected drafts left out."""
    offloaded_bytes: int
    """KV copied to host memory by all suspends so far."""
    weight_version: int
    guesses_made: int = 0
    """Draft tokens: positions that were started before their token was final."""
    guesses_accepted: int = 0
    decode_ticks: int = 0
    """The ticks launched for each sample after its prompt, added up."""
    decoded_tokens: int = 0
    """The tokens that the decode ticks gave, which are all but each sample's first."""

    @property
    def ticks_per_token(self) -> float:
        """Without speculation, this is about the mean exit depth."""
        return self.decode_ticks / max(self.decoded_tokens, 1)
