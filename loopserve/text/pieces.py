"""The text that a token stands for: the bytes that it adds, and the most input characters that it can cover.

A text is the UTF-8 decoding of its tokens' bytes. So a stream needs one look-up per token, where the library's
own streaming decodes a window of tokens again and again, and cannot tell a real U+FFFD from half a character.
"""

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import tokenizers

_ANCHOR = "a"
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_NEVER_SHORTEN = {"ByteLevel", "Digits", "Lowercase", "Metaspace", "NFD", "NFKD", "Prepend"}
_LONGEST_COMPOSITION = 4  # Unicode composes at most this many code points into one, as in U+1F82


class Pieces(dict[int, bytes]):
    """Maps a token id to the bytes that it adds after other text, lazily. Hidden and unknown ids add none."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: Collection[int] = ()) -> None:
        self._backend = backend
        self._hidden = hidden
        self._kinds = {stage["type"] for stage in _stages(backend.decoder)}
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


def _stages(component: Any) -> list[dict[str, Any]]:
    """The settings of each stage of a normaliser, pre-tokeniser or decoder."""
    return [] if component is None else _flatten(json.loads(component.__getstate__()))


def is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return any(stage["type"] == "ByteLevel" for stage in _stages(backend.pre_tokenizer) + _stages(backend.decoder))


def has_byte_tokens(backend: tokenizers.Tokenizer) -> bool:
    return any(stage["type"] in ("ByteLevel", "ByteFallback") for stage in _stages(backend.decoder))


def max_token_chars(backend: tokenizers.Tokenizer) -> int | None:
    """The most input characters that one token stands for, or None if there is no limit."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or (model.fuse_unk and not model.byte_fallback):
        return None  # any run of unknown characters may become one token
    if any(token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values()):
        return None  # such a token swallows all the white space beside it
    bound = max(map(len, backend.get_vocab()), default=1)
    for stage in _stages(backend.normalizer) + _stages(backend.pre_tokenizer):
        factor = _shortening(stage)
        if factor is None:
            return None
        bound *= factor
    return bound


def _flatten(stage: dict[str, Any]) -> list[dict[str, Any]]:
    if stage["type"] != "Sequence":
        return [stage]
    children = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []
    return [leaf for child in children for leaf in _flatten(child)]


def _shortening(stage: dict[str, Any]) -> int | None:
    """The largest factor by which a stage shortens text, or None if it may delete any amount."""
    match stage:
        case {"type": kind} if kind in _NEVER_SHORTEN:
            return 1
        case {"type": "NFC" | "NFKC"}:
            return _LONGEST_COMPOSITION
        case {"type": "Split" | "Punctuation", "behavior": behavior} if behavior != "Removed":
            return 1
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old and new:
            return math.ceil(len(old) / len(new))
    return None


class TokenTexts(dict[int, str]):
    """Each token's piece as text. It is decoded once, since log-probabilities ask for millions."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def __missing__(self, token_id: int) -> str:
        return self.setdefault(token_id, self._pieces[token_id].decode(errors="replace"))
