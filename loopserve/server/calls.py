"""The base of the generation routes, which turns a body into prompts and outputs into choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from loopserve.engine.output_processor import NO_TOKEN_LEFT
from loopserve.engine.protocol import Prompt
from loopserve.engine.request import Request
from loopserve.outputs import CompletionOutput, Cursor, RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.server.logprobs import LogprobFormatter, by_token_id
from loopserve.server.responses import ApiError, Json, encode, event
from loopserve.server.schemas import GenerationBody, one_or_many
from loopserve.text import Tokenizer

_START = Cursor()
_USUAL_ANSWER = 1024  # tokens


class Size(NamedTuple):
    """What a call makes the server hold and write."""

    tokens: int = 0
    logprobs: int = 0

    def plus(self, other: "Size") -> "Size":
        return Size(self.tokens + other.tokens, self.logprobs + other.logprobs)


def _entries(top: int | None) -> int:
    """The log-probabilities at a position: the likeliest, and its own token's."""
    return 0 if top is None else top + 1


def check_samples(samples: Iterable[CompletionOutput]) -> None:
    for sample in samples:
        if sample.finish_reason == "error":
            if sample.stop_reason == NO_TOKEN_LEFT:  # the request's own settings conflict, so a retry is no use
                raise ApiError(400, NO_TOKEN_LEFT)
            raise ApiError(500, str(sample.stop_reason))


class Call(ABC):
    """One HTTP request. A non-streaming answer is a stream read once at its end, so it equals the joined deltas."""

    id_field: ClassVar[str] = "id"
    id_prefix: ClassVar[str]
    prompt_field: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """The `object` of a whole answer and of a chunk."""
    streams_prompt_logprobs: ClassVar[bool] = False
    nullable: ClassVar[tuple[str, ...]] = ()
    """The fields that a whole answer's choice has as null unless the client has asked for them, as in vLLM."""

    prompts: list[Prompt]
    params: SamplingParams
    echoes = has_tools = False
    copied_entries = 0
    """With several prompts, the number of list entries in the settings, which the engine copies for each prompt."""
    _repeats_prompt = True
    """Whether a choice's first part has the prompt's token ids and scores, if the client has asked for them."""

    def __init__(self, body: GenerationBody, model: str, tokenizer: Tokenizer | None) -> None:
        if body.stream and body.prompt_logprobs is not None and not self.streams_prompt_logprobs:
            raise ApiError(400, "prompt_logprobs cannot be streamed on this route", "prompt_logprobs")
        self.body, self.tokenizer = body, tokenizer
        self.formatter = LogprobFormatter(tokenizer, body.return_tokens_as_token_ids)
        self.head: Json = {
            self.id_field: None,  # `Reply` has the request's id
            "object": self.objects[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self.beside_choices: Json = {}
        """What the answer says of its prompt. `choices` sets it, and a stream sends it in its first chunk."""
        self.shows_output = True
        self._scored: tuple[str, list[Json | None]] | None = None  # the latest prompt's id and scores, for its choices
        self._read: dict[int, Cursor | None] = {}  # by choice; None once its end has been read
        self._prompts_counted: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def _with_completions(self, prompts: list[Json]) -> list[Prompt]:
        """Give each prompt the completion to force, if the body has any."""
        if self.body.completion is None:
            return [*prompts]
        completions = one_or_many("completion", self.body.completion)
        if len(completions) != len(prompts):
            counts = f"{len(completions)} for {len(prompts)}"
            raise ApiError(400, f"completion needs one entry for each prompt, and has {counts}", "completion")
        return [prompt | {"completion": completion} for prompt, completion in zip(prompts, completions, strict=True)]

    def resolve(self, prompt: Prompt) -> Prompt:
        """One of `prompts`, as the engine is to get it. This may be slow."""
        return prompt

    def size(self, request: Request, new_tokens: int) -> Size:
        """The size of one prompt with its choices, if each gets `new_tokens`."""
        prompt, n = len(request.group.prompt), self.params.n
        tokens = prompt + n * (new_tokens + prompt * (self.echoes + self.body.return_token_ids))
        of_prompt = _entries(self.body.prompt_logprobs) + self.echoes * _entries(self.params.logprobs)
        return Size(tokens, n * (prompt * of_prompt + new_tokens * self.scores_per_token(request.group.max_loops)))

    @property
    def has_text(self) -> bool:
        """Whether a prompt or a completion has yet to be tokenised."""
        return any(
            not isinstance(prompt, Mapping)
            or "prompt_token_ids" not in prompt
            or isinstance(prompt.get("completion"), str)
            for prompt in self.prompts
        )

    def scores_per_token(self, loops: int) -> int:
        """The log-probabilities that come with a new token, which are slow to format."""
        return _entries(self.params.logprobs) + loops * _entries(self.params.loop_logprobs)

    def expected_tokens(self, request: Request) -> int:
        """A chat without `max_tokens` may fill the context, but reserving that much would turn ordinary load away."""
        if self.body.stated_length is not None or self.body.completion is not None or self.params.ignore_eos:
            return request.group.max_tokens
        return min(request.group.max_tokens, max(_USUAL_ANSWER, self.params.min_tokens))

    @property
    def is_constrained(self) -> bool:
        return self.has_tools or self.params.structured_outputs is not None

    @property
    def constraint_field(self) -> str:
        return "tools" if self.has_tools and self.params.structured_outputs is None else self.body.constraint_field

    def drop_input(self) -> None:
        """Free the parsed prompts, which can take many times the size of their JSON, once the engine has a copy."""
        self.prompts = []
        large = ("prompt_exit_depths", "completion", "chat_template_kwargs", "tools", "structured_outputs")
        self.body = self.body.model_copy(update=dict.fromkeys([self.prompt_field, "response_format", *large]))

    def answer(self, outputs: Mapping[int, RequestOutput]) -> Iterator[bytes]:
        """The parts of an answer that is not streamed."""
        yield encode(self.head)[:-1] + b',"choices":['
        for number, choice in enumerate(self.choices(dict(sorted(outputs.items())))):
            yield (b"," if number else b"") + encode(choice | {name: choice.get(name) for name in self.nullable})
        yield b"]," + encode({"usage": self.usage(), **self.beside_choices})[1:]

    def events(self, unread: Mapping[int, RequestOutput]) -> Iterator[bytes]:
        for choice in self.choices(unread):
            chunk = {**self.head, "choices": [choice]}
            if self.beside_choices:
                chunk |= {name: value for name, value in self.beside_choices.items() if value is not None}
                self.beside_choices = {}
            if self.body.stream_options.continuous_usage_stats:
                chunk["usage"] = self.usage()
            yield event(chunk)

    def last_events(self, error: ApiError | None) -> bytes:
        done = b"data: [DONE]\n\n"
        if error is not None:
            return event(error.body()) + done
        if self.body.stream_options.include_usage:
            return event(self.head | {"choices": [], "usage": self.usage()}) + done
        return done

    def choices(self, unread: Mapping[int, RequestOutput]) -> Iterator[Json]:
        """What each choice has gained since the last time, given the latest output of some prompts."""
        for number, output in unread.items():
            if self.params.prompt_logprobs is not None and output.prompt_logprobs is None and not output.finished:
                continue  # the first sample brings the prompt's scores, and every choice starts with them
            check_samples(samples := self._with_news(number, output))
            if number not in self._prompts_counted:
                self._prompts_counted.add(number)
                self._prompt_tokens += len(output.prompt_token_ids)
                self._cached_tokens += output.num_cached_tokens
                self.beside_choices = self._about_prompt(output)
                yield from self._openings(output)
            for sample in samples:
                since = self._read.get(index := number * self.params.n + sample.index, _START)
                if since is not None and (sample.until != since or sample.finish_reason):
                    yield self._choice(index, output, sample, since)

    def backlog(self, unread: Mapping[int, RequestOutput]) -> int:
        """How many tokens `choices` would yield."""
        count = 0
        for number, output in unread.items():
            for sample in self._with_news(number, output):
                if (since := self._read.get(number * self.params.n + sample.index, _START)) is not None:
                    count += sample.until.tokens - since.tokens
        return count

    def _with_news(self, number: int, output: RequestOutput) -> list[CompletionOutput]:
        """The samples of a prompt that may have something to send. Checking all `n` for each chunk is quadratic."""
        if len(output.outputs) == 1 or number not in self._prompts_counted:
            return output.outputs
        return [output.outputs[index] for index in sorted(output.changed)]

    def usage(self) -> Json:
        """The token counts of what `choices` has yielded so far."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _choice(self, index: int, output: RequestOutput, sample: CompletionOutput, since: Cursor) -> Json:
        reason = sample.finish_reason
        # The engine's thread only appends to a sample's data, so what lies before a cursor is safe to read from here.
        data, until = sample.data, self._ready(index, output, sample, since) if self.shows_output else _START
        tokens = slice(since.tokens, until.tokens)
        self._read[index] = None if reason else until
        self._completion_tokens += until.tokens - since.tokens

        choice: Json = {
            "index": index,
            "logprobs": None,
            "finish_reason": reason,
            "exit_depths": data.exit_depths[tokens],
        }
        if data.loop_outputs is not None:
            choice["loop_outputs"] = self.formatter.loops(data, tokens)
        if self.body.return_token_ids:
            choice["token_ids"] = data.token_ids[tokens]
            if since is _START and self._repeats_prompt:
                choice["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None and since is _START and self._repeats_prompt:
            choice["prompt_logprobs"] = self._prompt_logprobs(output)
        text = "".join(data.pieces[since.pieces : until.pieces])
        if reason:
            choice["stop_reason"] = sample.stop_reason
            choice["weight_versions"] = sample.weight_versions if self.shows_output else []
        self._fill(choice, output, sample, tokens, text)
        return choice

    def _logprob_entries(self, sample: CompletionOutput, tokens: slice) -> Json:
        """In a chat completion's form, for a sample that has log-probabilities."""
        return {"content": self.formatter.entries(sample.data, tokens, self.params.logprobs or 0)}

    def _prompt_logprobs(self, output: RequestOutput) -> list[Json | None]:
        if self._scored is None or self._scored[0] != output.request_id:
            self._scored = output.request_id, [by_token_id(scores) for scores in output.prompt_logprobs or ()]
        return self._scored[1]

    def _about_prompt(self, output: RequestOutput) -> Json:
        """The fields that stand beside the choices, on a route that takes one prompt."""
        return {
            "prompt_token_ids": output.prompt_token_ids if self.body.return_token_ids else None,
            "prompt_logprobs": None if self.body.prompt_logprobs is None else self._prompt_logprobs(output),
        }

    def _openings(self, output: RequestOutput) -> Iterator[Json]:
        """The chunks that come before a prompt's first tokens."""
        return iter(())

    def _ready(self, index: int, output: RequestOutput, sample: CompletionOutput, since: Cursor) -> Cursor:
        """How much of a sample may be sent."""
        return sample.until

    @abstractmethod
    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        """Add the route's own fields for these tokens and this text. A choice's first tokens start at 0."""
