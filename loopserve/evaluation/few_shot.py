"""Reads from a prompt's layout how a model would start the next example, so that the reply can stop there."""

import re
from typing import NamedTuple

# At the start of a line: Q: or Q. or [Q] or <q> or Problem 3: or **Question:** or >>> or a line such as ### Task 3
_NAME = r"[^\W\d_][^\s\d:\uff1a.,?!*#=()<>\[\]|]*(?: [^\W\d_]+){0,3}"
_LABEL = re.compile(
    rf"(?P<name>[-#*\[< \t]{{0,8}}{_NAME})(?:(?P<space> ?#?)(?P<number>\d+))?"
    r"(?:(?P<end>\*{0,2} ?[:\uff1a]\*{0,2}|[\]>])|(?:[.)]| -)(?= |$)|$)"
)
_USUAL_NAMES = ("Q", "Question", "Problem", "Exercise")
_ANSWER_NAMES = ("A", "Answer", "Solution")
_DIGITS = "123456789"
_RULER = re.compile(r"[-=#*_]{3,}")
_LAST_WORD = re.compile(r"(?:[^\W\d_]+|[^\w\s]{1,3})\Z")
_ARROWS = ("=", "->", "=>", "→")
_MOST_BARE_WORDS = 3
_LONGEST_PAIR = 40  # characters in a line such as `cat: chat`


class _Label(NamedTuple):
    line: int
    start: str
    """The label up to its number, or all of it if it has none."""
    is_numbered: bool
    words: int
    """The number of words after it on its line."""

    @property
    def name(self) -> str:
        return self.start.strip("-#*[]<>:.) \t").capitalize()


def example_stops(prompt: str) -> list[str]:
    """The stop strings for a prompt that a model continues as plain text."""
    lines = _lines(prompt)
    if len(lines) < 2:
        return _inline_stops(prompt.strip())
    labels = _labels(lines)
    if opening := _opening_label(labels, lines):
        last = next(label for label in reversed(labels) if label.start == opening.start)
        ruler = [f"\n{lines[last.line - 1]}\n"] if _RULER.fullmatch(lines[last.line - 1]) else []
        # A question without a label may stand above labelled options.
        paragraph = len(lines) - len(_lines(prompt.rstrip().rpartition("\n\n")[2]))
        is_above = 0 < paragraph < last.line and not any(paragraph <= label.line < last.line for label in labels)
        return _stops(opening, labels) + ruler + (_gap_stops(prompt, lines) if is_above else [])
    stops = _gap_stops(prompt, lines)
    if len(labels) > 1 and labels[-1].line == len(lines) - 1:  # one question, and the label of its answer
        questions = [label for label in labels[:-1] if label.name in _USUAL_NAMES or len(labels) == 2]
        if questions and questions[-1].start != labels[-1].start:
            stops += _stops(questions[-1], labels)
    return stops


def label_stops(prompt: str) -> list[str]:
    """The stop strings for examples that start with a label. They also suit a chat, whose replies ignore the layout."""
    lines = _lines(prompt)
    labels = _labels(lines)
    return _stops(opening, labels) if (opening := _opening_label(labels, lines)) else []


def bare_answer_words(prompt: str) -> int:
    """The words in the longest of the examples' answers, if each is just a few words after its label. Otherwise 0."""
    lines = _lines(prompt)
    labels = _labels(lines)
    opening = _opening_label(labels, lines)
    if opening is None or labels[-1].words or labels[-1].line < len(lines) - 1:
        return 0
    answers = [label for label in labels[:-1] if label.start == labels[-1].start]
    starts = {label.line for label in labels if label.start == opening.start}
    are_bare = all(0 < label.words <= _MOST_BARE_WORDS and label.line + 1 in starts for label in answers)
    return max((label.words for label in answers), default=0) if are_bare else 0


def _stops(opening: _Label, labels: list[_Label]) -> list[str]:
    """Adds the usual labels, as models also write `Question:` after `Q:`, unless the prompt uses them otherwise."""
    taken = {label.name for label in labels if label.start != opening.start and opening.name not in _USUAL_NAMES}
    starts = [
        f"{name}{end}" for name in _USUAL_NAMES if name not in taken for end in (":", *map(" {}".format, _DIGITS))
    ]
    starts += [opening.start + digit for digit in _DIGITS] if opening.is_numbered else [opening.start]
    return [f"\n{start}" for start in dict.fromkeys(starts)]


def _lines(prompt: str) -> list[str]:
    return [line.rstrip() for line in prompt.split("\n") if line.strip()]


def _labels(lines: list[str]) -> list[_Label]:
    """The label at the start of each line that has one. `Step 2:` belongs to a worked answer, and is left out."""
    labels = []
    for at, line in enumerate(lines):
        if line.startswith(">>> "):
            labels.append(_Label(at, ">>>", False, len(line.split()) - 1))
        elif found := _LABEL.match(line):
            start = found["name"] + found["space"] if found["number"] else found[0]
            label = _Label(at, start, bool(found["number"]), len(line[found.end() :].split()))
            is_heading = line.startswith("#") or label.name in (*_USUAL_NAMES, *_ANSWER_NAMES, "Example", "Task")
            if (found["end"] or is_heading) and label.name != "Step":
                labels.append(label)
    return labels


def _opening_label(labels: list[_Label], lines: list[str]) -> _Label | None:
    """Of the labels that recur between the last two examples, the one that the prompt uses first.

    None for a list, whose labels follow one another, and for a dialogue that a question follows.
    """
    starts = [label.start for label in labels]
    if not labels or starts[-1] not in starts[:-1]:
        return None
    last, previous = labels[-1], max(at for at, start in enumerate(starts[:-1]) if start == starts[-1])
    recurring = set(starts[previous + 1 : -1]) & set(starts[: previous + 1])
    first = next((label for label in labels if label.start in recurring), last)
    # A prompt that ends with a question, and not with the label of its answer, has the opening label last.
    opening = last if last.words and starts.index(last.start) < starts.index(first.start) else first
    if last.line < len(lines) - 1:
        is_example = opening.name in _USUAL_NAMES and previous < len(labels) - 2
    else:
        is_example = last.line - labels[previous].line > 1 and (opening != last or last.words > 0)
    return opening if is_example else None


def _gap_stops(prompt: str, lines: list[str]) -> list[str]:
    """For questions without labels. The prompt breaks off at a cue, such as `=` or `Answer:`, that it has had before.

    Between the two stand an answer and a question. If one line break or one blank line parts them, that ends a reply.
    """
    *_, previous, last = lines
    body = "\n".join(line.rstrip(" \r") for line in prompt.rstrip().split("\n"))
    tail = prompt[len(prompt.rstrip()) :]
    if (at := body.rfind(f"\n{last}", 0, -len(last) - 1)) >= 0:
        between = body[at + 1 + len(last) : -len(last) - 1]
    elif "\n" in tail:  # each answer starts a line
        ends = [block.rpartition("\n")[2] for block in body.split("\n\n")[-3:-1] if "\n" in block.strip()]
        if len(ends) == 2 and ends[0][:4] == ends[1][:4] and all(re.search(r"\d\.?\Z", end) for end in ends):
            return ["\n\n"]  # worked examples that close alike, as with `#### 12`
        _, cue, between = body.rpartition(f"{last[-1]}\n")
        between = between if cue.startswith(("?", "=")) else ""
    else:
        return ["\n"] if _are_one_line_examples(previous, last + tail.strip(" "), lines) else []
    gaps = re.findall(r"\n+", between.strip())
    if len(gaps) == 1:
        return ["\n\n"] if len(gaps[0]) > 1 else ["\n"]
    return ["\n\n"] if sum(len(gap) > 1 for gap in gaps) == 1 else []


def _are_one_line_examples(previous: str, last: str, lines: list[str]) -> bool:
    """Whether the last line breaks off where the line before it goes on to its answer, as `5+5=` after `2+2=4`."""
    if not (found := _LAST_WORD.search(last[-40:])) and not last.endswith("\t"):
        return False
    cue = next((arrow for arrow in _ARROWS if last.endswith(arrow)), found[0] if found else "\t")
    answer = re.search(rf"\S.*{_whole(cue)}\s*(\S.*)", previous[-200:])
    if answer is None or cue.endswith("."):
        return False
    if cue in _ARROWS or (len(answer[1].split()) == 1 and not cue.endswith((":", "?"))):
        return not answer[1].endswith("?")
    if cue.endswith(":") and last.split()[-1] in previous.split()[1:]:  # Q: 2+2 A: 4
        return True
    if cue.endswith(":") and all(":" in each and len(each) <= _LONGEST_PAIR for each in lines[-3:]):
        if answer[1][0].isdigit():  # `Apples: 3`, `Pears: 4` and `Total:` are one question
            return last[0].isdigit()
        is_label = last.split()[0].rstrip(":") in (*_ANSWER_NAMES, "Step")
        return len(lines) > 2 and not is_label and not previous.endswith(("?", "."))
    return previous.split()[:2] == last.split()[:2] or (previous[0] == last[0] and not last[0].isalnum())


def _whole(cue: str) -> str:
    return rf"\b{cue}\b" if cue.isalpha() else re.escape(cue)


def _inline_stops(line: str) -> list[str]:
    """Examples on one line, as in `Q: 2+2 A: 4 Q: 5+5 A:` or `2+2=4, 5+5=`."""
    if (label := _LABEL.match(line)) and line.endswith(":") and f" {label[0]}" in line:
        return [f" {label[0]}", f"\n{label[0]}"]
    for separator in ("; ", ", "):
        *examples, last = line.split(separator)
        if examples and last.endswith(_ARROWS) and _are_one_line_examples(examples[-1], last, []):
            return [separator, "\n"]
    return []
