"""A checkpoint's tokenizer."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import tokenizers

from loopserve.checks import Checker
from loopserve.errors import CheckpointError, InvalidRequestError
from loopserve.jsonfile import read_json, read_text
from loopserve.text.chat import ChatTemplate
from loopserve.text.pieces import Pieces, max_token_chars
from loopserve.text.stream import StopStrings, TextStream

_ALWAYS_SHOWN = ("<think>", "</think>")
_LONGEST_BLANK_PROMPT = 16  # a longer prompt is taken to hold text, so that no stream has to read it all

_check = Checker(InvalidRequestError)
_shared_stops = lru_cache(maxsize=16)(StopStrings)


class Tokenizer:
    """Text to token ids and back, exactly as `tokenizer.json` says. Threads may share one."""

    named_tokens: Mapping[str, str]
    """The text of `eos_token`, `bos_token` and the like."""
    eos_token_ids: frozenset[int]
    """The end-of-text token that the tokenizer's files name."""
    end_of_turn_ids: frozenset[int]
    """The special token that the chat template puts after an assistant's turn."""
    max_token_chars: int | None
    """The most input characters that one token stands for, or None if there is no limit.

    Characters that the vocabulary cannot represent, and that `encode` therefore drops, are not counted.
    """

    def __init__(self, backend: tokenizers.Tokenizer, template: ChatTemplate, named_tokens: Mapping[str, str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._template = template
        specials = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special}
        self._all_pieces = Pieces(backend)
        self._plain_pieces = Pieces(backend, {id_ for text, id_ in specials.items() if text not in _ALWAYS_SHOWN})
        self.named_tokens = named_tokens
        eos = backend.token_to_id(named_tokens["eos_token"]) if "eos_token" in named_tokens else None
        self.eos_token_ids = frozenset(() if eos is None else [eos])
        self.end_of_turn_ids = _end_of_turn_ids(template, specials)
        self.max_token_chars = max_token_chars(backend)

    @classmethod
    def load(cls, folder: Path, assistant_role: str = "assistant") -> Self | None:
        """The tokenizer of a checkpoint, or None if it has no `tokenizer.json`."""
        path = folder / "tokenizer.json"
        if not os.path.lexists(path):
            return None
        text = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error
        config = read_json(folder / "tokenizer_config.json", optional=True)
        named = _named_tokens(read_json(folder / "special_tokens_map.json", optional=True)) | _named_tokens(config)
        return cls(backend, ChatTemplate(folder, config, named, assistant_role), named)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A rendered chat has its special tokens already: encode it with `add_special_tokens=False`."""
        if not isinstance(text, str):
            raise _check.refuse("the prompt", "a string", text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"the prompt is not valid Unicode: it has a lone surrogate at character {error.start}"
            ) from None
        try:
            # The batch call releases the GIL, so a long prompt does not hold up the thread that steps the engine.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:
            raise InvalidRequestError(f"the tokenizer cannot encode the prompt: {error}") from error
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """`<think>` and `</think>` are never skipped. Ids that the tokenizer lacks give no text."""
        stream = self.stream((), (), skip_special_tokens)
        return "".join(map(stream.push, ids)) + stream.finish()

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text, special or not. Part of a character shows as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        return self._all_pieces[token_id]

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a chat. A message's content is a string, or a list of text parts that newlines join."""
        return self._template.render(messages, add_generation_prompt, chat_template_kwargs)

    def stream(self, prompt_ids: Sequence[int], stop: Sequence[str], skip_special_tokens: bool) -> TextStream:
        """A stream for the text that follows a prompt. Stop strings are looked for in that text alone."""
        pieces = self._plain_pieces if skip_special_tokens else self._all_pieces
        blank = len(prompt_ids) <= _LONGEST_BLANK_PROMPT and not any(pieces[id_] for id_ in prompt_ids)
        return TextStream(pieces, _shared_stops(tuple(stop)) if stop else None, opens_text=blank)


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Entries such as `eos_token`. Files give each as a string, or as an object with `content`."""
    named = {}
    for name, value in config.items():
        match value:
            case str(text) | {"content": str(text)} if name.endswith("_token"):
                named[name] = text
    return named


def _end_of_turn_ids(template: ChatTemplate, specials: Mapping[str, int]) -> frozenset[int]:
    for text in template.after_reply():
        if found := [token for token in specials if text.lstrip().startswith(token)]:
            return frozenset([specials[max(found, key=len)]])
    return frozenset()
