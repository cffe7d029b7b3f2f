"""Reads prompts from text lines, JSON Lines, CSV or TSV."""

import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from loopserve.cli.tables import find_header, read_column
from loopserve.cli.terminal import InputError
from loopserve.cli.text_files import file_name, read_lines

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_JSON_START = re.compile(r'\s*\[?\s*\{.*"prompt(_token_ids)?"\s*:', re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class PromptEntry:
    origin: str
    """Where it came from, for messages: `sums.csv, line 3`."""
    text: str | None = None
    token_ids: list[int] | None = None
    """If given, these are the prompt, and `text` only labels them."""

    @property
    def prompt(self) -> str | dict[str, list[int]]:
        """The prompt as the engine takes it."""
        return (self.text or "") if self.token_ids is None else {"prompt_token_ids": self.token_ids}


def read_prompts(path: str | Path) -> list[PromptEntry]:
    """Every prompt of a file, in order. `-` is standard input. Raises `InputError`, which names file and line."""
    path = Path(path)
    name, suffix, lines = file_name(path), path.suffix.lower(), read_lines(path)
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        entries = []
    elif suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and _JSON_START.match(first)):
        entries = [_json_entry(line, origin) for origin, line in _filled(_unfenced(lines), name)]
    elif suffix in _TABLE_SUFFIXES or _looks_like_table(lines):
        entries = [PromptEntry(f"{name}, line {number}", text) for number, text in read_column(_unfenced(lines), name)]
    else:
        entries = [PromptEntry(origin, line.strip(" \t")) for origin, line in _filled(lines, name)]
    if not entries:
        raise InputError(f"{name} holds no prompts")
    return entries


def _filled(lines: Sequence[str], name: str) -> Iterator[tuple[str, str]]:
    return ((f"{name}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _unfenced(lines: list[str]) -> list[str]:
    """Blanks a Markdown code fence that was copied along with the data. Line numbers stay."""
    filled = [at for at, line in enumerate(lines) if line.strip()]
    first, last = filled[0], filled[-1]
    if lines[first].startswith("```") and lines[last].strip() == "```":
        return ["" if at in (first, last) else line for at, line in enumerate(lines)]
    return lines


def _looks_like_table(lines: Sequence[str]) -> bool:
    """Detects a table in a .txt file or a pipe, without taking prose that contains "prompt" for a header."""
    header = find_header(lines)
    if header is None:
        return False
    return header.delimiter == "\t" or (header.at == 0 and not any(" " in name for name in header.names))


def _json_entry(line: str, origin: str) -> PromptEntry:
    wanted = 'each line must be one JSON object, such as {"prompt": "12+34="}'
    if line.lstrip().startswith("["):
        raise InputError(f"{origin}: {wanted}, not an array")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{origin}: {wanted} (column {error.colno}: {error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: a number is too long, or the nesting is too deep") from error
    if not isinstance(record, dict):
        raise InputError(f"{origin}: {wanted}, not a bare value")
    text, ids = _field(record, "prompt", origin), _field(record, "prompt_token_ids", origin)
    if text is None and ids is None:
        raise InputError(f"{origin}: no 'prompt' or 'prompt_token_ids' in {reprlib.repr(record)}")
    if text is not None and not isinstance(text, str):
        raise InputError(f"{origin}: prompt must be a string, got {reprlib.repr(text)}")
    if ids is not None and not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise InputError(f"{origin}: prompt_token_ids must be a list of integers, got {reprlib.repr(ids)}")
    if not (text if ids is None else ids):
        raise InputError(f"{origin}: the prompt is empty")
    return PromptEntry(origin, text, ids)


def _field(record: dict[str, object], name: str, origin: str) -> object:
    values = [value for key, value in record.items() if key.strip().casefold() == name]
    if len(values) > 1:
        raise InputError(f"{origin}: more than one field is named {name!r}")
    return values[0] if values else None
