"""Separates the thoughts of an unconstrained reply in blocks from the rest of it."""

from collections import deque
from collections.abc import Sequence

from loopserve.outputs import ReplyDelta, ToolCall
from loopserve.text.blocks import Blocks, Place
from loopserve.text.reasoning import CLOSE, OPEN
from loopserve.text.stream import TextStream


class BlockParser:
    """Each block of thought is reasoning, wherever it comes. Tags that the model spells out are plain text.

    The text cannot tell those apart, so the tokens are decoded again to find the block of each character.
    """

    in_call = False

    def __init__(self, blocks: Blocks, stream: TextStream, tokens: Sequence[int]) -> None:
        """`stream` has no stop strings. `tokens` grows with the reply, and is never behind its text."""
        self.calls: list[ToolCall] = []
        self._blocks, self._stream, self._tokens, self._decoded = blocks, stream, tokens, 0
        self._places: deque[Place | None] = deque()  # of the characters still to come. None for a thought's tags.

    def feed(self, text: str, last: bool) -> ReplyDelta:
        while len(self._places) < len(text) and self._decoded < len(self._tokens):
            self._decode(self._tokens[self._decoded])
            self._decoded += 1
        thought, content = list[str](), list[str]()
        for char in text:
            # An unfinished character at the very end was never decoded here.
            if (place := self._places.popleft() if self._places else self._blocks.place) is not None:
                (thought if place is Place.THOUGHT else content).append(char)
        return ReplyDelta("".join(thought), "".join(content), [])

    def _decode(self, token: int) -> None:
        before, (self._blocks, tags) = self._blocks.place, self._blocks.read(token)
        places: list[Place | None] = [before] * len(self._stream.push(token))
        if tags and before is Place.THOUGHT:
            start = len(places) - len(tags)
            places[start:] = [*[None] * len(CLOSE), *[Place.CALL] * (len(tags) - len(CLOSE))]
        if tags and self._blocks.place is Place.THOUGHT:
            places[-len(OPEN) :] = [None] * len(OPEN)
        self._places += places
