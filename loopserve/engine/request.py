"""A request's samples: from tokens to text, finish reasons and outputs."""

import hashlib
import logging
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Self, cast

from loopserve.engine.logprobs import LazyLogprobs, PromptLogprobs, RawLogprobs
from loopserve.engine.loop_outputs import LazyLoopOutputs
from loopserve.errors import InvalidRequestError
from loopserve.outputs import CompletionOutput, Cursor, FinishReason, RequestOutput, SampleData
from loopserve.planning.plan import SequenceGroup
from loopserve.sampling_params import SamplingParams
from loopserve.scheduler.prompt_scores import Table
from loopserve.scheduler.sequence import Sequence
from loopserve.text import TextStream, Tokenizer
from loopserve.text.blocks import Blocks
from loopserve.text.grammar import GrammarCompiler
from loopserve.text.matcher import Grammar, Matcher
from loopserve.text.reasoning import Thinking
from loopserve.text.replies import AnswerChecker, PlainForm
from loopserve.text.tool_parser import ReplyForm

POOL_IS_FULL = "the KV pool holds no longer sample: raise kv_cache_memory_bytes, or set max_tokens"

_log = logging.getLogger("loopserve.engine")


def noise_key(seed: int, index: int) -> int:
    """A sample's key for the sampler's noise. It is hashed, so that neighbouring seeds and samples share no noise."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest(), "little")


@dataclass(eq=False, kw_only=True)
class ConstrainedGroup(SequenceGroup):
    """A group under a constraint. It has all that a replica needs to compile the request's grammar."""

    thinking: Thinking
    answer_stops: frozenset[int]
    """Stop tokens that the host checks. They end a complete answer, and are ordinary tokens before that."""
    reply_form: ReplyForm | PlainForm | None = None
    blocks: Blocks | None = None
    """Where the prompt ends, if the model writes blocks."""
    opens_block: bool = False
    """Whether a block of text must be opened before the constraint starts."""

    def matcher(self, grammar: Grammar) -> Matcher:
        form = self.reply_form if isinstance(self.reply_form, ReplyForm) else None
        schema = grammar.schema if form is None else form.answer
        new_check = None if schema is None and form is None else partial(AnswerChecker, schema, form)
        return Matcher(grammar, new_check, self.answer_stops, self.params.min_tokens, self.blocks)


class SamplingSetup:
    """All that shapes the distributions from which a request draws. Its outputs carry this to the trainer."""

    def __init__(self, group: SequenceGroup, compiler: GrammarCompiler | None = None) -> None:
        self.group = group
        self._compiler = (
            compiler if group.params.structured_outputs else None
        )  # it holds the tokenizer and all grammars

    def matchers(self, count: int) -> list[Matcher | None]:
        """One for each of `count` samples, if there is a constraint. This compiles its grammar."""
        group = self.group
        if not (isinstance(group, ConstrainedGroup) and group.params.structured_outputs):
            return [None] * count
        if self._compiler is None:
            raise InvalidRequestError("a pickled output has lost its constraint: score it in the process that drew it")
        grammar = self._compiler.compile(group.params.structured_outputs, group.thinking, group.opens_block)
        return [group.matcher(grammar) for _ in range(count)]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[SequenceGroup]]:
        return SamplingSetup, (self.group,)  # a compiler cannot be pickled


@dataclass(eq=False, kw_only=True)
class Sample(Sequence):
    index: int
    owner: "weakref.ref[Request]" = field(repr=False)
    """Weak, so that a finished request is freed at once, and not by a full garbage collection that stalls the GPU."""
    stream: TextStream | None
    matcher: Matcher | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None

    @property
    def request(self) -> "Request":
        return cast(Request, self.owner())

    def append(self, token: int, loops: int, logprob: float, version: int, top: RawLogprobs | None) -> None:
        """Take the next token. The device stops on the same tokens and lengths, but knows nothing of stop strings."""
        data = self.data
        self.request.changed.add(self.index)
        data.token_ids.append(token)
        data.exit_depths.append(loops)
        data.token_logprobs.append(logprob)
        data.versions.append(version)
        if top is not None:
            cast(LazyLogprobs, data.logprobs).append(top)
        params, is_forced_on = self.group.params, len(data.token_ids) < len(self.group.forced)
        is_stop, is_shown = token in self.group.stop_tokens and not is_forced_on, params.include_stop_str_in_output
        if (matcher := self.matcher) is not None:  # the text that is left must be a complete answer
            is_shown = is_shown and token in matcher.stop_tokens and matcher.is_complete_after(token)
            if token in matcher.stop_tokens:
                is_stop = len(data.token_ids) > params.min_tokens and (is_shown or matcher.is_complete)
        if is_stop:
            if is_shown and self.stream is not None:
                data.pieces.append(self.stream.push(token, may_stop=False))
            self.finish("stop", token if token in (params.stop_token_ids or ()) else None)
            return
        if self.stream is not None:
            may_stop = len(data.token_ids) > params.min_tokens and not is_forced_on
            data.pieces.append(self.stream.push(token, may_stop=may_stop))
            if self.stream.stop_reason is not None:
                self.finish("stop")
                return
        if len(data.token_ids) == self.group.max_tokens:
            if self.group.limited_by_pool:
                _log.warning("A sample was cut at %d tokens, because %s", len(data.token_ids), POOL_IS_FULL)
            self.finish("length", POOL_IS_FULL if self.group.limited_by_pool else None)

    def finish(self, reason: FinishReason, detail: int | str | None = None) -> None:
        """End the sample. No other method does."""
        if self.stream is not None:
            self.data.pieces.append(self.stream.finish())
            if self.stream.stop_reason is not None and reason not in ("abort", "error"):
                reason, detail = "stop", self.stream.stop_reason
                self.data.pieces[-1] += detail if self.group.params.include_stop_str_in_output else ""
        self.finish_reason, self.stop_reason, self.matcher = reason, detail, None
        self.request.unfinished -= 1
        self.request.changed.add(self.index)


class Request:
    """A prompt and its `n` samples."""

    def __init__(
        self,
        request_id: str,
        text: str | None,
        tokens: list[int],
        group: SequenceGroup,
        tokenizer: Tokenizer | None,
        compiler: GrammarCompiler | None,
    ) -> None:
        params = group.params
        self.request_id, self.group, self._text, self._tokens = request_id, group, text, tokens
        self._depths = None if group.prompt_depths is None else group.prompt_depths.tolist()
        self._reply_form = group.reply_form if isinstance(group, ConstrainedGroup) else None
        self.serial = 0
        """Its number among the requests that were sent to replicas. Unlike its id, that is never used again."""
        self.prompt_scores: Table | None = None
        """Of the prompt's tokens from the second on."""
        self._tokenizer = tokenizer
        self._prompt_logprobs: PromptLogprobs | None = None
        self.unfinished = params.n
        """The number of samples that have not finished."""
        self.is_streamed = True
        """If not, `step` reports only its first token and its end, since an output for each token costs host time."""
        self.changed: set[int] = set()
        """The indexes of the samples that have new tokens, or have ended, since the latest report."""
        self._reported: set[int] = set()  # the samples that the previous report listed as changed
        self._outputs: list[CompletionOutput] = []
        self._setup = SamplingSetup(group, compiler)
        self.samples = [
            Sample(
                group,
                noise_key(params.seed or 0, index),
                SampleData(
                    logprobs=None if params.logprobs is None else LazyLogprobs(tokenizer),
                    loop_outputs=LazyLoopOutputs(params, tokenizer) if group.reports_loops else None,
                ),
                wants_scores=index == 0 and params.prompt_logprobs is not None,
                index=index,
                owner=weakref.ref(self),
                stream=_stream(tokenizer, tokens, params, matcher) if tokenizer else None,
                matcher=matcher,
            )
            for index, matcher in enumerate(self._setup.matchers(params.n))
        ]

    @property
    def wants_report(self) -> bool:
        return self.is_streamed or not self._outputs or not self.unfinished

    def report(self) -> RequestOutput:
        """A snapshot, whose `new_` fields hold what was added since the previous one.

        It shares the outputs of unchanged samples with that one, so a step builds none for samples that do not run.
        """
        if self._outputs:
            for index in self.changed | self._reported:  # `_reported` samples need their `new_` fields emptied
                self._outputs[index] = self._output(self.samples[index], self._outputs[index].until)
        else:
            self._outputs = [self._output(sample, Cursor()) for sample in self.samples]
        self._reported, self.changed = self.changed, set()
        first = self.samples[0]
        if self._prompt_logprobs is None and self.prompt_scores is not None and first.generated:
            self._prompt_logprobs = PromptLogprobs(self._tokenizer, self.prompt_scores)
        return RequestOutput(
            self.request_id,
            self._text,
            self._tokens,
            self._outputs.copy(),
            not self.unfinished,
            self._prompt_logprobs,
            first.cached_tokens or 0,
            self._depths,
            self.group.cache_salt,
            self.group.end_of_turn,
            self._reported,
            self._setup,
        )

    def _output(self, sample: Sample, since: Cursor) -> CompletionOutput:
        ending = sample.finish_reason, sample.stop_reason
        return CompletionOutput(sample.index, sample.data, since, *ending, self._reply_form)


def _stream(tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, matcher: Matcher | None) -> TextStream:
    stop, skips = params.stop or (), params.skip_special_tokens
    if matcher is None:
        return tokenizer.stream(prompt, stop, skips)
    return tokenizer.answer_stream(matcher, stop, skips, params.include_stop_str_in_output)
