"""Turning one sample's tokens into text as they arrive."""

from codecs import utf_8_decode

from loopserve.text.pieces import Pieces
from loopserve.text.stops import StopStrings


class TextStream:
    """The text of one sample, made by `Tokenizer.stream`. What `push` and `finish` return joins to the whole text.

    It holds back an unfinished character and the possible beginning of a stop string, and keeps nothing else.
    """

    __slots__ = ("_held", "_opens_text", "_pieces", "_stops", "_unfinished", "stop_reason")

    def __init__(self, pieces: Pieces, stops: StopStrings | None, opens_text: bool) -> None:
        self._pieces = pieces
        self._stops = stops
        self._opens_text = opens_text
        self._unfinished = b""
        self._held = ""
        self.stop_reason: str | None = None
        """The stop string that has matched. Neither it nor anything after it is released."""

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that is now safe to release."""
        if self._opens_text:
            piece = self._pieces.opening(token_id)
            if piece is None:
                return ""
            self._opens_text = False
        else:
            piece = self._pieces[token_id]
        data = self._unfinished + piece
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._release(text)

    def finish(self) -> str:
        """Release what was held back. An unfinished character becomes U+FFFD."""
        text = self._release(self._unfinished.decode(errors="replace")) + self._held
        self._unfinished, self._held = b"", ""
        return text

    def _release(self, text: str) -> str:
        if self._stops is None:
            return text
        if self.stop_reason is not None:
            return ""
        text, self._held, self.stop_reason = self._stops.scan(self._held, text)
        return text
