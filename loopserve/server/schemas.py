"""The bodies of the generation routes.

Ranges are left to `SamplingParams` and the engine, as are the fields marked `SkipValidation`: their checks look at a
list's length before its entries, and say more clearly than pydantic's what a union should have been.
"""

import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NotRequired, Self

from pydantic import Field, SkipValidation, create_model
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from loopserve.sampling_params import MAX_LOGPROBS, SamplingParams
from loopserve.server.bodies import Body
from loopserve.server.responses import ApiError
from loopserve.server.settings import MAX_LABEL, MAX_MESSAGES, MAX_N, MAX_PROMPTS, MAX_TOKENIZE
from loopserve.settings import vllm_arguments
from loopserve.text.tools import MAX_TOOLS

_SAMPLING = frozenset(field.name for field in fields(SamplingParams))


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Message(TypedDict):
    role: str
    content: str | list[TextPart] | None
    name: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]


Messages = Annotated[list[SkipValidation[Message]], Field(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[SkipValidation[dict[str, Any]]], Field(max_length=MAX_TOOLS)]
ToolChoice = Annotated[Literal["none", "auto", "required"] | dict[str, Any], SkipValidation]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Label = Annotated[str, Field(max_length=MAX_LABEL)]

ABOUT_MEDIA = frozenset({"media_io_kwargs", "mm_payload", "mm_processor_kwargs", "return_mm_kwargs"})
"""vLLM's settings for images and sound, which a request here cannot have."""


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class PromptCacheOptions(Body):
    ignored = frozenset({"mode", "ttl", "comparison_response_id"})
    neutral: ClassVar = {"prewarm": (False,)}


_HTTP_FORMS: dict[str, Any] = {
    "n": (int, Field(1, ge=1, le=MAX_N)),
    "logit_bias": (Annotated[dict[str, float] | None, SkipValidation], None),
    "stop": (Annotated[str | list[str] | None, SkipValidation], None),
    "stop_token_ids": (Annotated[list[int] | None, SkipValidation], None),
    "allowed_token_ids": (Annotated[list[int] | None, SkipValidation], None),
    "exit_trace": (Annotated[list[int], Field(fail_fast=True)] | None, None),
}
"""Settings whose type or limit over HTTP is not the one in `SamplingParams`."""
_LEFT_OUT = ("max_tokens", "logprobs", "loop_hidden_states")  # each route has its own form of the first two

if TYPE_CHECKING:

    class SamplingBody(Body):
        n: int
        min_tokens: int
        exit_trace: list[int] | None
        include_stop_str_in_output: bool
        prompt_logprobs: int | None
        structured_outputs: Mapping[str, Any] | None

else:
    _fields = {item.name: (item.type, item.default) for item in fields(SamplingParams)} | _HTTP_FORMS
    SamplingBody = create_model(
        "SamplingBody", __base__=Body, **{name: form for name, form in _fields.items() if name not in _LEFT_OUT}
    )


class GenerationBody(SamplingBody):
    """The fields that all routes take: those of `SamplingParams`, and the ones below."""

    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "session_id"}
        | {"prompt_cache_key", "prompt_cache_retention", *ABOUT_MEDIA}
        | {"spaces_between_special_tokens"}  # in vLLM, only for tokenizers that have no tokenizer.json
        | {"return_token_offsets"}  # in vLLM, only for the routes that render a prompt
        | {"truncation_side"}  # only for truncate_prompt_tokens, which is refused
        | {"return_weight_versions"}  # a choice always has them
    )
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{name: values for name, values in vllm_arguments.SAMPLING.items() if values},
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs"), ({},)),
        **dict.fromkeys(("best_of", "length_penalty"), (1,)),
        **dict.fromkeys(("loop_hidden_states", "use_beam_search"), (False,)),
        "priority": (0,),
    }
    hints: ClassVar = {"loop_hidden_states": ": hidden states are for Python only"}
    length_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    """The route's names for `max_tokens`."""

    model: str | None = None
    request_id: Label | None = None
    completion: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Label | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: dict[str, Any] | None = None

    @property
    def stated_length(self) -> int | None:
        """The `max_tokens` that the client has sent, under any of its names."""
        return next((getattr(self, name) for name in self.length_fields if name in self.model_fields_set), None)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fill in the checkpoint's settings where the client has sent none. They do not apply to scoring."""
        if not defaults or self.completion is not None:
            return self
        filled = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        length = filled.pop("max_tokens", None)
        if self.stated_length is None and length is not None:
            filled[self.length_fields[0]] = length
        body = self.model_copy()
        vars(body).update(filled)  # unlike an assignment, this leaves `model_fields_set` as the client's
        if "min_tokens" in filled:  # a default gives way to a shorter answer
            limits = (getattr(body, name) for name in self.length_fields)
            vars(body)["min_tokens"] = min([body.min_tokens, *(limit for limit in limits if limit is not None)])
        return body

    @property
    def constraint_field(self) -> str:
        """The field from which `structured_outputs` comes."""
        return next(iter(self.constraints()), "response_format")

    def constraints(self) -> dict[str, Any]:
        """By field, the `structured_outputs` that the body asks for."""
        own = {} if self.structured_outputs is None else {"structured_outputs": self.structured_outputs}
        given = self.response_format
        return own | format_constraint("response_format", given, (given or {}).get("json_schema"))

    def sampling(self, **resolved: Any) -> SamplingParams:
        """`resolved` holds the settings that each route names or defaults in its own way."""
        given = {name: value for name, value in vars(self).items() if name in _SAMPLING}
        given["stop"] = None if given["stop"] == "" else given["stop"]
        constraints = self.constraints()
        if len(constraints) > 1:
            message = "give only one of response_format, text.format and structured_outputs"
            raise ApiError(400, message, self.constraint_field)
        given["structured_outputs"] = next(iter(constraints.values()), None)
        return SamplingParams(**given | resolved)


class CompletionBody(GenerationBody):
    neutral: ClassVar = {**GenerationBody.neutral, "suffix": ("",), "prompt_embeds": ([],)}

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    prompt_exit_depths: SkipValidation[list[int] | list[list[int]] | None] = None
    end_of_turn_ids: SkipValidation[list[int] | None] = None
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None


class ConversationBody(GenerationBody):
    """The fields of both chat completions and responses. Each of those has its own form of a tool."""

    neutral: ClassVar = {**GenerationBody.neutral, "include_reasoning": (True,)}

    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    allow_control_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


class ChatBody(ConversationBody):
    ignored = ConversationBody.ignored | {"prediction"}  # a guess at the answer, which can only make it come sooner
    length_fields = ("max_completion_tokens", "max_tokens")
    hints: ClassVar = {**GenerationBody.hints, "functions": ": use tools", "function_call": ": use tool_choice"}
    neutral: ClassVar = {
        **ConversationBody.neutral,
        "functions": ([],),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "separate_reasoning": (True,),
        "stream_reasoning": (True,),
        "echo": (False,),
    }

    messages: Messages
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: Effort | None = None
    return_prompt_text: bool = False


def template_variables(given: Mapping[str, Any] | None, effort: Effort | None) -> Mapping[str, Any]:
    """The `chat_template_kwargs` of a request, with those that its reasoning effort stands for."""
    implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return {**implied, **(given or {})}


def format_constraint(field: str, given: Mapping[str, Any] | None, definition: object) -> dict[str, Any]:
    """One of OpenAI's formats, as an entry of `constraints`. `definition` is its part that would have the schema."""
    if given is None:
        return {}
    match given.get("type"), definition:
        case "text" | "json_object" as kind, _ if any(given.get(key) is not None for key in ("schema", "json_schema")):
            raise ApiError(400, f"{field}: a format with a schema needs the type json_schema, not {kind}", field)
        case "text", _:
            return {}
        case "json_object", _:
            return {field: {"json_object": True}}
        case "json_schema", {"schema": dict(schema)}:
            return {field: {"json": schema}}
        case "json_schema", _:
            where = "response_format.json_schema" if field == "response_format" else "text.format"
            raise ApiError(400, f"{where} needs a JSON Schema as its schema, and is {reprlib.repr(definition)}", field)
    message = f"the format's type must be text, json_object or json_schema, got {reprlib.repr(given.get('type'))}"
    raise ApiError(400, f"{field}: {message}", field, "unsupported_value")


def one_or_many(field: str, given: object) -> list[Any]:
    """The prompts or the completions in a field, each as text or as token ids."""
    batch = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(batch) > MAX_PROMPTS:
        raise ApiError(400, f"{field} has {len(batch)} entries, and the limit is {MAX_PROMPTS}", field)
    if not all(isinstance(entry, str | list) for entry in batch):
        raise ApiError(400, f"{field} must be a string, a list of token ids, or a list of either", field)
    check_characters(field, max(len(entry) if isinstance(entry, str) else 0 for entry in batch))
    return batch


def check_characters(field: str, count: int) -> None:
    if count > MAX_TOKENIZE:
        raise ApiError(400, f"{field} has {count} characters, and the limit is {MAX_TOKENIZE}", field)


def count_characters(value: object) -> int:
    """The length of all strings in a JSON value."""
    if isinstance(value, dict | list):
        return sum(map(count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
