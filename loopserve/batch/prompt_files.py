"""Reads prompts from text lines, JSON Lines, a JSON array, CSV or TSV."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loopserve.batch.messages import note
from loopserve.batch.prompt_rows import Columns, PromptEntry, parse_row, refuse_bad_rows
from loopserve.batch.row_settings import setting_name
from loopserve.batch.tables import SEP_LINE, Row, find_header, fold, read_rows
from loopserve.batch.text_files import file_name, read_text, split_lines
from loopserve.errors import InputError
from loopserve.settings.checks import Checker

_FORMATS = ("auto", "jsonl", "csv", "tsv", "text")
_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
}
_JSON_START = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([{"]|$))""")
_ONE_OBJECT = 'each line must be one JSON object, such as {"prompt": "12+34="}'


def read_prompts(
    path: str | Path, columns: Columns | None = None, form: str | None = None, encoding: str | None = None
) -> list[PromptEntry]:
    """Every prompt of a file, in order. `-` is standard input. Raises `InputError`, which names file and line."""
    entries = read_entries(Path(path), columns or Columns(), form, encoding)
    refuse_bad_rows([entry for entry in entries if entry.error is not None])
    return entries


def read_entries(
    path: Path, columns: Columns, form: str | None = None, encoding: str | None = None
) -> list[PromptEntry]:
    """Every row of a file, in order, bad ones included. A fault of the whole file raises `InputError`."""
    form = Checker(InputError).choice("--input-format", "auto" if form is None else form.lower(), _FORMATS)
    name = file_name(path)
    lines = split_lines(read_text(path, encoding, ", or name its encoding, as in --encoding cp1252"))
    data = _without_fence(lines)
    if (first_line := next((line for line in data if line.strip()), None)) is None:
        raise InputError(f"{name} holds no prompts")
    if form == "auto":
        form = _SUFFIXES.get(path.suffix.lower()) or _format_of_first_line(first_line, path, columns)
    if form == "text":
        if columns.flags:
            wanted = columns.flags[0][1]
            raise InputError(
                f"{name} is read as lines of text, which have no answers or other columns, such as {wanted!r}"
            )
        return [PromptEntry(origin, line) for origin, line in _filled(lines, name)]
    if form != "jsonl":
        rows = list(read_rows(data, name, columns.sources))
    elif first_line.lstrip().startswith("["):
        rows = [_json_row(origin, item, _item_object) for origin, item in _array_items(data, name)]
    else:
        rows = [_json_row(origin, line, _line_object) for origin, line in _filled(data, name)]
    if not rows:
        raise InputError(f"{name} holds no prompts")
    if names := dict.fromkeys(key for row in rows for key, _ in row.cells):
        _check_names(list(names), name, columns)
    return list(_without_repeated_ids(parse_row(row, columns, from_table=form != "jsonl") for row in rows))


def _format_of_first_line(line: str, path: Path, columns: Columns) -> str:
    """The format of a pipe, or of a file without a known suffix. A .txt file is text unless a flag names a column."""
    is_json = _JSON_START.match(line) is not None
    if columns.flags:
        return "jsonl" if is_json else "csv"
    header = None if is_json else find_header([line], columns.sources)
    is_sentence = header is not None and header.is_spaced and any(" " in name for name in header.names)
    if path.suffix.lower() == ".txt":  # which is also how Excel names a table with tabs
        has_prompt_field = is_json and any(f'"{name}"' in line for name in columns.sources)
        if not has_prompt_field and (header is None or is_sentence or len(header.names) == 1):
            return "text"
    elif not is_sentence:
        return "jsonl" if is_json else "csv" if header or SEP_LINE.fullmatch(line) else "text"
    raise InputError(
        f"{file_name(path)} starts with a line that may be a prompt, or may name the prompts' column. "
        f"Give --input-format text or {'jsonl' if is_json else 'csv'}"
    )


def _filled(lines: Sequence[str], name: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, without its end. Files that were joined have a byte-order mark for each part."""
    bare = (line.removeprefix("\ufeff").rstrip("\r\n") for line in lines)
    return ((f"{name}, line {number}", line) for number, line in enumerate(bare, 1) if line.strip())


def _without_fence(lines: list[str]) -> list[str]:
    """Blanks a Markdown code fence that was copied along with the data. Line numbers stay."""
    filled = [at for at, line in enumerate(lines) if line.strip()]
    if filled and lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":
        return ["\n" if at in (filled[0], filled[-1]) else line for at, line in enumerate(lines)]
    return lines


def _json_row(origin: str, value: Any, as_object: Callable[[Any], dict[str, Any]]) -> Row:
    try:
        return Row(origin, list(as_object(value).items()))
    except InputError as error:
        return Row(origin, (), str(error))


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep only the last value of a repeated key."""
    if len(found := dict(pairs)) < len(pairs):
        seen: dict[str, int] = {}
        repeated = next(key for at, (key, _) in enumerate(pairs) if seen.setdefault(key, at) != at)
        raise InputError(f"more than one field is named {reprlib.repr(repeated)}")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_repeats)


def _parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, InputError):
        raise
    except (ValueError, RecursionError) as error:
        raise InputError("a number is too long, or the nesting is too deep") from error


def _array_items(lines: Sequence[str], name: str) -> Iterator[tuple[str, Any]]:
    try:
        items = _parse_json("".join(lines))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {error.lineno}: the file must be one JSON array, or have one JSON object a line "
            f"(column {error.colno}: {error.msg}). If each line is a prompt, give --input-format text"
        ) from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return ((f"{name}, item {number}", item) for number, item in enumerate(items, 1))


def _item_object(item: Any) -> dict[str, Any]:
    if not isinstance(item, str | dict):
        raise InputError(f"each item must be a JSON object or a string, got {reprlib.repr(item)}")
    return {"prompt": item} if isinstance(item, str) else item


def _line_object(line: str) -> dict[str, Any]:
    try:
        record = _parse_json(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{_ONE_OBJECT} (column {error.colno}: {error.msg})") from error
    if not isinstance(record, dict):
        raise InputError(f"{_ONE_OBJECT}, not {'an array' if isinstance(record, list) else 'a bare value'}")
    return record


def _check_names(names: Sequence[str], name: str, columns: Columns) -> None:
    """Refuses a flag that names no column, and says which columns are settings."""
    folded = set(map(fold, names))
    for flag, wanted in columns.flags:
        if flag != "--prompt-column" and fold(wanted) not in folded:
            raise InputError(f"{name} has no column named {wanted!r}, only {reprlib.repr(names)}. Check {flag}")
    if settings := [each for each in names if setting_name(each) and fold(each) not in columns.not_settings]:
        note(f"{name}: read as settings: {', '.join(map(repr, settings))}. For data, give --ignore-column NAME.")


def _without_repeated_ids(entries: Iterable[PromptEntry]) -> Iterator[PromptEntry]:
    """Marks the repeats as bad, since readers of OpenAI's format find a result by its `custom_id` alone."""
    first: dict[str, PromptEntry] = {}
    for entry in entries:
        custom_id = entry.carried.get("custom_id") if entry.body else None
        if custom_id is not None and (earlier := first.setdefault(repr(custom_id), entry)) is not entry:
            entry = replace(entry, error=f"custom_id {reprlib.repr(custom_id)} is also that of {earlier.origin}")
        yield entry
