"""Checks chat messages, and renders a checkpoint's template in a sandbox with Hugging Face's conventions."""

import json
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loopserve.config import TOOL_CALL_PARSERS
from loopserve.errors import CheckpointError, InvalidRequestError
from loopserve.inputs import ROLES
from loopserve.settings.checks import Checker
from loopserve.system.jsonfile import read_text
from loopserve.text import tool_prompts
from loopserve.text.markers import THOUGHT
from loopserve.text.reasoning import OPEN, ReasoningSplitter
from loopserve.text.sized_cache import SizedCache
from loopserve.text.tool_support import ToolSupport, probe
from loopserve.text.tools import ToolUse

MAX_TEMPLATE_CHARACTERS = 2**18  # for a template that comes with a request
CACHE_BYTES = 2**25
_BYTES_PER_CHARACTER, _LEAST_BYTES = 32, 2**16  # of a compiled template, with room to spare
_CONTENT_VARIABLES = ("tools", "documents")  # by Hugging Face's convention
_MISSPELT = 0.85  # the least similarity of two names, as difflib measures it
_MOST_NAMES_CHECKED = 64  # every pair of names is compared
_MOST_ROLES_CHECKED = 16  # each takes a search of the whole prompt
_CUT_HERE = "LOOPSERVE0CONTINUE0HERE"  # capitals and digits, which no filter of a template is likely to change
_DEVELOPER_ROLE = re.compile(r"""["']developer["']""")

_check = Checker(InvalidRequestError)


class ChatTemplate:
    """Templates are compiled on first use, so a broken one does not stand in the way of plain prompts."""

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        named_tokens: Mapping[str, str],
        assistant_role: str,
        source: str | None = None,
        tool_call_parser: str | None = None,
    ) -> None:
        self._assistant_role, self._tool_call_parser = assistant_role, tool_call_parser
        self._sources = _read_sources(folder, config) if source is None else {"default": source}
        self._defaults = {"tools": None, "documents": None, **named_tokens}

    def render(
        self,
        messages: object,
        add_generation_prompt: bool,
        extra: Mapping[str, Any] | None = None,
        source: str | None = None,
        continue_final_message: bool = False,
        masks: Mapping[int, int] | None = None,
        use: ToolUse | None = None,
    ) -> str:
        """`source` replaces the checkpoint's template. `masks` translates the text of users and tools.

        A model that may call tools is told of them even if the template does not read them.
        """
        plain = _plain_messages(messages, self._assistant_role)
        extra = {} if extra is None else extra
        if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
            raise _check.refuse("chat_template_kwargs", "an object of names and values", extra)
        source = self._source(source, has_tools=bool(use or extra.get("tools")))
        if THOUGHT in source:
            plain = [_thought_apart(each, continue_final_message and each is plain[-1]) for each in plain]
            if extra.get("enable_thinking") is False and extra.get("reasoning_effort") is None:
                extra = {**extra, "reasoning_effort": "none"}  # Inkling's template reads only this
        tools, may_call = (use.described, use.may_call) if use else ([], False)
        has_calls = tool_prompts.has_calls(plain)
        support = self._support(source) if tools or has_calls else None
        if support and support.takes_mappings:
            plain = [tool_prompts.with_parsed_arguments(message) for message in plain]
        if masks:
            try:
                plain, tools = [self._masked(message, masks) for message in plain], _masked(tools, masks)
            except RecursionError:
                raise InvalidRequestError("messages are nested too deeply") from None
        if support and (may_call or has_calls):
            plain = tool_prompts.with_history_as_text(plain, support)
        if support and tools:
            if not support.takes_bare_tools:
                tools = [tool_prompts.with_all_fields(tool) for tool in tools]
            extra = {**extra, "tools": tools, support.variable or "tools": tools}
            if may_call and support.variable is None:
                plain = tool_prompts.with_tools_as_text(plain, tools, support)
        if not _check.flag("continue_final_message", continue_final_message):
            return self._run(source, plain, add_generation_prompt, extra)
        if add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
            )
        plain[-1]["content"] += _CUT_HERE
        text, found, _ = self._run(source, plain, False, extra).rpartition(_CUT_HERE)
        if not found:
            raise InvalidRequestError(
                "continue_final_message needs a chat template that shows the last message", "continue_final_message"
            )
        return text

    def check_variables(self, variables: Mapping[str, Any], source: str | None, has_tools: bool, prompt: str) -> None:
        """Refuse unread `chat_template_kwargs` that hold content or look misspelt. Other unread ones are harmless."""
        if has_tools and variables.get("tools"):
            raise InvalidRequestError(
                "chat_template_kwargs cannot set tools when the chat has tools", "chat_template_kwargs"
            )
        read = _compile(self._source(source, has_tools or bool(variables.get("tools")))).variables
        unread = [name for name, value in variables.items() if name not in read and value is not None]
        lost = [name for name in _CONTENT_VARIABLES if name in unread and variables[name]]
        for missing in sorted(read - variables.keys() - self._defaults.keys())[:_MOST_NAMES_CHECKED]:
            lost += get_close_matches(missing, unread[:_MOST_NAMES_CHECKED], 1, _MISSPELT)
        if lost:
            known = ", ".join(sorted(read - {"messages", "add_generation_prompt"})) or "no variables"
            raise InvalidRequestError(
                f"chat_template_kwargs has {reprlib.repr(lost[0])}, which the chat template never reads. "
                f"It reads {known}",
                "chat_template_kwargs",
            )
        if variables.get("enable_thinking") is False and prompt.rstrip().endswith(OPEN):
            raise InvalidRequestError(
                "thinking cannot be turned off, because this chat template always opens a thought"
            )

    def tool_support(self, source: str | None = None) -> ToolSupport:
        return self._support(self._source(source, has_tools=True))

    def _support(self, source: str) -> ToolSupport:
        compiled, parser = _compile(source), self._tool_call_parser

        def render(variables: dict[str, Any]) -> str | None:
            messages = _plain_messages(variables["messages"], self._assistant_role)
            try:
                return compiled.template.render(self._defaults | variables | {"messages": messages})
            except Exception:  # a template is a program, and can fail in any way
                return None

        if (support := compiled.tool_support.get(self)) is None:
            support = probe(source, compiled.variables, render, parser and TOOL_CALL_PARSERS[parser])
        return compiled.tool_support.setdefault(self, support)

    def _source(self, given: object, has_tools: bool) -> str:
        if not isinstance(given, str | None) or (given and "{{" not in given and "{%" not in given):
            raise _check.refuse("chat_template", "the text of a Jinja template", given)
        if given and len(given) > MAX_TEMPLATE_CHARACTERS:
            raise InvalidRequestError(
                f"chat_template has {len(given)} characters, and the limit is {MAX_TEMPLATE_CHARACTERS}"
            )
        source = given or (has_tools and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            raise InvalidRequestError("this checkpoint has no chat template; pass a plain prompt instead of messages")
        return source

    def _masked(self, message: dict[str, Any], masks: Mapping[int, int]) -> dict[str, Any]:
        """An assistant's calls count as typed text, since their arguments often repeat a user's."""
        if message["role"] in ("system", "developer", self._assistant_role):
            return {key: _masked(value, masks) if key == "tool_calls" else value for key, value in message.items()}
        # The names that a template looks up stay as they are, even if a control token is made of letters.
        masked = {
            key if str(key).isidentifier() else _masked(key, masks): _masked(message[key], masks) for key in message
        }
        return masked | {"role": message["role"]} if message["role"] in ("user", "tool") else masked

    def _run(
        self, source: str, plain: list[dict[str, Any]], add_generation_prompt: bool, extra: Mapping[str, Any]
    ) -> str:
        fixed = {
            "messages": plain,
            "add_generation_prompt": _check.flag("add_generation_prompt", add_generation_prompt),
        }
        if taken := fixed.keys() & extra.keys():
            raise InvalidRequestError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
        for message in plain:
            # OpenAI's newer name for the system role. A template that does not know it may drop the message.
            if message["role"] == "developer" and not _DEVELOPER_ROLE.search(source):
                message["role"] = "system"
        with _failures_refused():
            text = _compile(source).template.render({**self._defaults, **extra, **fixed})
        self._check_roles(plain, source, text)
        return text

    def _check_roles(self, messages: list[dict[str, Any]], source: str, text: str) -> None:
        """A template that neither names a role nor writes it out has dropped the message, or taken it for another's."""
        roles = dict.fromkeys(message["role"] for message in messages)
        for role in [role for role in roles if role not in (*ROLES, self._assistant_role)][:_MOST_ROLES_CHECKED]:
            if f"'{role}'" not in source and f'"{role}"' not in source and role.casefold() not in text.casefold():
                at = next(at for at, message in enumerate(messages) if message["role"] == role)
                wanted = f"{', '.join(ROLES)} or a role that the chat template knows"
                raise _check.refuse(f"messages[{at}].role", wanted, role)

    def spells(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def after_reply(self, source: str | None = None) -> list[str]:
        """The text that follows an assistant's reply: at the end of a chat, and before another turn."""
        reply = "ReplyMarker"
        question = {"role": "user", "content": "Hello"}
        chat = [question, {"role": "assistant", "content": reply}]
        texts = []
        for messages in (chat, [*chat, question]):
            try:
                texts.append(self.render(messages, add_generation_prompt=False, source=source).partition(reply)[2])
            except InvalidRequestError:
                continue
        return texts


def _read_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The source of each of the checkpoint's templates, by name."""
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if found := {name: read_text(folder / file) for name, file in files.items() if os.path.lexists(folder / file)}:
        return found
    entries = config.get("chat_template") or []
    if isinstance(entries, str):
        return {"default": entries}
    sources = {}
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise CheckpointError(
                    f"chat_template in {folder / 'tokenizer_config.json'} must be a string or a list of named templates"
                )
    return sources


class _GenerationTag(Extension):
    """`{% generation %}` marks an assistant's text for trainers. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012  (jinja2 declares it as an instance attribute)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise InvalidRequestError(f"the chat template refused the messages: {message}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not the text that models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@contextmanager
def _failures_refused() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise InvalidRequestError(f"the chat template is invalid at line {error.lineno}: {error}") from error
    except Exception as error:  # a template is a program, and can fail in any way
        raise InvalidRequestError(f"the chat template failed: {type(error).__name__}: {error}") from error


@dataclass(eq=False)
class _Compiled:
    template: jinja2.Template
    source: str
    tool_support: WeakKeyDictionary[ChatTemplate, ToolSupport] = field(default_factory=WeakKeyDictionary)

    @cached_property
    def variables(self) -> set[str]:
        """The variables that the template may read."""
        return (
            meta.find_undeclared_variables(self.template.environment.parse(self.source)) - self.template.globals.keys()
        )


_compiled = SizedCache[_Compiled](CACHE_BYTES, lambda entry: _LEAST_BYTES + len(entry.source) * _BYTES_PER_CHARACTER)


def _compile(source: str) -> _Compiled:
    def make() -> _Compiled:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _tojson
        functions = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        with _failures_refused():
            return _Compiled(environment.from_string(source, globals=functions), source)

    return _compiled.get(source, make)


def _plain_messages(messages: object, assistant_role: str) -> list[dict[str, Any]]:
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
        content = "\n".join(_part_text(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    elif not isinstance(content, str):
        raise _check.refuse(f"{name}.content", "a string or a list of text parts", content)
    plain = {**message, "role": assistant_role if role == "assistant" else role, "content": content}
    if plain.get("tool_calls", True) in (None, []):  # as SDKs dump a reply, and some templates only look for the key
        del plain["tool_calls"]
    # Clients send an earlier turn's reasoning under either name, and templates read either.
    thought = message.get("reasoning_content") or message.get("reasoning")
    if role == "assistant" and isinstance(thought, str):
        plain |= {name: message.get(name) or thought for name in ("reasoning", "reasoning_content")}
    return plain


def _thought_apart(message: dict[str, Any], is_continued: bool) -> dict[str, Any]:
    """A reply's `text` has its thought in tags. A template of blocks does not know those, and would show them."""
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    splitter = ReasoningSplitter("")
    thought, answer = splitter.split(message["content"], last=True)
    if answer == message["content"] or (is_continued and splitter.in_reasoning):
        return message
    return message | {"content": answer, "reasoning": thought, "reasoning_content": thought}


def _masked(value: Any, masks: Mapping[int, int]) -> Any:
    if isinstance(value, str):
        return value.translate(masks)
    if isinstance(value, Mapping):
        return {_masked(key, masks): _masked(item, masks) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_masked(item, masks) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _part_text(name: str, part: object) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
    raise _check.refuse(name, 'a text part, {"type": "text", "text": "..."}', part)
