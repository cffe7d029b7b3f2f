"""Turns a chat's tools into the constraint that its samples run under, and the form in which they are read."""

import hashlib
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from loopserve.engine.request import ConstrainedGroup
from loopserve.errors import InvalidRequestError
from loopserve.sampling_params import SamplingParams
from loopserve.settings.structured import as_text, shared
from loopserve.text import Tokenizer
from loopserve.text.grammar import GrammarCompiler
from loopserve.text.json_schema import Schema
from loopserve.text.reasoning import Thinking
from loopserve.text.tool_grammar import tool_grammar
from loopserve.text.tool_parser import ReplyForm
from loopserve.text.tools import ToolUse

_latest: WeakKeyDictionary[ToolUse, tuple[object, Mapping[str, Any]]] = WeakKeyDictionary()
"""The constraint that was last written for some tools, after all else that it depends on."""


def constrain(
    params: SamplingParams, use: ToolUse, tokenizer: Tokenizer, compiler: GrammarCompiler, continues: bool
) -> Schema | None:
    """Change the request's copy of its settings. Returns the schema for a reply that calls no tool, if it has one."""
    given = params.structured_outputs
    if not use.may_call and (given is not None or params.ignore_eos):
        return None
    answer = None if given is None else compiler.compile(given).schema  # a fault in it is not the tools'
    if given is not None and use.choice == "auto":
        if answer is None:
            raise InvalidRequestError("with tools and tool_choice 'auto', structured_outputs must be JSON", "tools")
        if spacing := given.keys() - {"json", "json_object"}:
            raise InvalidRequestError(
                f"with tools and tool_choice 'auto', structured_outputs takes no {min(spacing)}", "tools"
            )
    tag_ids = {tag: token for tag in use.format.tags if (token := tokenizer.token_id(tag)) is not None}
    key = tag_ids, continues, None if given is None else as_text(given)
    if (latest := _latest.get(use)) is None or latest[0] != key:
        latest = _latest[use] = key, shared({"grammar": tool_grammar(use, tag_ids, answer, continues)})
    params.structured_outputs = latest[1]
    if use.calls_in_blocks:
        params.skip_special_tokens = True  # the markers then read as the tags that the parser knows
    elif use.may_call and any(not tokenizer.decode([token]) for token in tag_ids.values()):
        params.skip_special_tokens = False  # the parser must see the tags, and the grammar allows no other such token
    return answer


def blame(use: ToolUse, constraint: Mapping[str, Any] | None, compiler: GrammarCompiler, error: Exception) -> Exception:
    """The error for a grammar of tools that did not compile, naming the schema that is at fault."""
    for name, schema in use.schemas.items():
        try:
            compiler.compile({"json": schema})
        except InvalidRequestError as cause:
            return InvalidRequestError(f"tools: in the parameters of {name!r}, {cause}", "tools")
    return InvalidRequestError(f"tools{' and structured_outputs' * (constraint is not None)}: {error}", "tools")


def reply_form(use: ToolUse, group: ConstrainedGroup, answer: Schema | None) -> ReplyForm:
    """The ids of calls follow from the prompt and the seed: they differ between turns, and repeat with the request."""
    seed = group.params.seed if group.params.temperature else 0
    key = hashlib.blake2b(b"%d %b" % (seed or 0, group.prompt.tobytes()), digest_size=16).digest()
    return ReplyForm(use, group.thinking is Thinking.IS_OPEN, key, answer)
