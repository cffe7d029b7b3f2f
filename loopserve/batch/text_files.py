"""Turns a file into text."""

import io
import json
import sys
from pathlib import Path

from loopserve.errors import InputError

STANDARD_STREAM = Path("-")

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def file_name(path: Path) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


def read_text(path: Path, encoding: str | None = None, advice: str = "") -> str:
    """The text of a file, or of standard input for `-`. Without `encoding` it is Unicode: UTF-8, UTF-16 or UTF-32.

    `advice` ends the error for a byte that is not valid.
    """
    name = file_name(path)
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_STREAM else path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{name} is a workbook or an archive, not text. Save it as CSV")
    encoding = json.detect_encoding(data) if encoding is None else encoding
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _line_after(error.object[: error.start].decode(error.encoding, "replace"))
        label = encoding.upper().removesuffix("-SIG")
        raise InputError(f"{name}, line {line}: not valid {label}. Save the file as UTF-8 text{advice}") from error
    except (LookupError, ValueError) as error:
        raise InputError(f"--encoding must name a text encoding, such as cp1252, got {encoding!r}") from error
    if "\0" in text:
        raise InputError(f"{name}, line {_line_after(text[: text.index(chr(0))])}: a NUL character is not text")
    return text.removeprefix("\ufeff")


def split_lines(text: str) -> list[str]:
    """Each line with its end, which is LF, CRLF or CR. `str.splitlines` would also split at other characters."""
    return io.StringIO(text, newline="").readlines()


def _line_after(text: str) -> int:
    return len(split_lines(text + "."))
