"""Turns a file into lines, whichever program saved it."""

import json
import re
import sys
from pathlib import Path

from loopserve.cli.terminal import InputError, note

STANDARD_STREAM = Path("-")

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_LINE_END = re.compile(r"\r\n|\r|\n")
# Western text has an accent here and there. Cyrillic, Greek or CJK code pages give whole words of high bytes.
_OTHER_CODE_PAGE = re.compile(rb"[\x80-\x9f\xa1-\xff]{4}|(?:[\x81-\x9f][\x40-\xfc]){3}")


def file_name(path: Path) -> str:
    return "standard input" if path == STANDARD_STREAM else str(path)


def read_lines(path: Path) -> list[str]:
    """The lines of a file, or of standard input for `-`, without their ends."""
    name = file_name(path)
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_STREAM else path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{name} is a workbook or an archive, not text. Save it as CSV")
    text = _decode(data, name)
    if "\0" in text:
        raise InputError(f"{name}, line {_last_line(text[: text.index(chr(0))])}: a NUL character is not text")
    # Files that were joined end to end have a byte-order mark at the start of each part.
    return [line.removeprefix("\ufeff") for line in _LINE_END.split(text)]


def _decode(data: bytes, name: str) -> str:
    encoding: str = json.detect_encoding(data)  # UTF-8, 16 or 32, with or without a byte-order mark
    # Nearly any bytes are valid Windows-1252, so damaged UTF-8 and other scripts would run as garbled prompts.
    if encoding == "utf-8" and _is_western(data):
        encoding = "Windows-1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _last_line(data[: error.start].decode(encoding, "replace"))
        raise InputError(f"{name}, line {line}: not valid {encoding.upper()}. Save the file as UTF-8 text") from error
    if encoding == "Windows-1252":
        note(f"{name} is not UTF-8, so it is read as Windows-1252.")
    return text


def _is_western(data: bytes) -> bool:
    return not data.isascii() and data.decode("utf-8", "ignore").isascii() and not _OTHER_CODE_PAGE.search(data)


def _last_line(text: str) -> int:
    return len(_LINE_END.findall(text)) + 1
