"""Follows a sample's tokens through a compiled grammar, and says where its answer may end."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from loopserve.text.blocks import Blocks
from loopserve.text.json_schema import Schema
from loopserve.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_FIXED_BYTES = 2**14  # llguidance runs ahead through fixed text, and each sample keeps 400 bytes for a byte of it
_LONGEST_MESSAGE = 600

AnswerCheck: TypeAlias = Callable[[str], str | None]
"""Takes the text that one answer has gained since the last call, and says what is wrong with the answer so far."""


@dataclass(eq=False)
class Grammar:
    """Compiled, and shared by all who ask for the same. Its matchers are only ever copied."""

    answer: "LLMatcher"
    thought: "LLMatcher | None"
    may_skip_thought: bool
    vocabulary: Vocabulary
    schema: Schema | None
    """Simplified, if the answer is JSON."""
    first_mask: bytes = b""
    size: int = 0
    """An estimate, in bytes."""
    seconds_per_token: float = 0.0
    """A moving average, kept by whoever runs its matchers."""


class Matcher:
    """One sample's place in a grammar. One thread at a time may use it.

    Like the end token, `stop_tokens` are allowed where the answer is complete, once it has `min_tokens`.
    """

    def __init__(
        self,
        grammar: Grammar,
        new_check: Callable[[], AnswerCheck] | None = None,
        stop_tokens: Collection[int] = (),
        min_tokens: int = 0,
        blocks: Blocks | None = None,
    ) -> None:
        self.grammar, self.stop_tokens = grammar, stop_tokens
        self.mask = grammar.first_mask
        """A bit for each token that may come next, low bit first."""
        self.forced: deque[tuple[int, bytes]] = deque()
        """The tokens that it has taken ahead of the sample, each with the mask that allowed nothing else."""
        self._fixes_text = False
        self.is_complete = bool(self.mask) and self.allows(grammar.vocabulary.end)
        self.error: str | None = None
        self._new_check, self._check, self._tokens_to_go = new_check, new_check and new_check(), min_tokens
        self._live: list[LLMatcher] = []  # the thought's and the answer's, for as long as the text may be either
        self._thought: LLMatcher | None = None
        self._text = bytearray()  # the answer so far, without the thought
        self._checked, self.blocks = 0, blocks
        if stop_tokens and self.is_complete:
            self._set_stop_tokens()

    def allows(self, token: int) -> bool:
        return bool(self.mask[token >> 3] >> (token & 7) & 1)

    def is_complete_after(self, token: int, count: int | None = None) -> bool:
        """Whether the answer would be complete with this token, or with its first `count` bytes."""
        if count == 0:
            return self.is_complete
        if not self._live:
            self.start()
        vocabulary, answer = self.grammar.vocabulary, self._live[-1]
        piece = vocabulary.pieces[token][:count]
        tokens = [*([token] if count is None else vocabulary.spelt(piece)), vocabulary.end]
        if answer is self._thought or answer.validate_tokens(tokens) < len(tokens):
            return False
        if self._new_check is None or self.is_complete:  # a token is too short to hold a whole call
            return True
        return self._new_check()((self._text + piece).decode(errors="replace")) is None

    def start(self) -> None:
        """Copy the grammar's matchers. That is slow, so it is put off until the sample has a token."""
        if self.grammar.thought is not None:
            self._thought = self.grammar.thought.deep_copy()
            self._live.append(self._thought)
        if self.grammar.may_skip_thought:
            self._live.append(self.grammar.answer.deep_copy())

    def advance(self, token: int) -> None:
        """Take a token that the mask allows, and set the next mask or `error`."""
        if not self._live:
            self.start()
        if len(self._live) > 1:
            self._live = [matcher for matcher in self._live if matcher.validate_tokens([token])] or self._live
        for matcher in self._live:
            matcher.consume_token(token)
        piece, was_complete = self.grammar.vocabulary.pieces[token], self.is_complete
        shown = None
        if self.blocks is not None:
            self.blocks, shown = self.blocks.read(token)
        self._text += piece if shown is None else shown
        self._tokens_to_go -= 1
        if self._thought is not None and self._thought.is_stopped() and not self._thought.is_error():
            self._live, self._thought = [self.grammar.answer.deep_copy()], None
            self._check, self._text, self._checked = self._new_check and self._new_check(), bytearray(), 0
        self.compute_mask()
        if self.error is not None:
            self._live, self._thought = [], None  # at once, since a failed matcher may be huge
        elif self.is_complete:
            # An answer that stays complete has gained only free text, white space or more digits of a number.
            if self._check is not None and (not was_complete or piece[-1:].isdigit()):
                self._run(self._check)
            if self.stop_tokens:
                self._set_stop_tokens()

    def take_forced(self, most: int) -> None:
        """Go on through up to `most` tokens that the sample must draw next, and that cannot end it."""
        while len(self.forced) < most and self._fixes_text and self.error is None and not self.is_complete:
            allowed = int.from_bytes(self.mask, "little")
            if allowed.bit_count() != 1 or (token := allowed.bit_length() - 1) in self.stop_tokens:
                return
            self.forced.append((token, self.mask))
            self.advance(token)

    def compute_mask(self) -> None:
        """llguidance releases the GIL for this. It does not raise: a matcher that has failed allows only the end."""
        first, *others = self._live
        self.mask = first.compute_bitmask()
        for other in others:
            self.mask = (
                np.frombuffer(self.mask, np.uint8) | np.frombuffer(other.compute_bitmask(), np.uint8)
            ).tobytes()
        self.is_complete = self.allows(self.grammar.vocabulary.end)
        for matcher in self._live:
            if matcher.is_error():
                self.error = cause(matcher.get_error())
            elif not self.is_complete:
                self._fixes_text = (fixed := len(matcher.compute_ff_bytes())) > 0
                if fixed > MAX_FIXED_BYTES:
                    self.error = f"it fixes more than {MAX_FIXED_BYTES} bytes of text in a row"

    def _run(self, check: AnswerCheck) -> None:
        """Check the answer, before the mask that lets it end is published."""
        text, self._checked = self._text[self._checked :].decode(errors="replace"), len(self._text)
        if (fault := check(text)) is not None:
            self.error = f"the answer is not valid under its schema: {fault}"

    def _set_stop_tokens(self) -> None:
        mask, is_allowed = bytearray(self.mask), self._tokens_to_go <= 0
        for token in self.stop_tokens:
            mask[token >> 3] = mask[token >> 3] & ~(1 << (token & 7)) | is_allowed << (token & 7)
        self.mask = bytes(mask)


def cause(message: str) -> str:
    """llguidance's message, without the parser's state."""
    message = message.partition("\n<")[0].strip()
    if message == "NoExtensionBias":
        return "no token of the vocabulary can continue the text"
    return message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "..."
