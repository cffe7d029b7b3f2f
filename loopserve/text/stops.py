"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """A set of stop strings. It has no state, so streams share one.

    A search carries only the longest end of the text that begins a stop string. That is the state of an Aho-Corasick
    automaton, but a sorted list needs no set-up time or memory per character, and a request may bring a million.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(set(stops))
        self._initials = frozenset(stop[0] for stop in self._sorted)
        endings: dict[str, list[str]] = {}
        for stop in sorted(self._sorted, key=len, reverse=True):
            endings.setdefault(stop[-1], []).append(stop)
        self._ending_in = {char: tuple(group) for char, group in endings.items()}

    def scan(self, held: str, text: str) -> tuple[str, str, str | None]:
        """Add `text` to what the last scan held back. Returns the text to release, the text to hold, and the match.

        The stop string that is complete first wins, and of two that end together the longer one. So the result does
        not depend on where the text was cut into pieces.
        """
        if not held and self._initials.isdisjoint(text):
            return text, "", None
        whole = held + text
        start = 0
        for end, char in enumerate(text, len(held) + 1):
            while start < end and not (whole[start] in self._initials and self._begins_a_stop(whole[start:end])):
                start += 1
            if start < end and whole.endswith(candidates := self._ending_in.get(char, ()), start, end):
                stop = next(stop for stop in candidates if whole.endswith(stop, start, end))
                return whole[: end - len(stop)], "", stop
        return whole[:start], whole[start:], None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
