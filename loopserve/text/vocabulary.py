"""The tokenizer as llguidance sees it: the bytes that a stream gives for each token, and how fixed text is encoded."""

from collections.abc import Collection
from functools import lru_cache

import tokenizers

from loopserve.errors import InvalidRequestError
from loopserve.text.pieces import Pieces, has_byte_tokens

_SPECIAL_MARK = b"\xff"  # llguidance's prefix for a special token. No UTF-8 text has this byte
_ENCODED_AHEAD = 256  # characters of fixed text. llguidance takes one token of it at a time, and asks again
_CACHED_TEXTS = 4096
_PLAIN = r'[^"\\\x00-\x1F\x7F]'  # a character that a JSON string holds as it is
SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_PLAIN}{{1,{most}}}" for most in (*range(7, 17), 20, 30)), f"{_PLAIN}+"]
"""llguidance allows all of a slice's tokens at once if the grammar allows its whole regex, and tries the rest in turn.

Its default lengths are 10 and 30, so in a string with room for 29 more characters it tries every token of over 10.
Shorter slices than these cost more than they save. Slices change no mask.
"""


class Vocabulary:
    """A special token never stands for text. Added tokens in angle brackets count as special, and so do `ends`.

    Tokens without bytes, such as those that only pad the model's head, are special too.
    """

    def __init__(self, backend: tokenizers.Tokenizer, size: int, ends: Collection[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not has_byte_tokens(backend):
            raise InvalidRequestError("structured_outputs needs a byte-level or byte-fallback tokenizer")
        pieces, added = Pieces(backend), backend.get_added_tokens_decoder()
        self.end = min(ends)
        self.pieces = [pieces[token] for token in range(size)]
        self.specials = {token for token, piece in enumerate(self.pieces) if not piece or token in ends} | {
            id_ for id_, token in added.items() if token.special or (token.content[0], token.content[-1]) == ("<", ">")
        }
        names = list(self.pieces)
        for token in self.specials:
            names[token] = _SPECIAL_MARK + (added[token].content if token in added else f"<[{token}]>").encode()
        encoder = _TextEncoder(backend, self, names)
        self.spelt = encoder.spelt
        self.for_llguidance = LLTokenizer(TokenizerWrapper(encoder), eos_token=sorted(ends), slices=SLICES)


class _TextEncoder:
    """Encodes the text that a grammar fixes as the model would, but always into tokens that spell exactly that text.

    The tokenizer itself would turn some of it into special tokens, normalise it, or put a space before it.
    """

    def __init__(self, backend: tokenizers.Tokenizer, vocabulary: Vocabulary, names: list[bytes]) -> None:
        self.tokens, self.eos_token_id, self.bos_token_id = names, vocabulary.end, None  # for `TokenizerWrapper`
        self._backend = tokenizers.Tokenizer(backend.model)  # without the added tokens
        self._backend.normalizer, self._backend.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self._pieces, self._specials = pieces, specials = vocabulary.pieces, vocabulary.specials
        self._of_byte = {piece[0]: id_ for id_, piece in enumerate(pieces) if len(piece) == 1 and id_ not in specials}
        self._cached = lru_cache(_CACHED_TEXTS)(self._encode)

    def __call__(self, text: bytes) -> list[int]:
        return self._cached(text[: 4 * _ENCODED_AHEAD].decode(errors="ignore")[:_ENCODED_AHEAD])

    def spelt(self, text: bytes) -> list[int]:
        """A token for each byte, as far as the vocabulary has one."""
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]

    def _encode(self, text: str) -> list[int]:
        for lead in ("", "\n"):  # a line break takes the space that some tokenizers start with
            tokens, rest = self._backend.encode(lead + text, add_special_tokens=False).ids, text.encode()
            start = len(tokens)
            while start and tokens[start - 1] not in self._specials and rest.endswith(self._pieces[tokens[start - 1]]):
                start -= 1
                rest = rest.removesuffix(self._pieces[tokens[start]])
            if not rest:
                return list(tokens[start:])
        if len(text) == 1:
            return self.spelt(text.encode())
        return self._encode(text[: len(text) // 2]) + self._encode(text[len(text) // 2 :])
