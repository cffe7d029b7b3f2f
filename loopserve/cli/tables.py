"""Finds and reads the prompt column of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopserve.cli.terminal import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_NO_DELIMITER = "\0"  # never occurs in text
_LONGEST_CELL = 2**31 - 1


class Header(NamedTuple):
    at: int
    """The index of the header's line."""
    delimiter: str
    names: list[str]


def find_header(lines: Sequence[str]) -> Header | None:
    """The first line with a `prompt` cell. Titles and notes may stand above it."""
    csv.field_size_limit(_LONGEST_CELL)
    declared = _SEP_LINE.fullmatch(lines[0])
    for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in declared[1] if declared else _DELIMITERS:
            if delimiter in ' "':
                continue
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if "prompt" in names:
                # A spreadsheet quotes only its own separator, and a single column does not show which that is.
                return Header(at, delimiter if len(names) > 1 else _NO_DELIMITER, names)
    return None


def read_column(lines: Sequence[str], name: str) -> Iterator[tuple[int, str]]:
    """The line number and the prompt of each row that is not blank."""
    header = find_header(lines)
    if header is None:
        first = next((line for line in lines if line.strip()), "")
        raise InputError(
            f"{name} has no column named 'prompt': its first row is {first[:80]!r}. "
            "Add a header, or name the file .txt to take each line as a prompt"
        )
    if header.names.count("prompt") > 1:
        raise InputError(f"{name}, line {header.at + 1}: more than one column is named 'prompt'")
    column = header.names.index("prompt")
    rows = _rows(lines, header, name)
    _, names = next(rows)
    named = max(at for at, cell in enumerate(names, 1) if cell.strip())
    for number, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) > len(names) and any(cell.strip() for cell in cells[named:]):
            raise InputError(
                f"{name}, line {number}: {len(cells)} cells under a header of {len(names)}. "
                f"Put double quotes around text that contains {header.delimiter!r}"
            )
        if column >= len(cells) or not cells[column].strip():
            raise InputError(f"{name}, line {number}: the prompt is empty")
        yield number, cells[column].strip(" \t")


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
