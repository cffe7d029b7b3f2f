"""Compiles constraints with llguidance. A model may think before its constraint starts."""

import json
import re
import threading
import time
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from loopserve.errors import InvalidRequestError, blaming
from loopserve.settings.structured import MAX_PROPERTIES, as_text
from loopserve.text.blocks import Place
from loopserve.text.grammar_trial import lark_source, on_deep_stack, tried
from loopserve.text.json_schema import Schema, enforceable, simplified
from loopserve.text.matcher import Grammar, Matcher, cause
from loopserve.text.reasoning import CLOSE, OPEN, Thinking
from loopserve.text.sized_cache import SizedCache
from loopserve.text.tokenizer import Tokenizer
from loopserve.text.validation import json_string, load_validator
from loopserve.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,32}"
"""Between two of JSON's tokens. Without a bound, a model may write blanks until `max_tokens`."""
CACHE_BYTES = 2**28
# llguidance does not report a grammar's size. It grows with the source, and with the time spent expanding it.
_LEAST_BYTES, _BYTES_PER_CHARACTER, _BYTES_PER_SECOND, _MOST_EXPANSION = 2**20, 300, 2**28, 2**26
_LONGEST_UNTRIED = 8192  # characters. Below this, llguidance's own limits keep the time short
# The parser has about four items for each optional property that may come next, and a mask takes several rows of them.
_ITEMS_IN_ROW, _ITEMS_IN_STEP = 5 * MAX_PROPERTIES, 100 * MAX_PROPERTIES
_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_LARK_PART = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\])*/?|<[^<>\s]+>|(?P<json>%json\s*(?=\{))')


class GrammarCompiler:
    """Threads may share one. It costs nothing until its first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._cache = SizedCache[Grammar](CACHE_BYTES, attrgetter("size"))

    def compile(
        self, constraint: Mapping[str, Any], thinking: Thinking = Thinking.NO, opens_block: bool = False
    ) -> Grammar:
        """`constraint` is a checked `structured_outputs`. With `opens_block`, a block of text is opened for it."""
        if not self._end_tokens:
            raise InvalidRequestError(
                "structured_outputs needs an EOS token, and the checkpoint names none", "structured_outputs"
            )
        key = as_text(constraint), thinking, opens_block
        return self._cache.get(key, partial(self._compile, constraint, thinking, opens_block))

    @blaming("structured_outputs")
    def _compile(self, constraint: Mapping[str, Any], thinking: Thinking, opens_block: bool) -> Grammar:
        kind = next((kind for kind in ("regex", "choice", "grammar") if kind in constraint), "JSON schema")
        vocabulary = self._load_vocabulary()
        try:
            schema = simplified(constraint.get("json", {"type": "object"})) if kind == "JSON schema" else None
            text = constraint["grammar"].removeprefix("\ufeff") if kind == "grammar" else ""
            is_gbnf = bool(_GBNF.search(text))
            source = text if is_gbnf else _user_lark(text) if kind == "grammar" else _source(constraint, schema)

            def build() -> Grammar:
                timely = tried(source, is_gbnf) if is_gbnf or len(source) > _LONGEST_UNTRIED else source
                return self._build(timely, thinking, opens_block, vocabulary, schema)

            return on_deep_stack(build, len(source))
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"the {kind} is invalid or not supported: {cause(str(error))}") from None

    def _build(
        self, source: str, thinking: Thinking, opens_block: bool, vocabulary: Vocabulary, schema: Schema | None
    ) -> Grammar:
        start = time.thread_time()
        answer = _matcher(source, vocabulary)
        thought = None
        if opens_block or thinking is not Thinking.NO:
            thought = _matcher(self._thought(thinking, opens_block, vocabulary), vocabulary)
        grammar = Grammar(answer, thought, thinking is not Thinking.IS_OPEN and not opens_block, vocabulary, schema)
        first = Matcher(grammar)
        first.start()
        first.compute_mask()
        if first.error is not None:
            raise ValueError(first.error)
        expansion = min(int((time.thread_time() - start) * _BYTES_PER_SECOND), _MOST_EXPANSION)
        grammar.first_mask, grammar.size = first.mask, _LEAST_BYTES + len(source) * _BYTES_PER_CHARACTER + expansion
        return grammar

    def _thought(self, thinking: Thinking, opens_block: bool, vocabulary: Vocabulary) -> str:
        """Any text up to the first closing tag, as its own token or spelt out. The sample cannot end in it."""
        if (blocks := self._tokenizer.blocks) is not None:
            return lark_source(blocks.lead_in(thinking, opens_block))

        def special(tag: str) -> str | None:
            return f"<[{token}]>" if (token := self._tokenizer.token_id(tag)) in vocabulary.specials else None

        opening = "" if thinking is Thinking.IS_OPEN else special(OPEN) or json.dumps(OPEN)
        by_token = f"| TEXT {close}" if (close := special(CLOSE)) else ""
        return lark_source(
            f"start: {opening} (spelt {by_token})\nspelt[lazy]: TEXT {json.dumps(CLOSE)}\nTEXT: /(?s:.*)/"
        )

    def _load_vocabulary(self) -> Vocabulary:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = self._tokenizer.vocabulary(self._vocab_size, self._end_tokens)
                load_validator()
            return self._vocabulary


def _matcher(source: str, vocabulary: Vocabulary) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_ITEMS_IN_ROW, step_max_items=_ITEMS_IN_STEP, verbose_errors=False)
    matcher = LLMatcher(vocabulary.for_llguidance, source, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some faults show only now
    # A warning says that part of a schema would be ignored.
    if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise ValueError(faults[0])
    return matcher


def thinking_after(tokenizer: Tokenizer, prompt: list[int], starts_reply: bool, may_think: bool) -> Thinking:
    """`starts_reply` says that a chat template has just opened the assistant's turn, so earlier tags are ignored."""
    if (blocks := tokenizer.blocks_after(prompt)) is not None:
        if blocks.place is Place.THOUGHT:
            return Thinking.IS_OPEN
        return Thinking.MAY_OPEN if may_think and blocks.place is Place.HEADER else Thinking.NO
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


def _user_lark(text: str) -> str:
    """The source for a grammar in which the schema of each `%json` is rewritten like any other."""
    parts: list[str] = []
    copied = at = 0
    while found := _LARK_PART.search(text, at):
        at = found.end()
        if found["json"]:
            schema, at = json.JSONDecoder().raw_decode(text, at)
            options = {"x-guidance": schema["x-guidance"]} if "x-guidance" in schema else {}
            parts += text[copied : found.end()], json.dumps(enforceable(simplified(schema)) | options)
            copied = at
    return lark_source("".join(parts) + text[copied:])


def _source(constraint: Mapping[str, Any], schema: Schema | None) -> str:
    from llguidance import LLMatcher

    if "regex" in constraint:
        return LLMatcher.grammar_from_regex(constraint["regex"])
    if "choice" in constraint:
        return lark_source("start: CHOICE\nCHOICE: " + " | ".join(map(json_string, constraint["choice"])))
    options: Any = {"json_allow_general_unicode_escapes": True}
    if constraint.get("disable_any_whitespace"):
        options |= {"whitespace_flexible": False, "whitespace_pattern": None}
    else:
        options["whitespace_pattern"] = constraint.get("whitespace_pattern", JSON_WHITESPACE)
    return LLMatcher.grammar_from_json_schema(json.dumps(enforceable(schema)), overrides=options)
