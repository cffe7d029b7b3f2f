"""Answers vLLM's /inference/v1/generate, which takes token ids and gives token ids."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Self

from pydantic import Field, SkipValidation

from loopserve.outputs import CompletionOutput, RequestOutput
from loopserve.params import MAX_LOGPROBS
from loopserve.server.bodies import Body
from loopserve.server.calls import Call
from loopserve.server.logprobs import LogprobFormatter
from loopserve.server.responses import Json
from loopserve.server.schemas import GenerationBody, SamplingBody, StreamOptions
from loopserve.text import Tokenizer


class _Sampling(SamplingBody):
    ignored = frozenset({"detokenize", "output_kind", "skip_clone", "spaces_between_special_tokens"})
    neutral: ClassVar = {name: GenerationBody.neutral[name] for name in ("bad_words", "loop_hidden_states")}
    hints: ClassVar = GenerationBody.hints

    max_tokens: int | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


class _Sent(Body):
    """The body as it is sent."""

    neutral: ClassVar = {"priority": GenerationBody.neutral["priority"]}

    token_ids: list[int] = Field(fail_fast=True)
    prompt_exit_depths: SkipValidation[list[int] | None] = None
    sampling_params: _Sampling = _Sampling.model_validate({})
    model: str | None = None
    request_id: SkipValidation[str | None] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None


class GenerateBody(GenerationBody):
    """With the entries of `sampling_params` as its own fields, where the other routes have them."""

    token_ids: list[int]
    prompt_exit_depths: list[int] | None
    max_tokens: int | None
    logprobs: int | None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        fields = dict(sent := _Sent.parse(data))
        fields |= dict(fields.pop("sampling_params"))
        return cls.model_construct(sent.model_fields_set | sent.sampling_params.model_fields_set, **fields)

    @classmethod
    def openapi(cls) -> Json:
        return _Sent.openapi()


class _IdFormatter(LogprobFormatter):
    def _entry(self, token: int, logprob: float) -> Json:
        """vLLM gives `token_id`, and some of its clients read `token`."""
        return {"token_id": token, "token": self._name(token), "logprob": logprob}


class GenerateCall(Call):
    id_field, id_prefix = "request_id", ""
    prompt_field = "token_ids"
    objects = ("generate", "generate.chunk")

    def __init__(self, body: GenerateBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        prompt = {"prompt_token_ids": body.token_ids, "prompt_exit_depths": body.prompt_exit_depths}
        self.prompts = [prompt | {"cache_salt": body.cache_salt}]
        self.params = body.sampling()
        self.formatter = _IdFormatter(tokenizer, as_ids=True)

    def answer(self, outputs: Mapping[int, RequestOutput]) -> Iterator[bytes]:
        if self.params.prompt_logprobs is not None:
            self.head["prompt_logprobs"] = super()._prompt_logprobs(outputs[0])
        yield from super().answer(outputs)

    def _prompt_logprobs(self, output: RequestOutput) -> list[Json | None]:
        """They come once, beside the choices."""
        return []

    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        choice.pop("prompt_logprobs", None)
        choice["token_ids"] = sample.data.token_ids[tokens]
        if sample.data.logprobs is not None:
            choice["logprobs"] = self._logprob_entries(sample, tokens)
