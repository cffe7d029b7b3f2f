"""What a row of a batch file means: its prompt, its settings, and the fields that go on to the results."""

import difflib
import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from loopserve.batch.messages import count
from loopserve.batch.row_settings import cell_value, collect_settings, setting_name
from loopserve.batch.tables import Row, fold
from loopserve.errors import InputError
from loopserve.inputs import ROLES

_ID_FIELDS = ("id", "custom_id")
_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
_MOST_LISTED = 20

QUESTION_COLUMNS = ("question", "problem")
"""What data sets with answers usually call their prompts."""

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
    """What replaces the flags for this row: fields of `SamplingParams`, and the other names of `row_settings`."""
    body: Mapping[str, Any] | None = None
    """The request, if the row is in OpenAI's batch format. The fields above then only label it."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """The fields to copy to the results."""
    error: str | None = None
    """Why the row cannot run."""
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
    completion: str | None = None
    answer: str | None = None
    usual: Sequence[str] = ()
    """Further columns to take the prompt from, if none is named and a row has no standard one."""
    ignore: Sequence[str] = ()
    """Columns that are data, whatever their names."""

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The columns that may hold the prompt."""
        return (*_PROMPT_FIELDS, *self.usual) if self.prompt is None else (fold(self.prompt),)

    @cached_property
    def flags(self) -> list[tuple[str, str]]:
        """Each flag that names a column, with that name."""
        single = {"--prompt-column": self.prompt, "--completion-column": self.completion}
        return [
            *((flag, name) for flag, name in (*single.items(), ("--answer-column", self.answer)) if name is not None),
            *(("--keep-column", name) for name in self.keep if name != "*"),
            *(("--ignore-column", name) for name in self.ignore),
        ]

    @cached_property
    def not_settings(self) -> set[str]:
        """The columns that a flag gives another role. A kept column is still a setting, so results can show it."""
        return {fold(name) for flag, name in self.flags if flag != "--keep-column"}


def refuse_bad_rows(bad: Sequence[PromptEntry]) -> None:
    lines = [f"{entry.origin}: {entry.error}" for entry in bad[:_MOST_LISTED]]
    if len(bad) > 1:
        lines.append(f"{count(len(bad), 'bad row')} in all. --skip-bad-rows lists every one, and runs the others")
    if bad:
        raise InputError("\n".join(lines))


def parse_row(source: Row, columns: Columns, *, from_table: bool) -> PromptEntry:
    """A bad row gives an entry with an `error`. In a table, lists and objects are JSON within a cell."""
    entry, row = PromptEntry(source.origin, error=source.error), _Fields(source.cells, from_table)
    try:
        entry = replace(entry, carried=_carried(row, columns))
        if columns.answer is not None:
            entry = replace(entry, answer=row.get(fold(columns.answer)))
        if columns.completion is not None:
            entry = replace(entry, completion=_completion(row, columns.completion))
        if columns.ignore:
            ignored = set(map(fold, columns.ignore))
            row = _Fields([cell for cell in source.cells if fold(cell[0]) not in ignored], from_table)
        if not from_table and all(row.get(name) is None for name in columns.sources) and _is_request(row):
            entry = replace(entry, body={})
            return _with_request(entry, row, columns)
        entry_with_prompt = _with_prompt(entry, row, columns)
        settings = collect_settings([*_bare_settings(row, columns), *_nested_settings(row, columns)])
        return replace(entry_with_prompt, settings=settings) if settings else entry_with_prompt
    except InputError as error:
        return replace(entry, error=source.error or str(error))
    except RecursionError:
        return replace(entry, error="the nesting is too deep")


class _Fields:
    """A row's values, by name in any letter case. An empty cell is None."""

    def __init__(self, cells: Cells, from_table: bool) -> None:
        self.cells, self.from_table = cells, from_table
        self.values: dict[str, list[Any]] = {}
        for name, value in cells:
            self.values.setdefault(fold(name), []).append(value)

    def get(self, name: str) -> Any:
        value, *others = self.values.get(name, [None])
        if others:
            raise InputError(f"more than one field is named {name!r}")
        return None if self.from_table and not (value and value.strip()) else value

    def nested(self, name: str) -> Any:
        """A list or an object, which may have been saved as a string of JSON."""
        value = self.get(name)
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} must be JSON, got {reprlib.repr(value)}") from error


def _sources(row: _Fields, columns: Columns) -> tuple[str, ...]:
    """The fields of this row that may hold its prompt."""
    if columns.prompt is not None or not columns.usual:
        return columns.sources
    first = next((name for name in columns.sources if name in row.values), None)
    return (first,) if first is not None and first in columns.usual else _PROMPT_FIELDS


def _carried(row: _Fields, columns: Columns) -> dict[str, Any]:
    keep = {fold(name) for name in columns.keep}
    sources = _sources(row, columns) if "*" in keep else ()
    carried: dict[str, Any] = {}
    for name, value in row.cells:
        folded = fold(name)
        if folded in _ID_FIELDS:
            carried.setdefault(name if folded in carried else folded, value)
        elif folded in keep or ("*" in keep and folded not in sources):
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
    name, *alternatives = _sources(row, columns)
    text = row.nested(name) if name == "messages" and row.from_table else row.get(name)
    ids = row.nested("prompt_token_ids") if alternatives else None
    if text is None and ids is None and alternatives and (messages := row.nested("messages")) is not None:
        return replace(entry, messages=_messages("messages", messages))
    if text is None and ids is None:
        if row.from_table:
            raise InputError("the prompt is empty")
        wanted = "'prompt' or 'prompt_token_ids' or 'messages'" if alternatives else repr(columns.prompt or name)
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


def _with_request(entry: PromptEntry, row: _Fields, columns: Columns) -> PromptEntry:
    body, method = row.get("body"), row.get("method")
    if not isinstance(body, dict):
        raise InputError(f"body must be a JSON object, got {reprlib.repr(body)}")
    if method is not None and str(method).upper() != "POST":
        raise InputError(f"method must be POST, got {reprlib.repr(method)}")
    outside = [("sampling_params", row.get("sampling_params")), *(each[1:] for each in _bare_settings(row, columns))]
    for name, value in outside:
        if value is not None:
            raise InputError(f"a request in OpenAI's format takes its settings in body, not in {name}")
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
    text, ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
    return replace(entry, body=body, text=text, token_ids=ids)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _messages(name: str, value: object) -> list[Any]:
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        raise InputError(f"{name} must be a list of objects with a role and content, got {reprlib.repr(value)}")
    for at, message in enumerate(value):
        if not isinstance(role := message.get("role"), str) or not role:
            raise InputError(f"{name}[{at}] needs a role, such as 'user', and has {reprlib.repr(message)}")
        # A chat template may define further roles, so only a likely misspelling is refused here.
        if role not in ROLES and (near := difflib.get_close_matches(fold(role[:80]), ROLES, 1, 0.75)):
            raise InputError(f"{name}[{at}] has the unknown role {reprlib.repr(role)}. Did you mean {near[0]!r}?")
    return value


def _bare_settings(row: _Fields, columns: Columns) -> Iterator[tuple[str, str, Any]]:
    """The fields that are named like a setting, each as its place, key and value."""
    for column, value in row.cells:
        if (name := setting_name(column)) is None or fold(column) in columns.not_settings:
            continue
        if not row.from_table:
            yield column, column, value
        elif value.strip(" "):  # a line break can be a stop string
            yield column, column, cell_value(name, value)


def _nested_settings(row: _Fields, columns: Columns) -> Iterator[tuple[str, str, Any]]:
    """The settings in `sampling_params` and in `body`. A `body` that is plain text, as an email's is, is data."""
    for place in ("body", "sampling_params"):
        if place not in row.values or place in columns.not_settings:
            continue
        if (place == "body" and not any(map(_is_object, row.values[place]))) or row.get(place) is None:
            continue
        try:
            if not isinstance(given := row.nested(place), dict):
                raise InputError(f"{place} must be a JSON object, got {reprlib.repr(given)}")
        except InputError as error:
            raise InputError(f"{error}. If it is data, give --ignore-column {place}") from error
        yield from ((place, key, value) for key, value in given.items())


def _is_object(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))
