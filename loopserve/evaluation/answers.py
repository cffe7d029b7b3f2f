"""Finds the answer in a model's text, and compares it with the expected one."""

import re
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal

from loopserve.errors import InvalidRequestError

MODES = ("auto", "exact", "number", "pattern")

_CURRENCY = r"(?:\\?[$€£¥])"
_GROUPED = r"[0-9]{1,3}(?:(?:,|\{,\}|['\u2019\u00a0\u202f])[0-9]{3})+(?![0-9])"
_DIGITS = rf"(?:(?:{_GROUPED}|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)(?:[eE][+-]?[0-9]{{1,3}}(?![0-9]))?"
# A dash straight after a number, a word or a bracket is a subtraction or a hyphen.
_NUMBER = re.compile(rf"(?:(?<![\w)\]%-])(?P<minus>[-\u2212\u2013]){_CURRENCY}?)?(?P<digits>{_DIGITS})")
_ALONE = rf"{_CURRENCY}? ?\+?{_NUMBER.pattern}\s?(?:%|{_CURRENCY})?\.?"
_ONLY_NUMBER = re.compile(_ALONE)
_MARKED = re.compile(rf"####[ \t]*{_ALONE}[ \t\r]*$", re.MULTILINE)  # GSM8K's, and not a heading in Markdown
_GROUPED_BY_SPACES = re.compile(r"\D{0,2}[0-9]{1,3}(?: [0-9]{3})+(?:\.[0-9]+)?\D{0,2}")
_UNCLEAR_NUMBER = re.compile(r"[-+\u2212$€£¥ (]{0,4}[0-9][0-9.,'\s]*[%$€£¥)]?")
_FRACTION = re.compile(r"-?[0-9]+ ?/ ?[0-9]+")
_EXACT = Context(prec=1000)


def last_number(text: str) -> str | None:
    """The number of the first line such as `#### 12`, or else the last one. Equal numbers get equal text."""
    text = _ascii_digits(text)
    found = _MARKED.search(text) or next(reversed(list(_NUMBER.finditer(text))), None)
    return None if found is None else _plain(found)


def looks_numeric(answer: str) -> bool:
    answer = _ascii_digits(answer)
    return bool(_whole_number(answer) or _MARKED.search(answer) or _UNCLEAR_NUMBER.fullmatch(answer.strip()))


@dataclass(frozen=True)
class Matcher:
    """Brings a model's text and an expected answer to forms that are equal if the model is right."""

    mode: str
    pattern: re.Pattern[str] | None = None

    def resolve(self, answers: Sequence[str]) -> "Matcher":
        """The matcher for one question. `auto` compares by number if its answers are numbers."""
        if self.mode != "auto":
            return self
        return Matcher("number" if all(map(looks_numeric, answers)) else "exact")

    def extract(self, text: str) -> str | None:
        """None if the text holds no answer."""
        if self.mode == "number":
            return last_number(text)
        if self.pattern is None:
            return _tidy(text)
        for found in reversed(list(self.pattern.finditer(text))):
            if part := next((group for group in found.groups() if group is not None), found[0]).strip():
                return _whole_number(part) or _tidy(part)
        return None

    def expected(self, answer: str) -> str:
        """Raises `InvalidRequestError` for an answer that nothing could match, or that may be misread."""
        if self.mode == "exact":
            return _tidy(answer)
        if (number := _whole_number(answer)) is not None:
            return number
        if self.pattern is not None:
            return self.extract(answer) or _tidy(answer)
        is_unclear = _UNCLEAR_NUMBER.fullmatch(answer.strip()) or _FRACTION.fullmatch(answer.strip())
        if is_unclear or (number := last_number(answer)) is None:
            raise InvalidRequestError(
                f"the answer {reprlib.repr(answer)} is not a number such as -1,234.5. "
                "Write it with a decimal point, or compare text with --match exact"
            )
        return number


def _whole_number(text: str) -> str | None:
    text = _ascii_digits(text.strip())
    found = _ONLY_NUMBER.fullmatch(text.replace(" ", "") if _GROUPED_BY_SPACES.fullmatch(text) else text)
    return None if found is None else _plain(found)


def _ascii_digits(text: str) -> str:
    """Digits of other scripts, and the full-width point and minus."""
    return re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text).translate({0xFF0E: ".", 0xFF0D: "-"})


def _plain(found: re.Match[str]) -> str:
    digits = re.sub(r"[^0-9.eE+-]", "", found["digits"])
    if len(digits) > _EXACT.prec:
        return (found["minus"] and "-" + digits) or digits
    value = Decimal(digits).normalize(_EXACT)
    return f"{'-' if found['minus'] and value else ''}{value:f}"


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
