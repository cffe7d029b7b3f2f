"""The body of /v1/responses, and its items and tools in the form that a chat has."""

import reprlib
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from loopserve.sampling_params import MAX_LOGPROBS
from loopserve.server.bodies import Body
from loopserve.server.responses import ApiError, Json
from loopserve.server.schemas import ConversationBody, Effort, format_constraint
from loopserve.server.settings import MAX_MESSAGES
from loopserve.text.tools import SCHEMA_KEYS

_STATELESS = "the server keeps no state, so send the whole conversation in input"
_LOGPROBS = "message.output_text.logprobs"
Includable = Literal[
    "message.output_text.logprobs",
    # The others are about built-in tools, images and hidden reasoning, and a response here has none of those.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]
_NOT_HERE = ("completion", "prompt_logprobs", "loop_logprobs", "return_token_ids", "return_tokens_as_token_ids")


class TextOptions(Body):
    neutral: ClassVar = {"verbosity": ("medium",)}

    format: dict[str, Any] | None = None


class ReasoningOptions(Body):
    ignored = frozenset({"summary", "generate_summary"})  # the reply has the reasoning itself
    neutral: ClassVar = {"context": ("auto",), "mode": ("standard",), "experimental": ({},)}

    effort: Effort | None = None


class ResponsesBody(ConversationBody):
    ignored = ConversationBody.ignored | {"image"}  # how images are compressed
    length_fields = ("max_output_tokens",)
    neutral: ClassVar = {
        **ConversationBody.neutral,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), (None,)),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "access_programs": ({}, {"cyber": "standard"}),
        "background_options": ({}, {"completion_window": "soonest"}),
        "storage_routing": ({}, {"routing_key": None}),
        "enable_response_messages": (False,),
        "previous_input_messages": ([],),
    }
    hints: ClassVar = {
        **ConversationBody.hints,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), f": {_STATELESS}"),
    }

    input: SkipValidation[str | list[dict[str, Any]]]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Includable] = Field(default_factory=list, fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    max_tool_calls: int | None = Field(None, ge=0)  # it counts only the calls of built-in tools
    # These are only repeated in the response.
    metadata: SkipValidation[dict[str, str] | None] = None
    user: SkipValidation[str | None] = None
    safety_identifier: SkipValidation[str | None] = None
    prompt_cache_key: SkipValidation[str | None] = None

    def logprobs(self) -> int | None:
        """As in `SamplingParams`."""
        if _LOGPROBS in self.include:
            return self.top_logprobs
        if self.top_logprobs:
            raise ApiError(400, f"top_logprobs needs {_LOGPROBS!r} in include", "top_logprobs")
        return None

    def constraints(self) -> dict[str, Any]:
        return format_constraint("text", self.text.format, self.text.format) | super().constraints()

    def refuse_chat_fields(self) -> None:
        """A response has no place for several samples, or for these numbers about each token."""
        given = [name for name in _NOT_HERE if getattr(self, name) is not None and getattr(self, name) is not False]
        for name in given + ["n"] * (self.n != 1):
            raise ApiError(400, f"{name} is not supported here: use /v1/chat/completions", name, "unsupported_value")


def as_messages(body: ResponsesBody) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not isinstance(items, list) or not 0 < len(items) <= MAX_MESSAGES:
        raise ApiError(400, f"input must be a string, or a list of 1 to {MAX_MESSAGES} items", "input")
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for index, item in enumerate(items):
        _add_item(messages, item, f"input[{index}]")
    return messages


def _add_item(messages: list[Json], item: Any, where: str) -> None:
    """The reasoning, the text and the calls of one turn are several items, and one message."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    match item:
        case {"type": "function_call", "call_id": str(id_), "name": str(name), "arguments": str(arguments)}:
            if last is None:
                messages.append(last := {"role": "assistant", "content": ""})
            call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            last.setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(id_), "output": output}:
            messages.append({"role": "tool", "tool_call_id": id_, "content": _text(output, f"{where}.output")})
        case {"type": "reasoning"}:
            if thought := _text(item.get("content") or item.get("summary") or "", f"{where}.content"):
                messages.append({"role": "assistant", "content": None, "reasoning_content": thought})
        case {"role": str(role), "content": content} if item.get("type") in (None, "message"):
            text = _text(content, f"{where}.content")
            if role == "assistant" and last is not None and last["content"] is None and "tool_calls" not in last:
                last["content"] = text
            else:
                messages.append({"role": role, "content": text})
        case {"type": "item_reference"}:
            raise ApiError(400, f"{where} refers to a stored item, but {_STATELESS}", "input", "unsupported_value")
        case _:
            kinds = (
                "a message with role and content, a function_call with call_id, name and arguments, "
                "a function_call_output with call_id and output, or reasoning"
            )
            raise ApiError(400, f"{where} must be {kinds}, got {reprlib.repr(item)}", "input")


def _text(content: object, where: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case (
                str(text)
                | {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                texts.append(text)
            case _:
                raise ApiError(400, f"{where} must be text, or parts of text, got {reprlib.repr(part)}", "input")
    return "\n".join(texts)


def as_chat_tool(tool: object) -> object:
    """What is not a function is left for the engine to refuse."""
    if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
        return tool
    if tool.get("defer_loading") or "direct" not in str(tool.get("allowed_callers") or "direct"):
        message = (
            "tools: the model sees and calls each tool directly, so defer_loading and allowed_callers cannot apply"
        )
        raise ApiError(400, message, "tools", "unsupported_value")
    kept = {key: tool[key] for key in ("name", "description", *SCHEMA_KEYS) if tool.get(key) is not None}
    return {"type": "function", "function": kept}


def as_chat_choice(choice: object) -> object:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(as_chat_tool, tools)]}}
    return as_chat_tool(choice)
