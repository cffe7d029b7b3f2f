"""Tells mathematics from other text, and rewrites the spellings that Math-Verify would misread."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

_Rewrite = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]

_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\uff0e": ".", "\u00d7": "*", "÷": "/", "π": "{\\pi}"}
)
_FINAL_LINE = re.compile(r"####[ \t]*([^#\n]*)")  # GSM8K's
_COMMAND = re.compile(r"\\(?:text|mathrm|mbox|begin|end)\w*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]{2}|[^\x00-\x7f]|[\n:\"'#@?`]")
_ARITHMETIC = re.compile(r"-?[0-9.]+(?: ?[-+*/=] ?-?[0-9.]+)*%?")
_CODE = re.compile(r"\w+(?:[-./]\w+)*")  # such as B12, 2024-05-01 or 1.2.3
_LIST = re.compile(r"\[?-?[0-9.]+(?:[, ]+-?[0-9.]+){2,}\]?|-?[0-9.]+[, ]+-?[0-9.]+")  # its order may count
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?(?:/[0-9]+)?\.?")
_QUALIFIER = r"(?<!result )(?<!results )(?<!ing )(?:for|per|after|in|from|over)(?: (?:the|all|those|his|her|their))?"
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}


def _rewrite(pattern: str, replacement: str | Callable[[re.Match[str]], str]) -> _Rewrite:
    return re.compile(pattern), replacement


def _compatible(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0]).replace("\u2044", "/")


def _scaled(found: re.Match[str]) -> str:
    return f"{Decimal(found[1]).scaleb(_SCALES[found[2].lower()]):f}"


_NUMBERS = (
    # Long runs of white space, on which Math-Verify's patterns are slow
    _rewrite(r"\s{3,}", lambda found: "\n" if "\n" in found[0] else " "),
    # Digits of other scripts
    _rewrite(r"(?![0-9])\d", lambda found: str(int(found[0]))),
    # 2³, ½ and √2
    _rewrite(r"(?<=[0-9)])[⁰¹²³⁴-⁹]+", lambda found: f"^{_compatible(found)}"),
    _rewrite(r"(?<=[0-9)])⁻([⁰¹²³⁴-⁹]+)", lambda found: f"^(-{_compatible(found)[1:]})"),
    _rewrite(r"[¼-¾⅐-⅞]", lambda found: f" {_compatible(found)}"),
    _rewrite(r"√([0-9]+|\w|\([^()]*\))", r"\\sqrt{\1}"),
    # 1.2e3, which is also how JSON writes small and large numbers
    _rewrite(r"(?<![\w.])[0-9]+(?:\.[0-9]+)?[eE][+-]?[0-9]{1,3}\b", lambda found: f"{Decimal(found[0]):f}"),
    # 1,200 and 1'200, unless a bracket makes it a pair
    _rewrite(
        r"(?<![0-9.,(\[])[1-9][0-9]{0,2}(?:(?:[ ,'\u2019\u00a0\u202f]|\{,\}|,\\!|\\,)[0-9]{3})+(?![0-9])",
        lambda found: re.sub(r"[^0-9]", "", found[0]),
    ),
    # 2 million, negative 3, -.5 and 3 x 4
    _rewrite(rf"(?i)(?<![0-9.])([0-9]+(?:\.[0-9]+)?) ({'|'.join(_SCALES)})\b", _scaled),
    _rewrite(r"(?i)\bnegative (?=[0-9])", "-"),
    _rewrite(r"-\.(?=[0-9])", "-0."),
    _rewrite(r"(?<=[0-9]) x (?=[0-9])", " * "),
)
_PROSE = (
    # Currency signs. A dollar sign that has a closing one opens a formula instead.
    _rewrite(r"(\$\$[^$]*\$\$|\$[^$\n]*[^\s$\\]\$(?![0-9<]))|\\?[$€£¥₹](?=-?\.?[0-9])|(?<=[0-9]) ?[€£¥₹]", r"\1"),
    # Markdown's bold and italic type, which are not operators
    _rewrite(r"(?<![\w)])\*\*(?=\S)|(?<=\S)\*\*(?![\w(-])", ""),
    _rewrite(r"(?<!\S)[*_](-?[0-9][0-9.%]*)[*_](?![\w(])", r"\1"),
    # 2**3 and 2 1/2
    _rewrite(r"(?<=[0-9)])\*\*(?=[0-9(])", "^"),
    _rewrite(r"(?<![\w./])([0-9]+) ([0-9]+/[0-9]+)", r"(\1+\2)"),
)
_SENTENCES = (
    # Math-Verify takes the first number after any "answer", as in "To answer this, add 5" or "she answered 20".
    _rewrite(r"(?i)answer(?![\s\"']*[:=>]|[^.,\n0-9]{0,60}?\b(?:is|was|be)\b)|\Aanswer:(?=\s*[a-z]{2})", "reply"),
    _rewrite(r"(?i)answer(?=[^\n0-9]{0,80}?(?:\. |\bby\b|\bnot\b))", "reply"),
    # It looks for the stated answer only on the same line, and takes a number that is ruled out.
    _rewrite(r"(?im)(answer(?: is)?:?)\s+(?=-?[0-9][0-9./%]*\s*$)", r"\1 "),
    _rewrite(r"(?i)\bnot -?[0-9][0-9./]*", "not"),
    # The last number may only describe the result, as in "192 for 16 glasses", or belong to what comes after it.
    _rewrite(rf"([0-9]%?(?: [a-z']+){{0,6}}) {_QUALIFIER} [0-9][0-9.]*(?:st|nd|rd|th)?(?=[ -][a-z][^0-9]*\Z)", r"\1"),
    _rewrite(r"(?is)\A([^\n0-9]*[0-9][^\n]*)\n\s*\**(?:explanation|reason(?:ing)?)\**:(?!.*answer).*", r"\1"),
    # A sum that is only asked, as in "12 + 7 = ?", is no answer.
    _rewrite(r"(?<![0-9.])[0-9][-+*/0-9. ]{0,60}= ?\?|(?<=hat is )[0-9][-+*/0-9. ]{0,60}\?", "?"),
    # An expression ends with its line or sentence, and before a remark in brackets.
    _rewrite(r"(?<=[0-9)])(\.?[ \t\r]*\n\s*|\. +| (?=\([0-9]))(?=[-+*(0-9])", r",\1"),
    # 3:30 is neither 3 nor 30.
    _rewrite(r"(?<=[0-9]):(?=[0-9])(?!00)", "/"),
    # Math-Verify finds a number only after white space.
    _rewrite(r"((?<![0-9])[:']|[\"`>~+]|\.\.\.|[^\x00-\x7f])(?=-?[0-9])", r"\1 "),
)
_BARE_LATEX = re.compile(r"(?<!\S)[^\s\\]*\\[a-zA-Z]\S*(?<![.,;])")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?!\s|\{\s*\})")
_JOINED = re.compile(r"\}[\s$\\)\]]*(?:,|,? ?and|,? ?or)[\s$\\(\[]*\Z")
_VALUE = r"-?[0-9]+(?:\.[0-9]+)?+"
_RESTATED = re.compile(
    rf" *(?P<result>{_VALUE})[^0-9]*?\b(?:So|Therefore|Thus|Hence)\b[^0-9\n]{{0,200}}?"
    rf"(?P<restated>{_VALUE})[ /][a-z](?:[^.\n]|\.[0-9])*\.?"
)
_DELIMITER = re.compile(r"\$|\\[(\[]")


def is_math(answer: str) -> bool:
    """Whether a reference answer is a number, a formula, or a worked solution that marks its result."""
    if _BOX.search(answer) or _marked_result(answer) is not None:
        return True
    text = _apply(_PROSE, _plain_numbers(answer))
    if _CODE.fullmatch(text.rstrip(".")):
        return bool(_NUMBER.fullmatch(text))
    if _LIST.fullmatch(text):
        return False
    return _is_formula(text) and bool(re.search(r"[0-9]|\\[a-zA-Z]|^\$.+\$$", text))


def prepare(text: str) -> str:
    """The text for Math-Verify to search. The last box is the answer, or else the first line such as `#### 12`."""
    _, *boxes = _BOX.split(text)
    if boxes:
        first = len(boxes) - 1
        while first and _JOINED.search(boxes[first - 1]):  # a list of solutions
            first -= 1
        return _plain_numbers("".join(f"\\boxed{box}" for box in boxes[first:]))
    text = _apply(_PROSE, _plain_numbers(_marked_result(text) or text))
    if _is_formula(text) and not _DELIMITER.search(text):
        return text if _ARITHMETIC.fullmatch(text) else f"${text.rstrip('.')}$"
    text = _apply(_SENTENCES, _end_at_restated_result(text))
    return text if _DELIMITER.search(text) else _BARE_LATEX.sub(r"$\g<0>$", text)


def _end_at_restated_result(text: str) -> str:
    """A conclusion that starts with the last calculated value gives that value, whatever numbers it goes on with."""
    calculation, _, rest = text.rpartition("=")
    found = _RESTATED.fullmatch(rest) if calculation and "answer" not in rest.lower() else None
    is_restated = found and Decimal(found["result"]) == Decimal(found["restated"])
    return text[: len(calculation) + 1 + found.end("restated")] if found and is_restated else text


def _marked_result(text: str) -> str | None:
    """The value in the first line such as `#### 12`. Such a line with words is a Markdown heading, and is skipped."""
    lines = (_apply(_PROSE, _plain_numbers(line)) for line in _FINAL_LINE.findall(text))
    return next((line for line in lines if _is_formula(line) and re.search("[0-9]", line)), None)


def _is_formula(text: str) -> bool:
    return bool(text) and not _WORD.search(_COMMAND.sub(" ", text))


def _plain_numbers(text: str) -> str:
    return _apply(_NUMBERS, text.translate(_SYMBOLS)).strip()


def _apply(rewrites: tuple[_Rewrite, ...], text: str) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text
