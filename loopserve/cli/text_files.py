"""Turns a file into lines, whichever program saved it."""

import codecs
import re
import sys
from pathlib import Path

from loopserve.cli.terminal import InputError, note

STANDARD_STREAM = Path("-")

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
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
    declared = _declared_encoding(data)
    encoding = declared or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if declared is None and (text := _western(data)) is not None:
            note(f"{name} is not UTF-8, so it is read as Windows-1252.")
            return text
        line = _last_line(data[: error.start].decode(encoding, "replace"))
        raise InputError(f"{name}, line {line}: not valid {encoding.upper()}. Save the file as UTF-8 text") from error


def _declared_encoding(data: bytes) -> str | None:
    for encoding, marks in _MARKS.items():
        if data.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows by a zero in every other byte.
    even, odd = data[0:512:2], data[1:512:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and not low.count(0):
            return encoding
    return None


def _western(data: bytes) -> str | None:
    """The text in Windows-1252, unless it looks like damaged UTF-8 or like another code page."""
    if not data.decode("utf-8", "ignore").isascii() or _OTHER_CODE_PAGE.search(data):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None


def _last_line(text: str) -> int:
    return len(_LINE_END.findall(text)) + 1
