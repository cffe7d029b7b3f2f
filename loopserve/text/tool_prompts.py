"""Writes tools, earlier calls and their results into the messages, as far as the chat template does not."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from loopserve.text.tool_formats import as_json
from loopserve.text.tool_support import ToolSupport

Message: TypeAlias = dict[str, Any]


def has_calls(messages: Sequence[Message]) -> bool:
    return any(map(_calls, messages))


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI's `arguments` is a string of JSON, and templates want a mapping. That of a cut call stays a string."""
    if not (calls := _calls(message)):
        return message
    return message | {"tool_calls": [{**call, "function": _parsed(call["function"])} for call in calls]}


def with_all_fields(tool: Any) -> Any:
    """OpenAI lets a tool leave out its description and its parameters, and some templates read both."""
    if not (isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping)):
        return tool
    if isinstance(schema := function.get("parameters") or {"type": "object"}, Mapping):
        schema = {**schema, "properties": schema.get("properties", {})}
    return {**tool, "function": {**function, "description": function.get("description") or "", "parameters": schema}}


def with_history_as_text(messages: list[Message], support: ToolSupport) -> list[Message]:
    if not support.shows_calls:
        messages = [_with_calls_as_text(message, support) for message in messages]
    if support.shows_results:
        return messages
    merged: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # as one turn, since some templates insist that the roles alternate
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            merged.append({"role": "user", "content": "\n".join(results)})
        else:
            merged += run
    return merged


def with_tools_as_text(messages: list[Message], tools: Sequence[Any], support: ToolSupport) -> list[Message]:
    """Put the tools in the first user message that is shown, since a template may drop or refuse a system message."""
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    example = support.format.write("function_name", {"argument_name": "value"})
    text = f"You can call these functions:\n{listing}\n\nWrite a call like this:\n{example}"
    if turns := [at for at, message in enumerate(messages) if message["role"] == "user"]:
        at = turns[0] if support.shows_history else turns[-1]
        return [*messages[:at], messages[at] | {"content": f"{text}\n\n{messages[at]['content']}"}, *messages[at + 1 :]]
    at = int(messages[0]["role"] in ("system", "developer"))
    return [*messages[:at], {"role": "user", "content": text}, *messages[at:]]


def _calls(message: Message) -> Sequence[Mapping[str, Any]]:
    """The message's calls, if they have OpenAI's form. Other forms are left to the template."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list | tuple):
        return ()
    functions = (call.get("function") if isinstance(call, Mapping) else None for call in calls)
    return (
        calls
        if all(isinstance(function, Mapping) and isinstance(function.get("name"), str) for function in functions)
        else ()
    )


def _parsed(function: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return function
    return {**function, "arguments": arguments} if isinstance(arguments, Mapping) else function


def _with_calls_as_text(message: Message, support: ToolSupport) -> Message:
    texts = []
    for call in _calls(message):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        texts.append(support.format.write(name, arguments if isinstance(arguments, Mapping) else {"text": arguments}))
    if not texts:
        return message
    return message | {"content": "\n".join(filter(None, [message["content"], support.format.separator.join(texts)]))}
