"""Encodes a chat so that control tokens which a user or a tool typed stay text.

The chat is rendered a second time, with the delimiters of control tokens (such as `<`, `|` and `>`) in that text
replaced by private-use characters. A token that covers such a character was typed, even if it is spread over several
fields or a filter of the template put it together.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property

import tokenizers
from tokenizers import AddedToken

from loopserve.errors import InvalidRequestError

_PRIVATE_USE = range(0xE000, 0xF900)
_ESCAPED_PRIVATE_USE = re.compile(r"\\u([ef][0-9a-f]{3})")  # as JSON and Python's repr write it


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, tokens: Mapping[int, AddedToken]) -> None:
        self._backend, self._tokens = backend, tokens
        self._delimiters = {char for token in tokens.values() for char in _delimiters(token.content)}
        self._normalizer = backend.normalizer if any(token.normalized for token in tokens.values()) else None
        secret = secrets.token_hex(16)
        self._aliases = {id_: f"<{secret}{id_}>" for id_ in tokens}

    def protect(
        self, text: str, ids: list[int], render: Callable[[Mapping[int, int]], str], add_special_tokens: bool
    ) -> tuple[str, list[int]]:
        """The final text and ids of a chat, given its plain ones. `render` takes a translation of the typed text."""
        found = [id_ for id_ in ids if id_ in self._tokens]
        if not found:
            return text, ids
        masks = self._masks(text)
        masked = render(masks)
        if masked == text:
            return text, ids
        for mask in masks.values():
            masked = masked.replace(f"\\u{mask:04x}", chr(mask))
        unmasked = masked.translate({mask: char for char, mask in masks.items()})
        if unmasked != text:
            # Masking has changed the template's output. That is allowed unless the control tokens have changed.
            (encoding,) = self._backend.encode_batch_fast([masked], add_special_tokens=add_special_tokens)
            if found == [id_ for id_ in encoding.ids if id_ in self._tokens]:
                return text, ids
        spans = list(self._spans(unmasked))
        kept = [(id_, start, end) for id_, start, end in spans if masked[start:end] == unmasked[start:end]]
        if unmasked == text and len(kept) == len(spans):
            return text, ids
        return unmasked, self._encode(unmasked, kept, add_special_tokens)

    def _masks(self, text: str) -> dict[int, int]:
        """For each delimiter, a character that the text does not have."""
        present, delimiters = set(text), self._delimiters
        if (normalizer := self._normalizer) is not None:
            delimiters = delimiters | {char for char in present if delimiters & set(normalizer.normalize_str(char))}
        taken = {*map(ord, present), *(int(code, 16) for code in _ESCAPED_PRIVATE_USE.findall(text))}
        masks = dict(zip(map(ord, delimiters), (code for code in _PRIVATE_USE if code not in taken), strict=False))
        if len(masks) < len(delimiters):
            raise InvalidRequestError("the messages have too many different private-use characters")
        return masks

    def _spans(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The id, start and end of each control token in the text."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if self._spells(id_, text[start:end]):
                yield id_, start, end

    def _spells(self, id_: int, span: str) -> bool:
        """False for the unknown token where it stands for other text."""
        if (token := self._tokens.get(id_)) is None:
            return False
        normalize = self._normalizer.normalize_str if self._normalizer is not None else str
        return token.content in span or normalize(token.content) in normalize(span)

    def _encode(self, text: str, kept: list[tuple[int, int, int]], add_special_tokens: bool) -> list[int]:
        """Only the `kept` spans become control tokens. The text is encoded whole, since cuts would change its ids."""
        backend, original_ids = self._aliased
        parts, reached = [], 0
        for id_, start, end in kept:
            span, content, alias = text[max(start, reached) : end], self._tokens[id_].content, self._aliases[id_]
            parts += [text[reached:start], span.replace(content, alias) if content in span else alias]
            reached = end
        text = "".join([*parts, text[reached:]])
        (encoding,) = backend.encode_batch([text], add_special_tokens=add_special_tokens)

        @cache
        def spelling(id_: int) -> list[int]:
            return [piece.id for char in self._tokens[id_].content for piece in backend.model.tokenize(char)]

        ids = []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # The model's own vocabulary may have the token too, as Unigram's often does.
            if id_ in self._tokens and self._spells(id_, text[start:end]):
                ids += spelling(id_)
            else:
                ids.append(original_ids.get(id_, id_))
        return ids

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A copy of the tokenizer that knows control tokens only by their aliases, and the id behind each alias."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_tokens([_renamed(token, token.content, special=True) for token in self._tokens.values()])
        backend.add_tokens([_renamed(token, self._aliases[id_]) for id_, token in self._tokens.items()])
        backend.encode_special_tokens = True
        return backend, {backend.token_to_id(alias): id_ for id_, alias in self._aliases.items()}


def _renamed(token: AddedToken, content: str, special: bool = False) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(content, special=special, **flags)


def _delimiters(token: str) -> set[str]:
    """Its outermost punctuation and its bars. Slashes and letters are spared, since templates look for `/think`."""
    marks = re.findall(r"[^\w\s▁]", token) or list(token.strip() or token)
    return {marks[0], marks[-1], *(mark for mark in marks if mark in "|\uff5c")}
