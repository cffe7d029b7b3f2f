"""Checks a prompt and its settings against the model and the pool, before any work starts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from random import Random, SystemRandom
from typing import Any

import numpy as np

from loopserve.config import EngineConfig
from loopserve.engine import episodes, loop_settings, tool_calls
from loopserve.engine.protocol import ModelInfo, Prompt
from loopserve.engine.request import ConstrainedGroup, Request
from loopserve.errors import EngineTooSmallError, InvalidRequestError, PromptTooLongError, blaming
from loopserve.planning.plan import NO_RECORDS, Ints, SequenceGroup
from loopserve.sampling_params import SamplingParams
from loopserve.settings.checks import Checker
from loopserve.text import Tokenizer
from loopserve.text.blocks import Place
from loopserve.text.grammar import GrammarCompiler, thinking_after
from loopserve.text.markers import END, THOUGHT
from loopserve.text.reasoning import OPEN, Thinking
from loopserve.text.replies import PlainForm
from loopserve.text.tools import ToolUse

_MAX_TURN_ENDS = 1  # the device's list of stop tokens has room for one beside EOS and stop_token_ids
_TOOL_KEYS = {"tools", "tool_choice", "parallel_tool_calls"}
_PROMPT_KEYS = {  # each kind of prompt, with the other keys that may come with it
    "prompt": set[str](),
    "prompt_token_ids": {"prompt", "prompt_exit_depths", "end_of_turn_ids"},  # the text is then only a label
    "messages": {
        *("add_generation_prompt", "chat_template_kwargs", "chat_template", "continue_final_message"),
        *("add_special_tokens", "allow_control_tokens", *_TOOL_KEYS),
    },
}

_check = Checker(InvalidRequestError)


class InputProcessor:
    def __init__(self, model: ModelInfo, config: EngineConfig) -> None:
        self._model, self._capacity, self._eos, self._tokenizer = model, model.capacity, model.eos, model.tokenizer
        self._context, self._max_logprobs = config.max_model_len or model.shape.max_positions, config.max_logprobs
        self._latest_tools: ToolUse | None = None  # held, so that the next request need not check them again
        self._seeds = SystemRandom() if config.seed is None else Random(config.seed)
        self._compiler = None
        if self._tokenizer is not None:
            self._compiler = GrammarCompiler(self._tokenizer, model.shape.vocab_size, self._ends(chat=True))

    def settings_for(self, prompt: Prompt, params: SamplingParams | None, draws_seed: bool = True) -> SamplingParams:
        """The request's copy of its settings. If it samples and has no seed, it takes the engine's next one."""
        is_scored = isinstance(prompt, Mapping) and "completion" in prompt
        if params is None:
            params = SamplingParams() if is_scored else SamplingParams(**self._model.sampling_defaults)
        elif isinstance(params, SamplingParams):
            params = replace(params)  # which checks it again, in case a field was assigned
        else:
            raise _check.refuse("the sampling settings", "a SamplingParams", params)
        if params.seed is None:  # drawn once, so that a replica which redoes the request gives the same result
            params.seed = self._seeds.getrandbits(64) if draws_seed and params.temperature and not is_scored else 0
        return params

    def process(self, request_id: str, prompt: Prompt, params: SamplingParams | None, draws_seed: bool) -> Request:
        if not isinstance(request_id, str):
            raise _check.refuse("request_id", "a string", request_id)
        params, fields = self.settings_for(prompt, params, draws_seed), _fields(prompt)
        tools, choice = fields.get("tools"), fields.get("tool_choice")
        if tools is None and choice is None:
            return self._process(request_id, fields, params)
        tokenizer, parallel = self._needs_tokenizer("tools"), fields.get("parallel_tool_calls", True)
        use = self._latest_tools = tokenizer.tool_use(tools, choice, parallel, fields.get("chat_template"))
        fields = {**fields, "tools": use}
        if use is None or use.choice is None or "completion" in fields or self._compiler is None:
            return self._process(request_id, fields, params)
        given = params.structured_outputs
        answer = tool_calls.constrain(
            params, use, tokenizer, self._compiler, fields.get("continue_final_message") is True
        )
        text, tokens, group = self._check_all(fields, params)
        if not (use.may_call and isinstance(group, ConstrainedGroup)):
            return self.build(request_id, text, tokens, group)
        group.reply_form = tool_calls.reply_form(use, group, answer)
        try:
            return self.build(request_id, text, tokens, group)
        except InvalidRequestError as error:
            raise tool_calls.blame(use, given, self._compiler, error) from None

    def _process(self, request_id: str, fields: Mapping[str, Any], params: SamplingParams) -> Request:
        return self.build(request_id, *self._check_all(fields, params))

    def _check_all(
        self, fields: Mapping[str, Any], params: SamplingParams
    ) -> tuple[str | None, list[int], SequenceGroup]:
        text, tokens = self._tokenise(fields)
        salt = fields.get("cache_salt")
        if salt is not None and not isinstance(salt, str):
            raise _check.refuse("cache_salt", "a string", salt)
        forced = NO_RECORDS
        if "completion" in fields:
            forced = np.array(self._completion(fields["completion"], text, tokens), np.int32)
            params.max_tokens, params.min_tokens = len(forced), min(params.min_tokens, len(forced))
        max_loops, passes = loop_settings.max_loops(params, self._model), self._model.shape.passes
        given_depths = fields.get("prompt_exit_depths")
        depths = None if given_depths is None else episodes.checked_depths(given_depths, len(tokens), max_loops)
        if (open_turn := episodes.open_turn(depths)) and params.structured_outputs is not None:
            raise InvalidRequestError(
                "structured_outputs cannot carry on a turn, because its grammar would start again in the middle of it. "
                "End the prompt with a given token, whose entry of prompt_exit_depths is 0",
                "structured_outputs",
            )
        if self._model.shape.prefix_lm:
            self._check_bidirectional(len(tokens) - open_turn, depths, params)
        max_tokens = self._max_tokens(len(tokens), params, passes.of(max_loops))
        self._resolve(params)
        end_of_turn = self._end_of_turn(fields)
        stop_tokens = self._stop_tokens(params, end_of_turn)
        allowed = params.allowed_token_ids or range(self._model.shape.vocab_size)
        if params.min_tokens and all(token in stop_tokens for token in allowed):
            raise InvalidRequestError(
                "min_tokens leaves no token to draw: all of allowed_token_ids are stop tokens", "min_tokens"
            )
        group = SequenceGroup(
            prompt=np.array(tokens, np.int32),
            prompt_depths=depths,
            open_turn=open_turn,
            params=params,
            max_tokens=max_tokens,
            limited_by_pool=params.max_tokens is None and len(tokens) + max_tokens < self._context,
            max_loops=max_loops,
            passes=passes,
            has_slot_state=not self._model.shape.shares_prefixes,
            rerun_positions=self._model.shape.rerun_positions(max_loops),
            prefix_lm=self._model.shape.prefix_lm,
            stop_tokens=stop_tokens,
            end_of_turn=end_of_turn,
            trace=loop_settings.trace(params, max_loops, max_tokens, open_turn > 0),
            exit_rule=loop_settings.resolve_exit_rule(params, self._model),
            forced=forced,
            cache_salt=salt,
        )
        loop_settings.check_equal_depths(group, self._model.shape)
        loop_settings.check_output_size(group, self._model.shape)
        if len(forced) and self._model.raw_logprobs and not open_turn:
            loop_settings.replay_if_depths_are_known(group)
        if params.structured_outputs is not None:
            group = self._constrained(group, params.structured_outputs, self._thinking(fields, tokens))
            self._place_in_blocks(group, tokens, fields.get("tools"))
        return text, tokens, group

    def _constrained(self, group: SequenceGroup, constraint: Mapping[str, Any], thinking: Thinking) -> ConstrainedGroup:
        """The device stops only at the tokens that a grammar takes as its end."""
        ends = self._ends(chat=True)
        answer_stops = (group.stop_tokens | group.end_of_turn) - ends
        group.is_constrained, group.stop_tokens = True, ends
        starts = [*constraint.get("choice", ()), constraint.get("regex", "")]
        if thinking is Thinking.MAY_OPEN and any(start.lstrip().startswith(OPEN) for start in starts):
            thinking = Thinking.NO  # or the answer would be taken for a thought
        # A grammar may write a thought itself, so its reply is read like a free one.
        form = None if "grammar" in constraint and thinking is Thinking.NO else PlainForm(thinking)
        return ConstrainedGroup(**vars(group), thinking=thinking, answer_stops=answer_stops, reply_form=form)

    def _place_in_blocks(self, group: ConstrainedGroup, prompt: list[int], use: ToolUse | None) -> None:
        """A grammar of calls writes its own blocks. Any other fills one block of text, and ends where that does."""
        group.blocks = blocks = self._needs_tokenizer("structured_outputs").blocks_after(prompt)
        if blocks is not None and not (use and use.calls_in_blocks):
            group.opens_block = blocks.place in (Place.HEADER, Place.THOUGHT)
            group.answer_stops |= {blocks.ids[END]}

    def build(self, request_id: str, text: str | None, tokens: list[int], group: SequenceGroup) -> Request:
        """The request for a group that has been checked, here or in another process. This compiles its grammar."""
        return Request(request_id, text, tokens, group, self._tokenizer, self._compiler)

    def _check_bidirectional(self, length: int, depths: Ints | None, params: SamplingParams) -> None:
        """`length` leaves out a turn that is carried on."""
        reason = "this model's prompt attends both ways"
        if params.prompt_logprobs is not None:
            raise InvalidRequestError(
                f"prompt_logprobs is not possible, because {reason}, so each position would see the token that it "
                "is to predict. Score the text as a completion instead",
                "prompt_logprobs",
            )
        if depths is not None and depths[:length].any():
            raise InvalidRequestError(
                f"prompt_exit_depths cannot mark a turn that given tokens follow, because {reason}, so the turn's KV "
                "cannot be kept. Leave it out, and all the tokens are one new prompt",
                "prompt_exit_depths",
            )
        if length > self._capacity.prefill_rows:
            raise EngineTooSmallError(
                f"the prompt has {length} tokens and must fit one tick, because {reason}: "
                f"raise max_num_batched_tokens from {self._capacity.prefill_rows}"
            )

    def _thinking(self, fields: Mapping[str, Any], tokens: list[int]) -> Thinking:
        tokenizer = self._needs_tokenizer("structured_outputs")
        if "completion" in fields:
            raise InvalidRequestError(
                "structured_outputs cannot apply to scoring, where the tokens are given", "structured_outputs"
            )
        template = fields.get("chat_template")
        may_think = tokenizer.knows_thinking if template is None else "think>" in template or THOUGHT in template
        may_think &= (fields.get("chat_template_kwargs") or {}).get("enable_thinking") is not False
        starts_reply = "messages" in fields and not fields.get("continue_final_message")
        return thinking_after(tokenizer, tokens, starts_reply, may_think)

    def _resolve(self, params: SamplingParams) -> None:
        """Fit the request's copy of its settings to the model, so that the device can read them as they are."""
        vocab = self._model.shape.vocab_size
        self._token_ids("logit_bias", list(params.logit_bias or ()))
        self._token_ids("allowed_token_ids", list(params.allowed_token_ids or ()))
        for name in ("logprobs", "prompt_logprobs", "loop_logprobs"):
            if count := getattr(params, name):
                if 0 <= self._max_logprobs < count:
                    raise _check.refuse(name, f"at most the engine's max_logprobs ({self._max_logprobs})", count)
                setattr(params, name, min(count, vocab))
        params.top_k = params.top_k if 0 < params.top_k < vocab else 0

    def _needs_tokenizer(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                f"{what} needs a tokenizer, and the checkpoint has no tokenizer.json. Use token ids, "
                "or install the extra 'sentencepiece' if it has a tokenizer.model",
                what if what.isidentifier() else None,
            )
        return self._tokenizer

    def _tokenise(self, fields: Mapping[str, Any]) -> tuple[str | None, list[int]]:
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            tokens = _check.items("prompt_token_ids", fields["prompt_token_ids"])
        else:
            tokenizer = self._needs_tokenizer("a text prompt")
            if "messages" in fields:
                options = {name: fields[name] for name in _PROMPT_KEYS["messages"] - _TOOL_KEYS if name in fields}
                options["tools"] = fields.get("tools")
                check = partial(self._check_length, tokenizer)
                text, tokens = tokenizer.encode_chat(fields["messages"], check_text=check, **options)
            elif isinstance(text, str):
                self._check_length(tokenizer, text)
                tokens = tokenizer.encode(text)
            else:
                raise _check.refuse("prompt", "a string", text)
        if not tokens:
            raise InvalidRequestError("the prompt is empty")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens")
        return text, self._token_ids("prompt", tokens)

    @blaming("completion")
    def _completion(self, given: object, text: str | None, prompt: list[int]) -> list[int]:
        if isinstance(given, str):
            tokenizer = self._needs_tokenizer("a text completion")
            self._check_length(tokenizer, given)
            # Alone, a text may get a leading space or other tokens than it has after the prompt.
            before = text if isinstance(text, str) else tokenizer.decode(prompt[-16:], skip_special_tokens=False)
            for lead in (before, "\n", ""):  # the first whose last token does not merge with the completion
                start, both = (tokenizer.encode(each, add_special_tokens=False) for each in (lead, lead + given))
                if both[: len(start)] == start:
                    break
            tokens = both[len(start) :]
        else:
            tokens = _check.items("the completion", given)
        if not tokens:
            raise InvalidRequestError("the completion is empty")
        if len(prompt) + len(tokens) > self._context:
            raise self._too_long(f"{len(prompt) + len(tokens)} tokens with its completion")
        return self._token_ids("completion", tokens)

    def _check_length(self, tokenizer: Tokenizer, text: str) -> None:
        if self._is_far_too_long(text, tokenizer):
            raise self._too_long(f"{len(text)} characters")

    def _is_far_too_long(self, text: str, tokenizer: Tokenizer) -> bool:
        """Avoids tokenising all of a huge text. If tokens have no greatest length, only its start is tokenised."""
        if tokenizer.max_token_chars:
            return len(text) > tokenizer.max_token_chars * self._context
        start = text[: 16 * self._context]
        return len(start) < len(text) and len(tokenizer.encode(start)) > 2 * self._context

    def _too_long(self, size: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt is too long: it has {size}, and max_model_len is {self._capacity.positions} tokens for "
            "prompt and output together",
            "prompt",
        )

    def _token_ids(self, name: str, tokens: list[Any]) -> list[int]:
        highest = self._model.shape.vocab_size - 1
        if not tokens or (set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= highest):
            return tokens
        owner = f"the {name}" if name in ("prompt", "completion") else name
        with blaming(name):
            return [_check.integer(f"each token id of {owner}", token, 0, highest) for token in tokens]

    def _max_tokens(self, length: int, params: SamplingParams, max_passes: int) -> int:
        """Clip `max_tokens` to the context. The pool's size clips only None, or results would depend on memory."""
        fits = min(self._capacity.positions, self._capacity.tokens_in_pool(max_passes))
        count = max(1, fits - length) if params.max_tokens is None else min(params.max_tokens, self._context - length)
        if length + count > fits:
            raise EngineTooSmallError(
                f"the request can never fit the KV pool: it may reach {length + count} tokens ({length} of prompt and "
                f"max_tokens {count}), and the engine has room for {fits}. Shorten it, or raise kv_cache_memory_bytes",
                "prompt" if length >= fits else "max_tokens",
            )
        return count

    def _end_of_turn(self, fields: Mapping[str, Any]) -> frozenset[int]:
        """The tokens other than EOS that end a reply: the chat template's, or those that a continuation names."""
        if "messages" in fields:
            template = fields.get("chat_template")
            theirs = self._needs_tokenizer("messages").end_of_turn_under(template) if template else frozenset()
            return (self._known(theirs) or self._ends(chat=True)) - self._eos
        if (given := fields.get("end_of_turn_ids")) is None:
            return frozenset()
        return frozenset(self._token_ids("end_of_turn_ids", _check.items("end_of_turn_ids", given, _MAX_TURN_ENDS)))

    def _stop_tokens(self, params: SamplingParams, end_of_turn: frozenset[int]) -> frozenset[int]:
        if params.stop:
            self._needs_tokenizer("stop")
        tokens = frozenset(self._token_ids("stop_token_ids", list(params.stop_token_ids or ())))
        if params.structured_outputs is not None:  # a complete answer allows only these
            return tokens | self._ends(chat=True)
        return tokens if params.ignore_eos else tokens | self._ends(chat=False) | end_of_turn

    def _ends(self, chat: bool) -> frozenset[int]:
        ends = self._eos | self._tokenizer.end_of_turn_ids if chat and self._tokenizer else self._eos
        return self._known(ends)

    def _known(self, tokens: frozenset[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if token < self._model.shape.vocab_size)


def _fields(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise _check.refuse("a prompt", "a string, a list of token ids or a mapping", prompt)
    for kind, others in _PROMPT_KEYS.items():
        if kind in prompt and prompt.keys() <= {kind, "cache_salt", "completion", *others}:
            return prompt
    if "prompt_exit_depths" in prompt and "prompt_token_ids" not in prompt:
        raise InvalidRequestError(
            "prompt_exit_depths needs the prompt as token ids, since it has an entry for each", "prompt_exit_depths"
        )
    raise _check.refuse(
        "a prompt's keys",
        "one of 'prompt', 'prompt_token_ids' and 'messages', and maybe 'cache_salt' or 'completion'",
        list(prompt),
    )
