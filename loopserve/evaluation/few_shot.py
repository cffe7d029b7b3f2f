"""Reads from a prompt's layout how a model would start the next example, so that the reply can stop there."""

import re
from typing import NamedTuple

# Q: or Problem 3: or **Question:** at the start of a line, or a heading such as ### Problem 3
_NAME = r"[^\W\d_]+(?: [^\W\d_]+){0,2}"
_LABEL = re.compile(
    rf"(?P<name>[#* \t]{{0,8}}{_NAME})(?:(?P<space> ?#?)(?P<number>\d+))?"
    r"(?P<end>\*{0,2}[:\uff1a]\*{0,2}|(?(number)[.)](?= )|(?!))|$)"
)
_USUAL_NAMES = ("Q", "Question", "Problem", "Exercise")
_DIGITS = "123456789"
_LAST_WORD = re.compile(r"(?:[^\W\d_]+|[^\w\s]{1,3})\Z")
_ARROWS = ("=", "->", "=>", "-->", "→")
_MOST_BARE_WORDS = 3
_LONGEST_PAIR = 40  # characters in a line such as `cat: chat`


class _Label(NamedTuple):
    line: int
    start: str
    """The label up to its number, or all of it if it has none."""
    is_numbered: bool
    words: int
    """How many follow it on its line."""

    @property
    def is_alone(self) -> bool:
        return not self.words


def example_stops(prompt: str) -> list[str]:
    """The stop strings for a prompt that a model continues as plain text."""
    lines = _lines(prompt)
    if len(lines) < 2:
        return _inline_stops(prompt.strip())
    labels = _labels(lines)
    if not labels:
        return ["\n"] if _has_one_line_examples(lines, prompt) else []
    *earlier, last = labels
    repeats = [label for label in earlier if label.start == last.start]
    if repeats and last.is_alone and last.line - repeats[-1].line > 1 and _opening_label(labels) == last:
        return _stops(last, labels) + _unlabelled_question_stops(prompt, lines, repeats[-1])
    if stops := label_stops(prompt):
        return stops
    if _has_one_line_examples(lines, prompt):
        return ["\n"]
    return (
        _stops(earlier[-1], labels) if earlier and last.is_alone and not repeats else []
    )  # Question: and Answer:, once


def label_stops(prompt: str) -> list[str]:
    """Only for examples that start with a label. These also suit a chat, whose replies do not copy the layout."""
    labels = _labels(_lines(prompt))
    if not labels or not any(label.start == labels[-1].start for label in labels[:-1]):
        return []
    opening = _opening_label(labels)
    return [] if opening == labels[-1] and opening.is_alone else _stops(opening, labels)


def bare_answer_words(prompt: str) -> int:
    """If each example's answer is just a few words after its label, the most that one has. Otherwise 0."""
    labels = _labels(_lines(prompt))
    answers = [label for label in labels[:-1] if label.start == labels[-1].start]
    if not answers or not labels[-1].is_alone:
        return 0
    opening = _opening_label(labels).start
    starts = {label.line for label in labels if label.start == opening != labels[-1].start}
    are_bare = all(0 < label.words <= _MOST_BARE_WORDS and label.line + 1 in starts for label in answers)
    return max(label.words for label in answers) if are_bare else 0


def _stops(opening: _Label, labels: list[_Label]) -> list[str]:
    """Models also go on under another usual name, as with `Question:` after `Q:`, unless the prompt gives it a role."""
    taken = {label.start.rstrip(": ") for label in labels if label.start != opening.start}
    starts = [
        f"{name}{end}" for name in _USUAL_NAMES if name not in taken for end in (":", *map(" {}".format, _DIGITS))
    ]
    starts += [opening.start + digit for digit in _DIGITS] if opening.is_numbered else [opening.start]
    return [f"\n{start}" for start in dict.fromkeys(starts)]


def _lines(prompt: str) -> list[str]:
    return [line.rstrip() for line in prompt.split("\n") if line.strip()]


def _labels(lines: list[str]) -> list[_Label]:
    """Empty unless the prompt ends in a labelled part. Steps belong to a worked answer, and start no example."""
    labels = []
    for at, line in enumerate(lines):
        found = _LABEL.match(line)
        if found and (found["end"] or line.startswith("#")) and found["name"].strip("#* \t").lower() != "step":
            start = found["name"] + found["space"] if found["number"] else found[0]
            labels.append(_Label(at, start, bool(found["number"]), len(line[found.end() :].split())))
    return labels if labels and labels[-1].line == len(lines) - 1 else []


def _opening_label(labels: list[_Label]) -> _Label:
    """Of the labels that recur between the last two examples, the one that the prompt uses first."""
    starts, last = [label.start for label in labels], labels[-1]
    previous = max(at for at, start in enumerate(starts[:-1]) if start == last.start)
    recurring = {start for start in starts[previous + 1 : -1] if start in starts[: previous + 1]}
    first = next((label for label in labels if label.start in recurring), last)
    # A prompt that ends with a question, and not with the label of its answer, has the opening label last.
    return last if not last.is_alone and starts.index(last.start) < starts.index(first.start) else first


def _unlabelled_question_stops(prompt: str, lines: list[str], answer: _Label) -> list[str]:
    """Only the answers have labels, so the gap between the last example's answer and the next question is the sign."""
    if not answer.is_alone and answer.line == len(lines) - 3:
        return ["\n"]
    between = prompt.rstrip().rpartition(lines[answer.line])[2] if not answer.is_alone else ""
    return ["\n\n"] if between.count("\n\n") == 1 and "\n\n" + lines[-1] not in between else []


def _has_one_line_examples(lines: list[str], prompt: str) -> bool:
    """Whether the last line breaks off where the line before it goes on to its answer, as `5+5=` after `2+2=4`."""
    *_, previous, last = lines
    if "\n" in prompt[len(prompt.rstrip()) :] or not (found := _LAST_WORD.search(last[-40:])):
        return False
    cue = next((arrow for arrow in _ARROWS if last.endswith(arrow)), found[0])
    if not re.search(rf"\S.*{_whole(cue)}\s*\S", previous[-200:]):
        return False
    if cue in _ARROWS:
        return True
    if cue.endswith(":") and len(lines) > 2 and all(":" in each and len(each) <= _LONGEST_PAIR for each in lines[-3:]):
        return not previous.endswith(("?", "."))
    return not cue.endswith(".") and previous.split()[:2] == last.split()[:2]


def _whole(cue: str) -> str:
    return rf"\b{cue}\b" if cue.isalpha() else re.escape(cue)


def _inline_stops(line: str) -> list[str]:
    """Examples on one line, as in `Q: 2+2 A: 4 Q: 5+5 A:` or `2+2=4, 5+5=`."""
    if (label := _LABEL.match(line)) and line.endswith(":") and f" {label[0]}" in line:
        return [f" {label[0]}", f"\n{label[0]}"]
    for separator in ("; ", ", "):
        *examples, last = line.split(separator)
        if examples and last.endswith(_ARROWS) and _has_one_line_examples([examples[-1], last], line):
            return [separator, "\n"]
    return []
