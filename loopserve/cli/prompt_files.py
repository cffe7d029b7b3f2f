"""Reads prompts from text lines, JSON Lines, a JSON array, CSV or TSV."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loopserve.checks import Checker
from loopserve.cli.prompt_rows import Columns, PromptEntry, fold, parse_row, refuse_bad_rows, unused_settings
from loopserve.cli.tables import find_header, has_table_shape, may_be_table, read_rows, starts_as_table
from loopserve.cli.terminal import InputError, count, note
from loopserve.cli.text_files import file_name, read_lines

_FORMATS = ("auto", "jsonl", "csv", "tsv", "text")
_SUFFIXES = {".csv": "csv", ".tsv": "csv", ".tab": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_JSON_PROMPT = re.compile(r'\s*\[?\s*\{.*"(prompt|prompt_token_ids|messages)"\s*:', re.IGNORECASE)
_JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*(["'][^"'\n]*["']\s*:|\})|\s*\[\s*"[^\n]*"\s*[,\]]""")
_LIST_IN_CELL = re.compile(r"\[\s*(\{|\d+(,\s*\d+)*\](?! ))")
_ONE_OBJECT = 'each line must be one JSON object, such as {"prompt": "12+34="}'


def read_prompts(path: str | Path) -> list[PromptEntry]:
    """Every prompt of a file, in order. `-` is standard input. Raises `InputError`, which names file and line."""
    entries = read_entries(Path(path), Columns())
    refuse_bad_rows([entry for entry in entries if entry.error is not None])
    return entries


def read_entries(path: Path, columns: Columns, form: str = "auto") -> list[PromptEntry]:
    """Every row of a file, in order, bad ones included. A fault of the whole file raises `InputError`."""
    form = Checker(InputError).choice("--input-format", form.lower(), _FORMATS)
    name, lines = file_name(path), read_lines(path)
    if not any(line.strip() for line in _unfenced(lines)):
        raise InputError(f"{name} holds no prompts")
    if form == "auto":
        form = _SUFFIXES.get(path.suffix.lower()) or _detect(_unfenced(lines), columns, path.suffix.lower() == ".txt")
    names: dict[str, None] = {}
    if form == "jsonl":
        entries = list(_json_entries(_unfenced(lines), name, columns, names))
    elif form != "text":
        entries = list(_table_entries(_unfenced(lines), name, columns, names))
    elif columns.prompt is not None:
        raise InputError("--prompt-column needs a table or JSON Lines, not text lines")
    elif columns.answer is not None:
        raise InputError(
            f"{name} is read as lines of text, which have no answers. It needs to be JSON Lines, or a table under a "
            f"header such as: prompt,{columns.answer}"
        )
    else:
        entries = [PromptEntry(origin, line.strip(" \t")) for origin, line in _filled(lines, name)]
    if not entries:
        raise InputError(f"{name} holds no prompts")
    _check_names(list(names), name, columns)
    _note_passed_over(entries)
    return list(_without_repeated_ids(entries))


def _detect(lines: Sequence[str], columns: Columns, named_text: bool) -> str:
    """A name that says text needs stronger signs of another format than a pipe does."""
    first = [line for line in lines if line.strip()][:3]
    sure_of_text = named_text and columns.prompt is None
    if _JSON_PROMPT.match(first[0]):
        return "jsonl"
    starts_as_json = _JSON_START.match("\n".join(first)) and not _is_json_then_prose(first[0])
    if not sure_of_text and (starts_as_json or any(map(_JSON_PROMPT.match, first))):
        return "jsonl"
    # "Messages" is an ordinary word. It heads a column only if there are lists to fill it.
    sources = columns.sources if any(map(_LIST_IN_CELL.search, lines)) else columns.sources[:1]
    sources = (*sources, *columns.usual)
    if columns.prompt is not None or starts_as_table(lines, sources):
        return "csv"
    if sure_of_text:
        return "text"
    if not has_table_shape(lines, sources):
        if may_be_table(lines, sources):
            note("Each line is read as a prompt. If this is a table, name its column with --prompt-column.")
        return "text"
    if header := find_header(lines, sources):  # a list of words may have "prompt" among them
        note(f"Line {header.at + 1} is read as a table's header. If each line is a prompt, add --input-format text.")
    return "csv"


def _is_json_then_prose(line: str) -> bool:
    """As in the prompt `["b", "a"] sorted is`."""
    try:
        end = json.JSONDecoder().raw_decode(line.strip())[1]
    except (ValueError, RecursionError):
        return False
    return line.strip()[end:].lstrip(" \t,")[:1] not in ("", "{", "[")


def _note_passed_over(entries: Sequence[PromptEntry]) -> None:
    for name in dict.fromkeys(name for entry in entries for name in entry.passed_over):
        first, *others = (entry for entry in entries if name in entry.passed_over)
        more = f" It is also passed over in {count(len(others), 'other row')}." if others else ""
        note(f"{first.origin}: {name} {first.passed_over[name]}, so it is not used.{more}")


def _filled(lines: Sequence[str], name: str) -> Iterator[tuple[str, str]]:
    return ((f"{name}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _unfenced(lines: list[str]) -> list[str]:
    """Blanks a Markdown code fence that was copied along with the data. Line numbers stay."""
    filled = [at for at, line in enumerate(lines) if line.strip()]
    if filled and lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":
        return ["" if at in (filled[0], filled[-1]) else line for at, line in enumerate(lines)]
    return lines


def _table_entries(lines: Sequence[str], name: str, columns: Columns, names: dict[str, None]) -> Iterator[PromptEntry]:
    """Also collects the columns' names in `names`."""
    for row in read_rows(lines, name, columns.sources):
        names.update((key, None) for key, _ in row.cells)
        entry = parse_row(f"{name}, line {row.line}", row.cells, columns, from_table=True)
        yield replace(entry, error=row.error) if row.error else entry


def _json_entries(lines: Sequence[str], name: str, columns: Columns, names: dict[str, None]) -> Iterator[PromptEntry]:
    """Also collects the fields' names in `names`."""
    if next(line for line in lines if line.strip()).lstrip().startswith("["):
        rows: Iterable[tuple[str, Any]] = _array_items(lines, name)
        as_object: Callable[[Any], dict[str, Any]] = _item_object
    else:
        rows, as_object = _filled(lines, name), _json_object
    for origin, row in rows:
        try:
            record = as_object(row)
            names.update(dict.fromkeys(record))
            yield parse_row(origin, list(record.items()), columns)
        except InputError as error:
            yield PromptEntry(origin, error=str(error))


def _array_items(lines: Sequence[str], name: str) -> list[tuple[str, Any]]:
    try:
        items = json.loads("\n".join(lines))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {error.lineno}: the file must be one JSON array, or have one JSON object a line "
            f"(column {error.colno}: {error.msg})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: a number is too long, or the nesting is too deep") from error
    return [(f"{name}, item {number}", item) for number, item in enumerate(items, 1)]


def _item_object(item: Any) -> dict[str, Any]:
    if not isinstance(item, str | dict):
        raise InputError(f"each item must be a JSON object or a string, got {reprlib.repr(item)}")
    return {"prompt": item} if isinstance(item, str) else item


def _json_object(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{_ONE_OBJECT} (column {error.colno}: {error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise InputError("a number is too long, or the nesting is too deep") from error
    if not isinstance(record, dict):
        raise InputError(f"{_ONE_OBJECT}, not {'an array' if isinstance(record, list) else 'a bare value'}")
    return record


def _check_names(names: Sequence[str], name: str, columns: Columns) -> None:
    folded = set(map(fold, names))
    for wanted in columns.keep:
        if wanted != "*" and fold(wanted) not in folded:
            raise InputError(f"--keep-column: {name} has no column named {wanted!r}, only {reprlib.repr(names)}")
    if columns.completion is not None and fold(columns.completion) not in folded:
        wanted = columns.completion
        raise InputError(f"--completion-column: {name} has no column named {wanted!r}, only {reprlib.repr(names)}")
    if columns.answer is not None and names and fold(columns.answer) not in folded:
        raise InputError(
            f"{name} has no column named {columns.answer!r}, only {reprlib.repr(names)}. Name it with --answer-column"
        )
    if unused := unused_settings(names, columns):
        note(
            f"{name}: not used as a setting: {', '.join(map(repr, unused))}. "
            "A row's settings go in sampling_params, and its system message in messages."
        )


def _without_repeated_ids(entries: Sequence[PromptEntry]) -> Iterator[PromptEntry]:
    """Marks the repeats as bad, since readers of OpenAI's format find a result by its `custom_id` alone."""
    first: dict[str, PromptEntry] = {}
    for entry in entries:
        own = entry.carried.get("custom_id") if entry.body else None
        if own is not None and (earlier := first.setdefault(repr(own), entry)) is not entry:
            entry = replace(entry, error=f"custom_id {reprlib.repr(own)} is also that of {earlier.origin}")
        yield entry
