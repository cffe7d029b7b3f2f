"""Compares the answer in a model's reply with the expected one."""

import re
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopserve.errors import InvalidRequestError
from loopserve.evaluation.math_grader import Verdict, compare_math
from loopserve.evaluation.math_text import is_math

MODES = ("auto", "exact", "number", "pattern")
NO_ANSWER = Verdict(None, False)

# 2,5 may be a decimal or a list, and (12) is how accountants write -12.
_AMBIGUOUS = re.compile(r"[-+$€£¥ ]*(?![1-9]\d{0,2},\d{3}\b)\d[\d.]*,\d+ ?[%$€£¥]?|\([$€£¥]?\d[\d.]*\)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_STATED = re.compile(r"(?i)\banswer(?: is\b:?|\**:)(?:\*\*(?=\s))?\s*(.+)|<answer>([^<]*)</answer>")
_WRAPPED = re.compile(r'\*\*([^*]+)\*\*|"([^"]+)"|\$([^$]+)\$|\\text(?:bf)?\{([^{}]+)\}|\((\w)\)')


@dataclass(frozen=True)
class Matcher:
    """A way to compare. `auto` compares a reference that is mathematics as `number` does, and any other exactly."""

    mode: str
    pattern: re.Pattern[str] | None = None

    def mode_for(self, reference: str) -> str:
        if self.mode != "auto":
            return self.mode
        return "number" if is_math(reference) else "exact"

    def check(self, reference: str) -> None:
        """Raises `InvalidRequestError` for a reference that nothing could match, or that may be misread."""
        is_ambiguous = self.mode in ("auto", "number") and _AMBIGUOUS.fullmatch(reference.strip())
        if is_ambiguous or (self.mode == "number" and not is_math(reference) and not _has_value(reference)):
            raise InvalidRequestError(
                f"the answer {reprlib.repr(reference)} is not a number such as -1,234.5, or a formula. Write a decimal "
                "with a point and a list as '2, 5', or compare text with --match exact"
            )

    def grade(self, reply: str, references: Sequence[str]) -> Verdict:
        """The reply is right if it matches any of the references."""
        reply, math, texts = self._sides(reply, references)
        if self.pattern is not None and not reply:
            return NO_ANSWER
        as_text = self._compare_text(_tidy(reply), texts)
        if not math or as_text.correct:
            return as_text
        verdict = compare_math(reply, tuple(math))
        return verdict._replace(correct=verdict.correct or _tidy(reply) in map(_tidy, math))

    def equal_answers(self, replies: Sequence[str | None], references: Sequence[str]) -> list[list[int]]:
        """Groups the indexes of the replies by their answers, and leaves out those without one.

        A reply joins the first group whose first reply, as a reference, would make it right. `references` only say how
        to compare, so the right answer has no advantage.
        """
        groups: dict[_Ballot, list[int]] = {}
        firsts: dict[str, _Ballot] = {}
        for index, reply in enumerate(replies):
            if reply is not None and (ballot := self._ballot(reply, references)).answer:
                if ballot.answer not in firsts:
                    firsts[ballot.answer] = next(filter(ballot.equals, groups), ballot)
                groups.setdefault(firsts[ballot.answer], []).append(index)
        return list(groups.values())

    def _ballot(self, reply: str, references: Sequence[str]) -> "_Ballot":
        reply, math, texts = self._sides(reply, references)
        if math and (value := compare_math(reply, tuple(math)).extracted):
            return _Ballot(value, reply)
        if not texts and self.pattern is None and _tidy(reply) not in map(_tidy, math):
            return _Ballot("")
        return _Ballot(_unspaced(_stated(_tidy(reply))) if self.mode == "auto" else _tidy(reply))

    def _sides(self, reply: str, references: Sequence[str]) -> tuple[str, list[str], list[str]]:
        """The part of the reply to compare, the references to compare it with as mathematics, and the others."""
        if self.pattern is not None:
            reply = _last_match(self.pattern, reply)
            references = [each if is_math(each) else _last_match(self.pattern, each) or each for each in references]
            math = [each for each in references if is_math(each) and is_math(reply)]
        else:
            math = [each for each in references if self.mode_for(each) == "number"]
        return reply, math, [_tidy(each) for each in references if each not in math]

    def _compare_text(self, reply: str, references: list[str]) -> Verdict:
        """Under `auto`, the answer may also be in a box, or follow words such as "The answer is"."""
        if self.mode != "auto" or not references or reply in references:
            return Verdict(reply, reply in references)
        stated = _stated(reply)
        return Verdict(stated, bool(stated) and _unspaced(stated) in (_unspaced(_bare(each)) for each in references))


class _Ballot(NamedTuple):
    answer: str
    """Empty for a reply without an answer."""
    math: str | None = None
    """The reply, if it is compared as mathematics."""

    def equals(self, other: "_Ballot") -> bool:
        """For ballots whose answers are written differently. Two such integers differ, which saves most comparisons."""
        if self.math is None or other.math is None or all(_INTEGER.fullmatch(each.answer) for each in (self, other)):
            return False
        return compare_math(self.math, (other.math,)).correct


def _stated(reply: str) -> str:
    return _bare(_last_match(_BOXED, reply) or _last_match(_STATED, reply) or reply)


def _has_value(text: str) -> bool:
    return compare_math(text, (text,)).correct


def _last_match(pattern: re.Pattern[str], text: str) -> str:
    """The last match that is not blank, or the first group that took part in it."""
    parts = (next((group for group in each.groups() if group is not None), each[0]) for each in pattern.finditer(text))
    return next((part.strip() for part in reversed(list(parts)) if part.strip()), "")


def _bare(text: str) -> str:
    """Without a final full stop, bold type, quotes, LaTeX's text command, or the brackets of a choice such as (B)."""
    text = text.removesuffix(".")
    while found := _WRAPPED.fullmatch(text):
        text = found[found.lastindex or 0].strip().removesuffix(".")
    return text


def _unspaced(text: str) -> str:
    """Spaces beside punctuation do not count, as in `3, 5` and `a + b`."""
    return re.sub(r" ?([,+=]) ?", r"\1", text)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())
