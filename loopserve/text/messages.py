"""Checking chat messages, and bringing them into the form that templates expect."""

from collections.abc import Mapping
from typing import Any

from loopserve.checks import Checker
from loopserve.errors import InvalidRequestError

_check = Checker(InvalidRequestError)


def plain_messages(messages: object, assistant_role: str) -> list[dict[str, Any]]:
    """Copies of the messages, each with one string as its content and the template's name for the assistant.

    Other fields pass through.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise _check.refuse("messages", "a list of at least one message", messages)
    return [_plain_message(f"messages[{index}]", message, assistant_role) for index, message in enumerate(messages)]


def _plain_message(name: str, message: object, assistant_role: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _check.refuse(name, "an object with a role and content", message)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise _check.refuse(f"{name}.role", "a name such as 'user'", role)
    if content is None and (role == "assistant" or message.get("tool_calls")):
        content = ""
    elif isinstance(content, list | tuple):
        content = "\n".join(_text(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    elif not isinstance(content, str):
        raise _check.refuse(f"{name}.content", "a string or a list of text parts", content)
    return {**message, "role": assistant_role if role == "assistant" else role, "content": content}


def _text(name: str, part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise _check.refuse(name, 'a text part, {"type": "text", "text": "..."}', part)
