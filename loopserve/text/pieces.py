"""The bytes that each token adds to a text.

A text is the UTF-8 decoding of its tokens' bytes. So a stream needs one look-up per token, where the library's
own streaming decodes a window of tokens again and again, and cannot tell a real U+FFFD from half a character.
"""

import re
from collections.abc import Callable, Collection

import tokenizers

from loopserve.text.pipeline import stages

_ANCHOR = "a"
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Pieces(dict[int, bytes]):
    """Token id -> the bytes that it adds after other text. Filled on first use; hidden and unknown ids add none."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: Collection[int] = ()) -> None:
        self._backend = backend
        self._hidden = hidden
        self._kinds = {stage["type"] for stage in stages(backend.decoder)}
        self._join: Callable[[list[str]], str] = " ".join if backend.decoder is None else backend.decoder.decode
        # Decoders treat the ends of a text specially, so a token is decoded between anchors that are then cut off.
        self._head = self._join([_ANCHOR])
        self._tail = self._join([_ANCHOR, _ANCHOR]).removeprefix(self._head)

    def __missing__(self, token_id: int) -> bytes:
        token = self._token(token_id)
        if token is None:
            return b""
        text = self._join([_ANCHOR, token, _ANCHOR]).removeprefix(self._head).removesuffix(self._tail)
        piece = self[int(token_id)] = self._bytes(token, text)
        return piece

    def opening(self, token_id: int) -> bytes | None:
        """The bytes of a token that starts a text, where SentencePiece drops a space. None if it is left out."""
        token = self._token(token_id)
        if token is None:
            return None
        return self._bytes(token, self._join([token, _ANCHOR]).removesuffix(self._tail))

    def _token(self, token_id: int) -> str | None:
        if not 0 <= token_id < 2**32 or int(token_id) in self._hidden:
            return None
        token: str | None = self._backend.id_to_token(token_id)
        return token

    def _bytes(self, token: str, text: str) -> bytes:
        """`text` as bytes, unless the decoder has replaced part of a character in it."""
        if "\ufffd" in text:
            if "ByteFallback" in self._kinds and (match := _FALLBACK_TOKEN.fullmatch(token)):
                return bytes.fromhex(match[1])
            if "ByteLevel" in self._kinds and all(char in _BYTE_OF for char in token):
                return bytes(_BYTE_OF[char] for char in token)
        return text.encode()
