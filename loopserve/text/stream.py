"""Turns one sample's tokens into text as they arrive, up to the first stop string."""

import re
from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Callable, Iterable

from loopserve.text.blocks import Blocks
from loopserve.text.pieces import Pieces

_MARKS = [chr(code) for code in range(0xD800, 0xE000)]  # surrogates, which no decoded text holds


class StopStrings:
    """A set of stop strings. It has no state, so streams share one.

    A search keeps only the longest suffix of the text that is a prefix of a stop string, as Aho-Corasick does. It uses
    a sorted list, since an automaton costs time and memory per character, and a request may bring a million.
    """

    def __init__(self, stops: Iterable[str], hidden: Iterable[tuple[str, int]] = ()) -> None:
        """`hidden` has the text and the id of each token that adds no text."""
        self.marks: dict[int, str] = {}
        """By id, the character that stands for a hidden token in a scan, if a stop string spells that token."""
        self._as_given = {stop: stop for stop in stops}
        self._mark_tokens(dict(hidden))
        self._without_marks = dict.fromkeys(map(ord, self.marks.values()))
        self._sorted = sorted(self._as_given)
        self.size = 2**12 + sum(256 + 4 * len(stop) for stop in self._sorted)
        """An estimate, in bytes."""
        self.initials = frozenset(stop[0] for stop in self._sorted)
        endings: dict[str, list[str]] = {}
        for stop in sorted(self._sorted, key=len, reverse=True):
            endings.setdefault(stop[-1], []).append(stop)
        self._ending_in = {char: tuple(group) for char, group in endings.items()}

    def _mark_tokens(self, ids: dict[str, int]) -> None:
        """Add a second form of each stop string that spells hidden tokens, with their marks in their place."""

        def mark(match: re.Match[str]) -> str:
            return self.marks.setdefault(ids[match[0]], _MARKS[len(self.marks) % len(_MARKS)])

        if ids:
            spelt = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
            self._as_given |= {spelt.sub(mark, stop): stop for stop in self._as_given}

    def unmarked(self, text: str) -> str:
        return text.translate(self._without_marks) if self.marks else text

    def scan(
        self, held: str, text: str, counts: Callable[[int, int], bool] = lambda start, end: True
    ) -> tuple[str, str, str | None]:
        """Add `text` to what the last scan held back. Returns the text to release, the text to hold, and the match.

        The stop string that is complete first wins, and of two that end together the longer one. So the result does
        not depend on where the text was cut into pieces. `counts` can pass over a match, given its place in both texts.
        """
        if not held and self.initials.isdisjoint(text):
            return text, "", None
        whole = held + text
        start = 0
        for end, char in enumerate(text, len(held) + 1):
            while start < end and not (whole[start] in self.initials and self._begins_a_stop(whole[start:end])):
                start += 1
            if start < end and whole.endswith(candidates := self._ending_in.get(char, ()), start, end):
                for stop in candidates:
                    if whole.endswith(stop, start, end) and counts(end - len(stop), end):
                        return whole[: end - len(stop)], "", self._as_given[stop]
        return whole[:start], whole[start:], None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


class TextStream:
    """The text of one sample, made by `Tokenizer.stream`. What `push` and `finish` return joins to the whole text.

    It holds back an unfinished character and the possible beginning of a stop string, and keeps nothing else.
    """

    __slots__ = ("_blocks", "_held", "_opens_text", "_pieces", "_stops", "_unfinished", "stop_reason")

    def __init__(
        self,
        pieces: Pieces,
        stops: StopStrings | None,
        opens_text: bool,
        unfinished: bytes = b"",
        blocks: Blocks | None = None,
    ) -> None:
        self._blocks = blocks
        self._pieces = pieces
        self._stops = stops
        self._opens_text = opens_text
        self._unfinished = unfinished
        self._held = ""
        self.stop_reason: str | None = None
        """The stop string that has matched. Neither it nor anything after it is released."""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that is now safe to release. Without `may_stop`, no stop string spans it."""
        if not may_stop and self._stops is not None:
            stops, held, self._stops, self._held = self._stops, self._held, None, ""
            text, self._stops = stops.unmarked(held) + self.push(token_id), stops
            return text
        piece = None
        if self._blocks is not None:
            self._blocks, piece = self._blocks.read(token_id)
        if self._stops is not None and (mark := self._stops.marks.get(token_id)):
            text, self._unfinished = self._unfinished.decode(errors="replace"), b""
            return self._release(text + (piece or b"").decode() + mark)
        if piece is None and self._opens_text:
            piece = self._pieces.opening(token_id)
            if piece is None:
                return ""
            self._opens_text = False
        elif piece is None:
            piece = self._pieces[token_id]
        data = self._unfinished + piece
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._release(text)

    def broken_before(self, token_id: int) -> int:
        """How many U+FFFD precede this token's text if it comes next, because it leaves a character unfinished."""
        if not self._unfinished:
            return 0
        return len((self._unfinished + self._pieces[token_id][:1]).decode(errors="replace")) - 1

    def finish(self) -> str:
        """Release what was held back. An unfinished character becomes U+FFFD."""
        text = self._release(self._unfinished.decode(errors="replace")) + self._held
        self._unfinished, self._held = b"", ""
        return text if self._stops is None else self._stops.unmarked(text)

    def _release(self, text: str) -> str:
        if self._stops is None:
            return text
        if self.stop_reason is not None:
            return ""
        text, self._held, self.stop_reason = self._scan(self._stops, text)
        return self._stops.unmarked(text)

    def _scan(self, stops: StopStrings, text: str) -> tuple[str, str, str | None]:
        return stops.scan(self._held, text)


class AnswerStream(TextStream):
    """Constrained text. A stop string ends it only where it leaves a complete answer, and is part of it elsewhere.

    `is_complete_after` is that of the sample's matcher, which takes each token after this stream.
    """

    __slots__ = ("_carried", "_complete_before", "_includes_stop", "_is_complete_after", "_token")

    def __init__(
        self,
        pieces: Pieces,
        stops: StopStrings,
        is_complete_after: Callable[[int, int | None], bool],
        includes_stop: bool,
        blocks: Blocks | None,
    ) -> None:
        super().__init__(pieces, stops, opens_text=False, blocks=blocks)
        self._is_complete_after: Callable[[int, int | None], bool] | None = is_complete_after
        self._includes_stop = includes_stop
        self._token = self._carried = 0  # the token that is being pushed, and the bytes that were unfinished before it
        self._complete_before: list[bool] = []  # for each character that is held, and one that is unfinished

    def push(self, token_id: int, may_stop: bool = True) -> str:
        self._token, self._carried = token_id, len(self._unfinished)
        return super().push(token_id, may_stop)

    def finish(self) -> str:
        self._is_complete_after = None  # the matcher may be in use, and is large
        return super().finish()

    def _scan(self, stops: StopStrings, text: str) -> tuple[str, str, str | None]:
        flags, held = self._complete_before, len(self._held)
        if self._includes_stop:
            return stops.scan(self._held, text, lambda _, end: self._is_complete_at(text, end - held))
        for at in range(len(flags) - held, len(text) + bool(self._unfinished)):
            flags.append((at == len(text) or text[at] in stops.initials) and self._is_complete_at(text, at))
        released, still_held, stop = stops.scan(self._held, text, lambda start, _: flags[start])
        del flags[: len(released)]
        return released, still_held, stop

    def _is_complete_at(self, text: str, at: int) -> bool:
        """After this many characters of the newest text."""
        if self._is_complete_after is None:
            return False
        if at == len(text) and not self._unfinished:
            return self._is_complete_after(self._token, None)
        count = len(text[:at].encode()) - self._carried
        return count >= 0 and self._is_complete_after(self._token, count)
