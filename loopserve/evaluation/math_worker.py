"""Compares answers with Math-Verify. `math_grader` runs this file as a script, so it imports nothing from loopserve.

Each line of input is a JSON list: a reply, its reference answers and a time limit. Each line of output is a JSON list:
the value found in the reply, and whether it equals a reference.
"""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
from sympy.core.random import seed
from sympy.parsing import sympy_parser

_TARGETS = (LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig())
_PERCENT = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
_ARITHMETIC = re.compile(r"[0-9.eE+\-*/()\s]*")
_MAX_BYTES = 2**31
_DECIMALS = 6  # so that 0.333333 is 1/3


def compare(reply: str, references: list[str]) -> tuple[str | None, bool]:
    if (value := _parse(reply)) is None:
        return None, False
    return _show(value), any(_equal(_parse(reference), value) for reference in references)


@lru_cache(maxsize=4096)  # a vote compares each answer with many others
def _parse(text: str) -> Any:
    """The value, or the text of a formula that cannot be parsed. If there is a box, only the box is read."""
    mode = "first_match" if text.startswith("\\boxed") else "any_match"
    return next(iter(parse(text, _TARGETS, extraction_mode=mode, parsing_timeout=None)), None)


def _equal(reference: Any, value: Any) -> bool:
    """A percent sign that only one side has may also be a unit, so 12.5% is both 0.125 and 12.5."""
    pairs = [(reference, value)]
    if _is_percentage(reference) != _is_percentage(value):
        pairs = [(_percent_as(reference, unit), _percent_as(value, unit)) for unit in (sympy.Rational(1, 100), 1)]
    return any(verify(left, right, _decimals(left), timeout_seconds=None) for left, right in pairs)


def _is_percentage(value: Any) -> bool:
    return isinstance(value, sympy.Mul) and value.args[1:] == (_PERCENT,)


def _percent_as(value: Any, unit: Any) -> Any:
    return value.args[0] * unit if _is_percentage(value) else value


def _decimals(reference: Any) -> int:
    """Math-Verify rounds to a fixed place, which would make every tiny number equal to 0."""
    if not isinstance(reference, sympy.Float | sympy.Rational) or not reference:
        return _DECIMALS
    return _DECIMALS + max(0, -Decimal(str(reference.evalf())).adjusted() - _DECIMALS // 2)


def _show(value: Any) -> str:
    """Equal numbers get equal text, so that 18.00 in place of 18 is no change of the answer."""
    if isinstance(value, sympy.Eq) and isinstance(value.rhs, sympy.Number):
        return _show(value.rhs)
    if _is_percentage(value):
        return f"{_show(value.args[0])}%"
    if isinstance(value, sympy.Float):
        return f"{Decimal(str(value)).normalize():f}"
    try:
        return str(value)
    except Exception:  # sympy evaluates as it prints, and can fail in any way
        return type(value).__name__


def _evaluate_only_arithmetic() -> None:
    """sympy reads a string by passing it to `eval`. No text that could name a function may get there."""
    translate = sympy_parser.stringify_expr

    def checked(text: str, *arguments: Any) -> Any:
        if not _ARITHMETIC.fullmatch(text):
            raise ValueError("not arithmetic")
        return translate(text, *arguments)

    sympy_parser.stringify_expr = checked


def _main() -> None:
    logging.disable()  # Math-Verify warns that its own time limit is off
    _evaluate_only_arithmetic()
    with suppress(ValueError):  # the limit may be lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside a call to C
    results, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        reply, references, seconds = json.loads(line)
        seed(0)  # sympy tests some equalities at random points
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = compare(reply, references)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    _main()
