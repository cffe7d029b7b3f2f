"""A checkpoint's tokenizer."""

import re
from codecs import utf_8_decode
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import tokenizers

from loopserve.errors import InvalidRequestError
from loopserve.settings.checks import Checker
from loopserve.text.block_parser import BlockParser
from loopserve.text.blocks import Blocks
from loopserve.text.chat import ChatTemplate
from loopserve.text.control_tokens import ControlTokens
from loopserve.text.markers import END
from loopserve.text.matcher import Matcher
from loopserve.text.pieces import Pieces, TokenTexts, max_token_chars
from loopserve.text.sized_cache import SizedCache
from loopserve.text.stream import AnswerStream, StopStrings, TextStream
from loopserve.text.tokenizer_files import read_tokenizer
from loopserve.text.tools import ToolUse, check_tools
from loopserve.text.vocabulary import Vocabulary

_ALWAYS_SHOWN = ("<think>", "</think>")
_TAG = re.compile(r"<.+>|\[.+\]")
_LONGEST_BLANK_PROMPT = 16  # a longer prompt is taken to hold text, so that no stream has to read it all
_STOPS_CACHE_BYTES = 2**22

_check = Checker(InvalidRequestError)
_shared_stops = SizedCache[StopStrings](_STOPS_CACHE_BYTES, attrgetter("size"))


class Tokenizer:
    """Text to token ids and back, as the checkpoint's files say. Threads may share one."""

    named_tokens: Mapping[str, str]
    """The text of `eos_token`, `bos_token` and the like."""
    eos_token_ids: frozenset[int]
    """The end-of-text token that the tokenizer's files name."""
    end_of_turn_ids: frozenset[int]
    """The special token that the chat template puts after an assistant's turn."""
    blocks: Blocks | None
    """None unless the model writes its replies in blocks."""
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
        self.token_bytes: Callable[[int], bytes] = self._all_pieces.__getitem__
        self.token_text: Callable[[int], str] = TokenTexts(self._all_pieces).__getitem__
        """One token as it reads inside a text, special or not. Part of a character shows as U+FFFD."""
        self._hidden = frozenset((text, id_) for text, id_ in specials.items() if text not in _ALWAYS_SHOWN)
        self._plain_pieces = Pieces(backend, {id_ for _, id_ in self._hidden})
        self._control_tokens = ControlTokens(backend, _control_tokens(backend, template))
        self.named_tokens = named_tokens
        eos = backend.token_to_id(named_tokens["eos_token"]) if "eos_token" in named_tokens else None
        self.eos_token_ids = frozenset(() if eos is None else [eos])
        self._specials, self.blocks = specials, Blocks.find(specials)
        self.end_of_turn_ids = self.end_of_turn_under(None)
        self.max_token_chars = max_token_chars(backend)

    @classmethod
    def load(
        cls,
        folder: Path,
        assistant_role: str = "assistant",
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
    ) -> Self | None:
        """The tokenizer of a checkpoint, or None if it has no vocabulary that can be read."""
        if (found := read_tokenizer(folder)) is None:
            return None
        backend, config, named = found
        return cls(backend, ChatTemplate(folder, config, named, assistant_role, chat_template, tool_call_parser), named)

    def end_of_turn_under(self, chat_template: str | None) -> frozenset[int]:
        """`end_of_turn_ids` for another template."""
        for text in self._template.after_reply(chat_template):
            after = text.lstrip().removeprefix(END if self.blocks else "")  # a turn may have several blocks
            if found := [token for token in self._specials if after.startswith(token)]:
                return frozenset([self._specials[max(found, key=len)]])
        return frozenset()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Every control token in the text counts as one. For messages, use `encode_chat`."""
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

    def token_starts(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode(text)` starts in `text`, even if the tokenizer normalises it or adds tokens."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        starts, reached = [0], 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelt = self.token_text(token)
            if not end:  # an added token has no span
                start = reached
            elif reached <= end and "\ufffd" not in spelt and text.startswith(spelt, reached):
                start, end = reached, reached + len(spelt)  # the library's span may be trimmed, or a neighbour's
            starts.append(max(starts[-1], min(start, reached)))
            reached = max(reached, end)
        return starts[1:]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """`<think>` and `</think>` are never skipped, and `blocks` are shown as tags. Unknown ids give no text."""
        stream = self.stream((), (), skip_special_tokens)
        return "".join(map(stream.push, ids)) + stream.finish()

    def token_id(self, text: str) -> int | None:
        """The token that the vocabulary spells this way."""
        token: int | None = self._backend.token_to_id(text)
        return token

    @property
    def vocab_size(self) -> int:
        return int(max(self._backend.get_vocab().values(), default=-1)) + 1

    @property
    def knows_thinking(self) -> bool:
        """Whether the chat template writes or reads `<think>` tags, or the model has a block for thoughts."""
        return self.blocks is not None or any(map(self._template.spells, _ALWAYS_SHOWN))

    def vocabulary(self, least_size: int, ends: Collection[int]) -> Vocabulary:
        """For grammars. This is slow."""
        return Vocabulary(self._backend, max(least_size, self.vocab_size), ends)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> str:
        """The prompt for a chat. A message's content is a string, or a list of text parts that newlines join."""
        return self._template.render(messages, add_generation_prompt, chat_template_kwargs, chat_template)

    def tool_use(
        self, tools: object, tool_choice: object, parallel_tool_calls: object, chat_template: str | None = None
    ) -> ToolUse | None:
        """Check a chat's tools, in OpenAI's form, against the template. None if there are none."""
        return check_tools(tools, tool_choice, parallel_tool_calls, self._template.tool_support(chat_template))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        allow_control_tokens: bool = False,
        check_text: Callable[[str], None] | None = None,
        tools: ToolUse | None = None,
    ) -> tuple[str, list[int]]:
        """The prompt for a chat, and its ids. Control tokens that a user or a tool typed stay text unless allowed.

        `check_text` sees the prompt before it is encoded, and can refuse one that is too long.
        """
        add_special_tokens = _check.flag("add_special_tokens", add_special_tokens)
        allow_control_tokens = _check.flag("allow_control_tokens", allow_control_tokens)
        options = add_generation_prompt, chat_template_kwargs, chat_template, continue_final_message
        render = partial(self._template.render, messages, *options, use=tools)
        text = render()
        if chat_template_kwargs:
            opened = "" if continue_final_message else text
            self._template.check_variables(chat_template_kwargs, chat_template, tools is not None, opened)
        if tools is not None and tools.choice != "none" and any(name not in text for name in tools.schemas):
            raise InvalidRequestError(
                "tools cannot be called, because the chat template leaves them out of the prompt", "tools"
            )
        if check_text is not None:
            check_text(text)
        ids = self.encode(text, add_special_tokens)
        if allow_control_tokens:
            return text, ids
        return self._control_tokens.protect(text, ids, render, add_special_tokens)

    def blocks_after(self, prompt_ids: Sequence[int]) -> Blocks | None:
        return self.blocks and self.blocks.after_prompt(prompt_ids)

    def block_parser(self, prompt_ids: Sequence[int], tokens: Sequence[int]) -> BlockParser:
        """For a model with `blocks`. It reads the text of `tokens`, in which special tokens were skipped."""
        assert self.blocks is not None
        return BlockParser(self.blocks.after_prompt(prompt_ids), self.stream(prompt_ids, (), True), tokens)

    def stream(self, prompt_ids: Sequence[int], stop: Sequence[str], skip_special_tokens: bool) -> TextStream:
        """A stream for the text that follows a prompt. Stop strings are looked for in that text alone.

        If the prompt ends inside a character, the text starts with that character.
        """
        pieces, stops = self._pieces_and_stops(stop, skip_special_tokens)
        blank = len(prompt_ids) <= _LONGEST_BLANK_PROMPT and not any(pieces[id_] for id_ in prompt_ids)
        tail = b"".join(pieces[id_] for id_ in prompt_ids[-3:])
        blocks = self.blocks_after(prompt_ids) if skip_special_tokens else None
        return TextStream(pieces, stops, blank, tail[utf_8_decode(tail, "replace", False)[1] :], blocks)

    def answer_stream(
        self, matcher: Matcher, stop: Sequence[str], skip_special_tokens: bool, includes_stop: bool
    ) -> TextStream:
        """A stream for constrained text. It has every byte that the grammar saw, even a space at its start."""
        pieces, stops = self._pieces_and_stops(stop, skip_special_tokens)
        blocks = matcher.blocks if skip_special_tokens else None
        if stops is None:
            return TextStream(pieces, None, opens_text=False, blocks=blocks)
        return AnswerStream(pieces, stops, matcher.is_complete_after, includes_stop, blocks)

    def _pieces_and_stops(self, stop: Sequence[str], skip_special_tokens: bool) -> tuple[Pieces, StopStrings | None]:
        key = tuple(stop), self._hidden if skip_special_tokens else ()
        stops = _shared_stops.get(key, partial(StopStrings, *key)) if stop else None
        return self._plain_pieces if skip_special_tokens else self._all_pieces, stops


def _control_tokens(backend: tokenizers.Tokenizer, template: ChatTemplate) -> dict[int, tokenizers.AddedToken]:
    """The special tokens, and the added tags that the template writes: Qwen's `<tool_response>` is not special."""
    return {
        id_: token
        for id_, token in backend.get_added_tokens_decoder().items()
        if token.special or (_TAG.fullmatch(token.content) and template.spells(token.content))
    }
