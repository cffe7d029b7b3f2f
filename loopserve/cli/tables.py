"""Finds the header of a CSV or TSV file, and reads its rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from loopserve.cli.terminal import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_NO_DELIMITER = "\0"  # never occurs in text
_LONGEST_CELL = 2**31 - 1
_COLUMN_NAME = re.compile(r"(?:[^\W\d][\w.:-]*(?: [\w.:-]+){0,2})?")
_SAMPLE_ROWS = 20
_USUAL_COLUMNS = frozenset(
    ("id", "custom_id", "input", "instruction", "problem", "prompts", "query", "question", "text")
)


class Header(NamedTuple):
    at: int
    """The index of the header's line."""
    delimiter: str
    names: list[str]


class Row(NamedTuple):
    line: int
    cells: list[tuple[str, str]]
    """Each named column, with its cell."""
    error: str | None = None


def find_header(lines: Sequence[str], columns: Sequence[str]) -> Header | None:
    """The first line with a cell that is one of `columns`, the earlier preferred. Titles may stand above it."""
    csv.field_size_limit(_LONGEST_CELL)
    declared = _SEP_LINE.fullmatch(lines[0])
    for column in columns:
        for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
            for delimiter in declared[1] if declared else _DELIMITERS:
                if delimiter in ' "':
                    continue
                names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
                if column in names:
                    # A spreadsheet quotes only its own separator, and a single column does not show which that is.
                    return Header(at, delimiter if len(names) > 1 else _NO_DELIMITER, names)
    return None


def starts_as_table(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether the header is plain to see, so that prose which contains "prompt" is not taken for one."""
    header = find_header(lines, columns)
    if header is None:
        return False
    return header.delimiter == "\t" or (header.at == 0 and not any(" " in name for name in header.names))


def has_table_shape(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether rows of even width follow a header, even one that lacks the prompt's column but has a usual one."""
    if _SEP_LINE.fullmatch(lines[0]):
        return True
    if (header := find_header(lines, columns)) is None:
        return not _USUAL_COLUMNS.isdisjoint(_even_header(lines))
    if header.delimiter == _NO_DELIMITER and header.at and lines[header.at - 1].strip():
        return False  # a word in a list of words, since no blank line sets a title apart
    if f"{header.delimiter} " in lines[header.at] and any(" " in name for name in header.names):
        return False  # a sentence
    widths = [len(row) for row in _sample(lines[header.at :], header.delimiter)]
    return len(widths) > 1 and 2 * widths[1:].count(widths[0]) >= len(widths) - 1


def may_be_table(lines: Sequence[str], columns: Sequence[str]) -> bool:
    return find_header(lines, columns) is not None or bool(_even_header(lines))


def _even_header(lines: Sequence[str]) -> list[str]:
    """The first row, if its cells could name columns and the rows below are as wide."""
    for delimiter in _DELIMITERS:
        names, *rows = _sample(lines, delimiter) or [[]]
        is_even = len(names) > 1 and bool(rows) and all(len(row) == len(names) for row in rows)
        if is_even and all(map(_COLUMN_NAME.fullmatch, names)):
            return _names(names)
    return []


def read_rows(lines: Sequence[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """Each row that is not blank, under the header that has one of `columns`."""
    header = find_header(lines, columns)
    if header is None:
        first = next((line for line in lines if line.strip()), "")
        raise InputError(
            f"{name} has no column named {columns[0]!r}: its first row is {first[:80]!r}. "
            "Name the column with --prompt-column, or take each line as a prompt with --input-format text"
        )
    column = next(column for column in columns if column in header.names)
    if header.names.count(column) > 1:
        raise InputError(f"{name}, line {header.at + 1}: more than one column is named {column!r}")
    rows = _rows(lines, header, name)
    _, names = next(rows)
    named = max(at for at, cell in enumerate(names, 1) if cell.strip())
    for number, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        error = None
        if len(cells) > len(names) and any(cell.strip() for cell in cells[named:]):
            error = (
                f"{len(cells)} cells under a header of {len(names)}. "
                f"Put double quotes around text that contains {header.delimiter!r}"
            )
        pairs = zip(names, cells + [""] * len(names), strict=False)
        yield Row(number, [(key.strip(), cell.strip(" \t")) for key, cell in pairs if key.strip()], error)


def _sample(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    rows = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter)
    return list(islice((row for row in rows if any(cell.strip() for cell in row)), _SAMPLE_ROWS))


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _rows(lines: Sequence[str], header: Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it, each with the number of its first line."""
    source = (f"{line}\n" for line in lines[header.at :])
    # Unless the reader is strict, a quote that is never closed swallows the rows after it.
    reader = csv.reader(source, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.at + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.at + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {number}: a cell starts with a double quote and does not end with one. "
            'Quote the whole cell, and write each quote inside it as ""'
        ) from error
