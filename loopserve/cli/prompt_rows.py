"""What a row of a batch file means: its prompt, its own settings, and the fields that go on to the results."""

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from loopserve.cli.terminal import InputError, count
from loopserve.inputs import ROLES
from loopserve.params import SamplingParams
from loopserve.settings import declared

_ID_FIELDS = ("id", "custom_id")
_SETTINGS_FIELDS = ("body", "sampling_params")
_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_MOST_LISTED = 20
_SETTINGS = (*declared(SamplingParams), "max_completion_tokens")

Cells = Sequence[tuple[str, Any]]


@dataclass(frozen=True, slots=True)
class PromptEntry:
    origin: str
    """Where it came from, for messages: `sums.csv, line 3`."""
    text: str | None = None
    token_ids: list[int] | None = None
    """If given, these are the prompt, and `text` only labels them."""
    messages: list[Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `SamplingParams` that replace the flags for this row."""
    body: Mapping[str, Any] | None = None
    """The request, if the row is in OpenAI's batch format. The fields above then only label it."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """The fields to copy to the results."""
    error: str | None = None
    """Why the row cannot run."""
    passed_over: Mapping[str, str] = field(default_factory=dict)
    """The fields that have a name of ours but hold something else, each with the reason."""
    completion: str | list[int] | None = None
    """The answer to score, instead of generating one."""
    answer: Any = None
    """The expected answer, as it was read."""

    @property
    def prompt(self) -> str | dict[str, list[Any]]:
        """The prompt as the engine takes it."""
        if self.messages is not None:
            return {"messages": self.messages}
        return (self.text or "") if self.token_ids is None else {"prompt_token_ids": self.token_ids}

    @property
    def label(self) -> str:
        if self.messages:
            content = self.messages[-1].get("content")
            return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return self.text or " ".join(map(str, self.token_ids or ()))


@dataclass(frozen=True)
class Columns:
    """What the flags say about reading a row."""

    prompt: str | None = None
    keep: Sequence[str] = ()
    chat: bool = False
    completion: str | None = None
    answer: str | None = None
    usual: Sequence[str] = ()
    """Further columns to take the prompt from, if none is named and a row has none of ours."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns that may hold the prompt."""
        return (*_PROMPT_FIELDS, *self.usual) if self.prompt is None else (fold(self.prompt),)


def fold(name: str) -> str:
    return name.strip().casefold()


def refuse_bad_rows(bad: Sequence[PromptEntry]) -> None:
    lines = [f"{entry.origin}: {entry.error}" for entry in bad[:_MOST_LISTED]]
    if len(bad) > 1:
        lines.append(f"{count(len(bad), 'bad row')} in all. --skip-bad-rows lists every one, and runs the others")
    if bad:
        raise InputError("\n".join(lines))


def parse_row(origin: str, cells: Cells, columns: Columns, *, from_table: bool = False) -> PromptEntry:
    """A bad row gives an entry with an `error`. In a table, lists and objects are JSON within a cell."""
    entry, row = PromptEntry(origin), _Fields(cells, from_table)
    if columns.usual and columns.prompt is None:
        source = next((name for name in columns.sources if row.has(name)), None)
        columns = replace(columns, prompt=source if source in columns.usual else None, usual=())
    try:
        entry = replace(entry, carried=_carried(row, columns))
        if columns.answer is not None:
            entry = replace(entry, answer=row.get(fold(columns.answer)))
        if columns.completion is not None:
            entry = replace(entry, completion=_completion(row, columns.completion))
        if columns.prompt is None and _has_plain_prompt(row):
            reasons = {name: _why_data(name, row, columns) for name in (*_PROMPT_FIELDS[1:], *_SETTINGS_FIELDS)}
            entry = replace(entry, passed_over={name: why for name, why in reasons.items() if why})
            row = row.without(entry.passed_over)
        elif not from_table and all(row.get(name) is None for name in columns.sources) and _is_request(row):
            entry = replace(entry, body={})
            return _with_request(entry, row)
        if "body" not in columns.sources:
            objects = list(filter(_is_object, row.filled("body")))
            if not any(map(_names_a_setting, objects)):  # an email or a web request has a body too
                reason = {"body": "names no setting"} if objects else {}
                entry, row = replace(entry, passed_over={**entry.passed_over, **reason}), row.without(["body"])
        return replace(_with_prompt(entry, row, columns), settings=_settings(row, columns))
    except InputError as error:
        return replace(entry, error=str(error))
    except RecursionError:
        return replace(entry, error="the nesting is too deep")


def unused_settings(names: Iterable[str], columns: Columns) -> list[str]:
    """The columns that are named like a setting. They may be data, so they are not obeyed."""
    settings = {*_SETTINGS, "max_new_tokens", "system"} - {*columns.sources}
    return [name for name in names if fold(name).replace("-", "_").replace(" ", "_") in settings]


class _Fields:
    """A row's values, by name in any letter case. An empty cell is None."""

    def __init__(self, cells: Cells, from_table: bool) -> None:
        self.cells, self.from_table = cells, from_table
        self._values: dict[str, list[Any]] = {}
        for name, value in cells:
            self._values.setdefault(fold(name), []).append(value)

    def get(self, name: str) -> Any:
        value, *others = self._values.get(name, [None])
        if others:
            raise InputError(f"more than one field is named {name!r}")
        return None if self.from_table and not (value and value.strip()) else value

    def filled(self, name: str) -> list[Any]:
        """The values of all fields of this name, where they are not empty."""
        values = self._values.get(name, ())
        return [value for value in values if (value.strip() if self.from_table else value is not None)]

    def has(self, name: str) -> bool:
        return name in self._values

    def is_repeated(self, name: str) -> bool:
        return len(self._values.get(name, ())) > 1

    def without(self, names: Collection[str]) -> "_Fields":
        if not any(name in self._values for name in names):
            return self
        return _Fields([cell for cell in self.cells if fold(cell[0]) not in names], self.from_table)

    def nested(self, name: str) -> Any:
        """A list or an object, which may have been saved as a string of JSON."""
        value = self.get(name)
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} must be JSON, got {reprlib.repr(value)}") from error


def _has_plain_prompt(row: _Fields) -> bool:
    ids = () if row.from_table else row.filled("prompt_token_ids")
    return bool(ids) or any(isinstance(text, str) for text in row.filled("prompt"))


def _why_data(name: str, row: _Fields, columns: Columns) -> str | None:
    """Why a field beside a plain prompt is not read. Exports use these names too, and their prompts must still run."""
    values = row.filled(name)
    if name == "body":
        values = [value for value in values if _is_object(value) and _names_a_setting(value)]
    if name == "prompt_token_ids" and not row.from_table:
        return None
    if row.is_repeated(name) and (values or name != "body"):
        return "names more than one field"
    if not values or name == "messages":
        return None
    try:
        value = row.nested(name)
    except InputError:
        return "is not JSON"
    if name == "prompt_token_ids":
        if columns.chat:
            return "cannot go through a chat template"
        return None if value and _is_ids(value) else "is not a list of token ids"
    if not isinstance(value, dict):
        return "is not a JSON object"
    if name == "body":
        others = (key for key in value if value[key] is not None and key != "model" and not _is_like_a_setting(key))
        return next((f"has {reprlib.repr(key)}, which is no setting" for key in others), None)
    return None


def _carried(row: _Fields, columns: Columns) -> dict[str, Any]:
    keep = {fold(name) for name in columns.keep}
    carried: dict[str, Any] = {}
    for name, value in row.cells:
        folded = fold(name)
        if folded in _ID_FIELDS:
            carried.setdefault(name if folded in carried else folded, value)
        elif folded in keep or ("*" in keep and folded not in columns.sources):
            if name in carried:
                raise InputError(f"more than one field is named {name!r}")
            carried[name] = value
    # Python writes a missing number as NaN, which other readers of JSON refuse.
    return json.loads(json.dumps(carried), parse_constant=lambda _: None) if carried else carried


def _completion(row: _Fields, name: str) -> Any:
    value = row.get(fold(name))
    if not (value and (isinstance(value, str) or _is_ids(value))):
        raise InputError(f"{name!r} must hold a completion, as text or token ids, got {reprlib.repr(value)}")
    return value


def _with_prompt(entry: PromptEntry, row: _Fields, columns: Columns) -> PromptEntry:
    name = columns.sources[0]
    text = row.nested(name) if name == "messages" and row.from_table else row.get(name)
    ids = row.nested("prompt_token_ids") if columns.prompt is None else None
    if text is None and ids is None and columns.prompt is None and (messages := row.nested("messages")) is not None:
        return replace(entry, messages=_messages("messages", messages))
    if text is None and ids is None:
        if row.from_table:
            raise InputError("the prompt is empty")
        wanted = "'prompt' or 'prompt_token_ids' or 'messages'" if columns.prompt is None else repr(columns.prompt)
        raise InputError(f"no {wanted} in {reprlib.repr(dict(row.cells))}. Name the field with --prompt-column")
    if ids is None and isinstance(text, list) and text and isinstance(text[0], dict):
        return replace(entry, messages=_messages(name, text))
    if text is not None and not isinstance(text, str):
        raise InputError(f"{name} must be a string, got {reprlib.repr(text)}")
    if ids is not None and not _is_ids(ids):
        raise InputError(f"prompt_token_ids must be a list of integers, got {reprlib.repr(ids)}")
    if not (text if ids is None else ids):
        raise InputError("the prompt is empty")
    return replace(entry, text=text, token_ids=ids)


def _is_request(row: _Fields) -> bool:
    return isinstance(row.get("body"), dict) or bool(row.get("url") and row.get("method"))


def _with_request(entry: PromptEntry, row: _Fields) -> PromptEntry:
    body, method = row.get("body"), row.get("method")
    if not isinstance(body, dict):
        raise InputError(f"body must be a JSON object, got {reprlib.repr(body)}")
    if method is not None and str(method).upper() != "POST":
        raise InputError(f"method must be POST, got {reprlib.repr(method)}")
    if row.get("sampling_params") is not None:
        raise InputError("a request in OpenAI's format takes its settings in body, not in sampling_params")
    url = row.get("url") or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
    if url in ("/v1/chat/completions", "/chat/completions"):
        return replace(entry, body=body, messages=_messages("body.messages", body.get("messages")))
    if url not in ("/v1/completions", "/completions"):
        raise InputError(f"url must be /v1/chat/completions or /v1/completions, got {reprlib.repr(url)}")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and not _is_ids(prompt):
        prompt = prompt[0]
    if "messages" in body or not (isinstance(prompt, str) or _is_ids(prompt)):
        raise InputError(f"{url} needs one prompt in body.prompt and no messages, got {reprlib.repr(body)}")
    return (
        replace(entry, body=body, text=prompt)
        if isinstance(prompt, str)
        else replace(entry, body=body, token_ids=prompt)
    )


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _messages(name: str, value: object) -> list[Any]:
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        raise InputError(f"{name} must be a list of objects with a role and content, got {reprlib.repr(value)}")
    for at, message in enumerate(value):
        if not isinstance(role := message.get("role"), str) or not role:
            raise InputError(f"{name}[{at}] needs a role, such as 'user', and has {reprlib.repr(message)}")
        # A template may have roles of its own, so only what looks like a slip is refused without it.
        if role not in ROLES and (near := difflib.get_close_matches(fold(role[:80]), ROLES, 1, 0.75)):
            raise InputError(f"{name}[{at}] has the unknown role {reprlib.repr(role)}. Did you mean {near[0]!r}?")
    return value


def _is_object(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))


def _names_a_setting(body: dict[str, Any] | str) -> bool:
    """A misspelt setting counts, and so does one in broken JSON, so that both are refused."""
    return any(map(_is_like_a_setting, re.findall(r"(\w{1,80})[\"']?\s*:", body) if isinstance(body, str) else body))


@lru_cache(maxsize=1024)
def _is_like_a_setting(key: str) -> bool:
    return bool(difflib.get_close_matches(key[:80], _SETTINGS, 1, 0.75))


def _settings(row: _Fields, columns: Columns) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in _SETTINGS_FIELDS:
        if row.get(name) is None or name in columns.sources:
            continue
        if not isinstance(given := row.nested(name), dict):
            raise InputError(f"{name} must be a JSON object, got {reprlib.repr(given)}")
        for key, own in given.items():
            key = "max_tokens" if key == "max_completion_tokens" else key
            if own is None or key == "model":
                continue
            if key not in declared(SamplingParams):
                near = "".join(
                    f". Did you mean {known!r}?"
                    for known in difflib.get_close_matches(key[:80], declared(SamplingParams), 1)
                )
                raise InputError(f"{name} has the unknown setting {reprlib.repr(key)}{near}")
            if key == "logit_bias" and isinstance(own, dict):  # JSON's keys are strings
                own = {int(token) if token.isdecimal() and len(token) < 20 else token: own[token] for token in own}
            if settings.setdefault(key, own) is not own and settings[key] != own:
                raise InputError(f"{key} is set twice, to different values")
    return settings
