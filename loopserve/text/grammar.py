"""Compiles constraints with llguidance, and follows a sample's tokens through one. A model may think before it."""

import json
import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from loopserve.errors import InvalidRequestError
from loopserve.text.grammar_trial import STACK_BYTES, lark_source, tried
from loopserve.text.json_schema import enforceable
from loopserve.text.reasoning import CLOSE, OPEN
from loopserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,32}"
"""Between two of JSON's tokens. Without a bound, a model may write blanks until `max_tokens`."""
_CACHED_GRAMMARS = 32
_LONGEST_MESSAGE = 600
_LONGEST_UNTRIED = 8192  # characters. Below this, llguidance's own limits keep the time short
_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)

_stack_size_lock = threading.Lock()


class Thinking(Enum):
    """Whether a thought comes before the constrained text."""

    NO = auto()
    MAY_OPEN = auto()
    IS_OPEN = auto()


@dataclass(eq=False)
class Grammar:
    """Compiled, and shared by all who ask for the same. Its matchers are only ever copied."""

    answer: "LLMatcher"
    thought: "LLMatcher | None"
    thinking: Thinking
    textual_ends: list[int]
    """The end tokens that are not special, which llguidance would also allow as text."""
    first_mask: bytes = b""
    seconds_per_token: float = 0.0
    """A moving average, kept by whoever runs its matchers."""


class Matcher:
    """One sample's place in a grammar. One thread at a time may use it."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.mask = grammar.first_mask
        """A bit for each token that may come next, low bit first."""
        self.error: str | None = None
        self._live: list[LLMatcher] = []  # the thought's and the answer's, for as long as the text may be either
        self._thought: LLMatcher | None = None

    def allows(self, token: int) -> bool:
        return bool(self.mask[token >> 3] >> (token & 7) & 1)

    def words(self, count: int) -> NDArray[np.int32]:
        return np.frombuffer(self.mask, np.int32, count)

    def start(self) -> None:
        """Copying takes time, so it waits until the sample has a token."""
        if self.grammar.thought is not None:
            self._thought = self.grammar.thought.deep_copy()
            self._live.append(self._thought)
        if self.grammar.thinking is not Thinking.IS_OPEN:
            self._live.append(self.grammar.answer.deep_copy())

    def advance(self, token: int) -> None:
        """Take a token that the mask allows, and set the next mask or `error`."""
        if not self._live:
            self.start()
        if len(self._live) > 1:
            self._live = [matcher for matcher in self._live if matcher.validate_tokens([token])] or self._live
        for matcher in self._live:
            matcher.consume_token(token)
        if self._thought is not None and self._thought.is_stopped() and not self._thought.is_error():
            self._live, self._thought = [self.grammar.answer.deep_copy()], None
        self.compute_mask()

    def compute_mask(self) -> None:
        """llguidance releases the GIL for this. It does not raise: a matcher that has failed allows only the end."""
        first, *others = self._live
        self.mask = first.compute_bitmask()
        for other in others:
            self.mask = (
                np.frombuffer(self.mask, np.uint8) | np.frombuffer(other.compute_bitmask(), np.uint8)
            ).tobytes()
        if self.grammar.textual_ends and not any(matcher.is_accepting() for matcher in self._live):
            mask = bytearray(self.mask)
            for token in self.grammar.textual_ends:
                mask[token >> 3] &= ~(1 << (token & 7))
            self.mask = bytes(mask)
        for matcher in self._live:
            if matcher.is_error():
                self.error = _cause(matcher.get_error())


class GrammarCompiler:
    """Threads may share one. It costs nothing until its first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._cached = lru_cache(_CACHED_GRAMMARS)(self._compile_on_deep_stack)

    def compile(self, constraint: Mapping[str, Any], thinking: Thinking = Thinking.NO) -> Grammar:
        """`constraint` is a checked `structured_outputs`."""
        if not self._end_tokens:
            raise InvalidRequestError("structured_outputs needs an EOS token, and the checkpoint names none")
        return self._cached(json.dumps(constraint), thinking)

    def _compile_on_deep_stack(self, key: str, thinking: Thinking) -> Grammar:
        with ThreadPoolExecutor(1, "loopserve grammar") as pool:
            with _stack_size_lock:  # the size is a setting of the whole process
                usual = threading.stack_size(STACK_BYTES)
                try:
                    compiled = pool.submit(self._compile, key, thinking)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, key: str, thinking: Thinking) -> Grammar:
        constraint = json.loads(key)
        kind = next((kind for kind in ("regex", "choice", "grammar") if kind in constraint), "JSON schema")
        ends = [token for token in self._end_tokens if not self._load_vocabulary().is_special_token(token)]
        try:
            answer = self._matcher(_timely_source(constraint))
            thought = None if thinking is Thinking.NO else self._matcher(lark_source(self._thought(thinking)))
        except ValueError as error:
            raise InvalidRequestError(f"the {kind} is invalid or not supported: {_cause(str(error))}") from None
        grammar = Grammar(answer, thought, thinking, ends)
        first = Matcher(grammar)
        first.start()
        first.compute_mask()
        grammar.first_mask = first.mask
        return grammar

    def _matcher(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._load_vocabulary(), source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only now
        # A warning says that part of a schema would be ignored.
        if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise ValueError(faults[0])
        return matcher

    def _thought(self, thinking: Thinking) -> str:
        """Any text up to the first closing tag, as its own token or spelt out. The sample cannot end in it."""
        opening = "" if thinking is Thinking.IS_OPEN else self._special(OPEN) or json.dumps(OPEN)
        by_token = f"| TEXT {close}" if (close := self._special(CLOSE)) else ""
        return f"start: {opening} (spelt {by_token})\nspelt[lazy]: TEXT {json.dumps(CLOSE)}\nTEXT: /(?s:.*)/"

    def _special(self, text: str) -> str | None:
        """Lark's name for the token, if llguidance does not match it as text."""
        token = self._tokenizer.token_id(text)
        return f"<[{token}]>" if token is not None and self._load_vocabulary().is_special_token(token) else None

    def _load_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, self._tokenizer.vocab_size)
                try:
                    self._vocabulary = LLTokenizer(self._tokenizer.to_json(), size, sorted(self._end_tokens))
                except ValueError as error:
                    raise InvalidRequestError(
                        "structured_outputs needs a byte-level or byte-fallback tokenizer, and llguidance cannot use "
                        f"the checkpoint's: {_cause(str(error))}"
                    ) from None
            return self._vocabulary


def thinking_after(tokenizer: Tokenizer, prompt: list[int], starts_reply: bool, may_think: bool) -> Thinking:
    """`starts_reply` says that a chat template has just opened the assistant's turn, so any earlier tag is not its."""
    ends = tokenizer.end_of_turn_ids
    turn = next((index for index in range(len(prompt), 0, -1) if prompt[index - 1] in ends), 0)
    text = b"".join(map(tokenizer.token_bytes, prompt[turn:])).decode(errors="replace").rstrip()
    if text.endswith(OPEN):
        return Thinking.IS_OPEN
    if not may_think or text.endswith(CLOSE):
        return Thinking.NO
    if starts_reply:
        return Thinking.MAY_OPEN
    return Thinking.IS_OPEN if text.rfind(OPEN) > text.rfind(CLOSE) else Thinking.NO


def _timely_source(constraint: Mapping[str, Any]) -> str:
    if _GBNF.search(text := constraint.get("grammar", "").removeprefix("\ufeff")):
        return tried(text, is_gbnf=True)
    source = lark_source(text) if "grammar" in constraint else _source(constraint)
    return source if len(source) <= _LONGEST_UNTRIED else tried(source)


def _source(constraint: Mapping[str, Any]) -> str:
    from llguidance import LLMatcher

    if "regex" in constraint:
        return LLMatcher.grammar_from_regex(constraint["regex"])
    if "choice" in constraint:
        return lark_source("start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, constraint["choice"])))
    options: Any = {"lenient": False, "coerce_one_of": False}
    if constraint.get("disable_any_whitespace"):
        options |= {"whitespace_flexible": False, "whitespace_pattern": None}
    else:
        options["whitespace_pattern"] = constraint.get("whitespace_pattern", JSON_WHITESPACE)
    schema = enforceable(constraint.get("json", {"type": "object"}))
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)


def _cause(message: str) -> str:
    """llguidance's message, without the parser's state."""
    message = message.partition("\n<")[0].strip()
    if message == "NoExtensionBias":
        return "no token of the vocabulary can continue the text"
    return message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "..."
