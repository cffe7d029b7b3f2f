"""Finds the header of a CSV or TSV file, and reads its rows."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from loopserve.batch.messages import count, note
from loopserve.errors import InputError

SEP_LINE = re.compile(r'"?sep=([^ "\r\n])"?[,;\s]*', re.IGNORECASE)
"""A first line that tells Excel the separator."""

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_NO_DELIMITER = "\0"  # never occurs in text
_LONGEST_CELL = 2**31 - 1


class Header(NamedTuple):
    at: int
    """The index of the header's line."""
    delimiter: str
    names: list[str]
    is_spaced: bool
    """Whether a space follows each separator. Such spaces are then part of the separator in every row."""


class Row(NamedTuple):
    """A row of a table, or a JSON object."""

    origin: str
    cells: Sequence[tuple[str, Any]]
    """Each named column or field, with its value."""
    error: str | None = None


def fold(name: str) -> str:
    """A column's name, without the letter case and the spaces around it."""
    return name.strip().casefold()


def find_header(lines: Sequence[str], columns: Collection[str]) -> Header | None:
    """The first line with a cell that is one of `columns`."""
    csv.field_size_limit(_LONGEST_CELL)
    declared = SEP_LINE.fullmatch(lines[0])
    for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in declared[1] if declared else _DELIMITERS:
            names = list(map(fold, _cells(line, delimiter)))
            if not any(name in columns for name in names):
                continue
            if len(names) == 1:  # the separator is unknown, so unquoted cells may hold any of them
                return Header(at, _NO_DELIMITER, names, is_spaced=False)
            return Header(at, delimiter, names, line.count(f"{delimiter} ") >= sum(map(bool, names[1:])) > 0)
    return None


def read_rows(lines: Sequence[str], name: str, columns: Sequence[str]) -> Iterator[Row]:
    """Each row that is not blank, under the header that has one of `columns`. Cells keep their spaces."""
    header = find_header(lines, columns)
    if header is None:
        first = next(line.strip() for line in lines if line.strip())
        raise InputError(
            f"{name} has no column named {columns[0]!r}: its first row is {first[:80]!r}. "
            "Name the column with --prompt-column, or take each line as a prompt with --input-format text"
        )
    column = next(column for column in columns if column in header.names)
    if header.names.count(column) > 1:
        raise InputError(f"{name}, line {header.at + 1}: more than one column is named {column!r}")
    _check_title(lines, header, name)
    rows = _rows(lines, header, name)
    names = [cell.strip() for cell in next(rows)[1]]
    last_named = max(at for at, cell in enumerate(names, 1) if cell)
    for number, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        error = None
        if len(cells) > len(names) and any(cell.strip() for cell in cells[last_named:]):
            error = (
                f"{len(cells)} cells under a header of {len(names)}. "
                f"Put double quotes around text that contains {header.delimiter!r}"
            )
        pairs = zip(names, cells + [""] * len(names), strict=False)
        yield Row(f"{name}, line {number}", [(key, cell) for key, cell in pairs if key], error)


def _check_title(lines: Sequence[str], header: Header, name: str) -> None:
    """Refuses a header under full rows. It may be a row of data that says "prompt", and those rows would be lost."""
    above = (line for line in lines[: header.at] if not SEP_LINE.fullmatch(line))
    widths = [sum(bool(cell.strip()) for cell in _cells(line, header.delimiter)) for line in above]
    if len(header.names) > 1 and widths[-2:] == [len(header.names)] * 2:
        raise InputError(
            f"{name}, line {header.at + 1} names the prompt's column, but full rows stand above it. "
            "Name the column with --prompt-column, or put an empty row between a title and the header"
        )
    if title_lines := sum(map(bool, widths)):
        note(f"{name}: the header is line {header.at + 1}, under a title of {count(title_lines, 'line')}.")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _rows(lines: Sequence[str], header: Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it, each with the number of its first line."""
    # Unless the reader is strict, a quote that is never closed swallows the rows after it.
    reader = csv.reader(lines[header.at :], delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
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
