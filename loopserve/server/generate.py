"""Answers vLLM's /inference/v1/generate, which takes token ids and gives token ids."""

from typing import ClassVar, Self

from pydantic import Field, SkipValidation

from loopserve.outputs import CompletionOutput, RequestOutput
from loopserve.sampling_params import MAX_LOGPROBS
from loopserve.server.bodies import Body
from loopserve.server.calls import Call
from loopserve.server.logprobs import IdFormatter
from loopserve.server.responses import Json
from loopserve.server.schemas import ABOUT_MEDIA, GenerationBody, Label, SamplingBody, StreamOptions
from loopserve.text import Tokenizer


class _Sampling(SamplingBody):
    ignored = frozenset(
        {"flat_logprobs", "output_kind", "skip_clone", "spaces_between_special_tokens"}
        | {"detokenize", "return_token_ids"}  # this route always gives ids, and no text
        | {"routed_experts_prompt_start"}  # prime-rl sends it in later turns, also to a model without experts
    )
    neutral: ClassVar = GenerationBody.neutral
    hints: ClassVar = GenerationBody.hints

    max_tokens: int | None = None
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


class _Sent(Body):
    """The body as it is sent."""

    ignored = ABOUT_MEDIA | {"token_offsets"}  # of the text that the ids came from
    neutral: ClassVar = {
        **{name: GenerationBody.neutral[name] for name in ("priority", "kv_transfer_params", "ec_transfer_params")},
        "output_mode": ("tokens",),
        "return_prompt_features": (False,),
        "content_parts": ([],),
        "reasoning_parser_kwargs": ({}, {"chat_template_kwargs": {}}),
    }

    token_ids: list[int] = Field(fail_fast=True)
    prompt_exit_depths: SkipValidation[list[int] | None] = None
    end_of_turn_ids: SkipValidation[list[int] | None] = None
    sampling_params: _Sampling = _Sampling.model_validate({})
    model: str | None = None
    request_id: Label | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Label | None = None
    return_token_ids: bool = False


class GenerateBody(GenerationBody):
    """With the entries of `sampling_params` as its own fields, where the other routes have them."""

    token_ids: list[int]
    prompt_exit_depths: list[int] | None
    end_of_turn_ids: list[int] | None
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


class GenerateCall(Call):
    id_field, id_prefix = "request_id", ""
    prompt_field = "token_ids"
    objects = ("generate", "generate.chunk")
    _repeats_prompt = False

    def __init__(self, body: GenerateBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        prompt = {"prompt_token_ids": body.token_ids, "prompt_exit_depths": body.prompt_exit_depths}
        self.prompts = [prompt | {"end_of_turn_ids": body.end_of_turn_ids or [], "cache_salt": body.cache_salt}]
        self.params = body.sampling()
        self.formatter = IdFormatter(tokenizer, as_ids=True)
        self.head["output_mode"] = "tokens"

    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        choice["token_ids"] = sample.data.token_ids[tokens]
        if sample.data.logprobs is not None:
            choice["logprobs"] = self._logprob_entries(sample, tokens)
