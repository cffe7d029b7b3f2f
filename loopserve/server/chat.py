"""Answers /v1/chat/completions, with a reply's `<think>` text and tool calls separated from its content."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from loopserve.outputs import CompletionOutput, ReplyDelta, ReplyParser, RequestOutput, ToolCallDelta
from loopserve.server.calls import Call
from loopserve.server.responses import ApiError, Json
from loopserve.server.schemas import (
    ChatBody,
    ConversationBody,
    Effort,
    check_characters,
    count_characters,
    template_variables,
)
from loopserve.text import Tokenizer
from loopserve.text.blocks import Blocks, Place
from loopserve.text.reasoning import thinking_in_reply
from loopserve.text.replies import PlainParser


class ConversationCall(Call):
    """What chat completions and responses share: the prompt, and the reading of a reply."""

    def __init__(self, body: ConversationBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        self._readers: dict[int, ReplyParser] = {}

    def _blocks_after(self, prompt: list[int]) -> Blocks | None:
        """None unless the reply is in blocks, and its text leaves their markers out."""
        return self.tokenizer.blocks_after(prompt) if self.tokenizer and self.params.skip_special_tokens else None

    def _set_prompt(
        self,
        body: ConversationBody,
        messages: object,
        tools: object,
        choice: object,
        effort: Effort | None,
        **more: Any,
    ) -> None:
        """The messages, the tools and the choice among them have the form of a chat completion's."""
        check_characters(self.prompt_field, count_characters([messages, body.chat_template_kwargs]))
        prompt = {
            "messages": messages,
            "chat_template_kwargs": template_variables(body.chat_template_kwargs, effort),
            "allow_control_tokens": body.allow_control_tokens,
            "cache_salt": body.cache_salt,
            **more,
        }
        if tools or choice not in ("none", "auto"):
            prompt |= {"tools": tools, "tool_choice": choice, "parallel_tool_calls": body.parallel_tool_calls}
            self.has_tools = True
        self.prompts = self._with_completions([prompt])

    def _read_reply(
        self, output: RequestOutput, sample: CompletionOutput, text: str, is_last: bool
    ) -> tuple[ReplyDelta, bool]:
        """What the sample's new text adds, and whether the reply so far has calls and all of them are whole."""
        if (reader := self._readers.get(sample.index)) is None:
            reader = self._readers[sample.index] = self._new_reader(output, sample)
        if is_last:
            del self._readers[sample.index]
        return reader.feed(text, is_last), bool(reader.calls) and not reader.in_call

    def _new_reader(self, output: RequestOutput, sample: CompletionOutput) -> ReplyParser:
        if sample.new_parser is not None:
            return sample.new_parser(sample.index)
        if self.tokenizer and self._blocks_after(output.prompt_token_ids):
            return self.tokenizer.block_parser(output.prompt_token_ids, sample.data.token_ids)
        return PlainParser(thinking_in_reply(output.prompt or ""))


class ChatCall(ConversationCall):
    id_prefix = "chatcmpl-"
    prompt_field = "messages"
    objects = ("chat.completion", "chat.completion.chunk")
    streams_prompt_logprobs = True
    nullable = ("token_ids",)

    def __init__(self, body: ChatBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_completion_tokens and body.max_tokens not in (None, body.max_completion_tokens):
            raise ApiError(400, "max_tokens and max_completion_tokens differ: give only one", "max_tokens")
        self._set_prompt(
            *(body, body.messages, body.tools, body.tool_choice, body.reasoning_effort),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            add_special_tokens=body.add_special_tokens,
        )
        self.params = body.sampling(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        self._repeats_prompt, self._returns_text = not body.stream, body.return_prompt_text
        self._blocks: dict[int, Blocks | None] = {}  # for each choice, after the tokens that it has sent

    def _about_prompt(self, output: RequestOutput) -> Json:
        return super()._about_prompt(output) | {"prompt_text": output.prompt if self._returns_text else None}

    def _openings(self, output: RequestOutput) -> Iterator[Json]:
        """OpenAI's SDK needs the choices to open in order, and counts an opening's log-probabilities twice."""
        for index in range(self.params.n if self.body.stream else 0):
            choice: Json = {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None if self.params.logprobs is None else {"content": []},
                "finish_reason": None,
                "exit_depths": [],
            }
            if self.params.loop_logprobs is not None:
                choice["loop_outputs"] = []
            if self.body.return_token_ids:
                choice |= {"token_ids": [], "prompt_token_ids": output.prompt_token_ids}
            yield choice

    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        is_streamed = self.body.stream
        (reasoning, content, calls), has_whole_calls = self._read_reply(
            output, sample, text, bool(sample.finish_reason)
        )
        message: Json = {"content": content} if is_streamed else {"role": "assistant", "content": content}
        if reasoning or not is_streamed:
            message["reasoning_content"] = message["reasoning"] = reasoning or None
        if calls:
            message |= {"content": content or None, "tool_calls": [_tool_call(call, is_streamed) for call in calls]}
        if has_whole_calls and sample.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        # The SDK's stream helper joins the lists of a delta, but takes a choice's lists only from its first chunk.
        message |= {name: choice[name] for name in ("exit_depths", "token_ids") if name in choice}
        if "loop_outputs" in choice:  # it joins only lists of plain values, or of objects that have an index
            loops = enumerate(self.formatter.loops(sample.data, tokens), tokens.start)
            message["loop_outputs"] = ({"index": at, "loops": entries} for at, entries in loops)
        choice["delta" if is_streamed else "message"] = message
        if sample.data.logprobs is not None:
            choice["logprobs"] = logprobs = self._logprob_entries(sample, tokens)
            if fields := self._block_fields(output, sample, tokens):
                logprobs["content"] = (entry | more for entry, more in zip(logprobs["content"], fields, strict=True))

    def _block_fields(self, output: RequestOutput, sample: CompletionOutput, tokens: slice) -> list[Json]:
        """For each token of a reply in blocks, what a client cannot tell from its bytes."""
        if sample.index not in self._blocks:
            self._blocks[sample.index] = self._blocks_after(output.prompt_token_ids)
        if (blocks := self._blocks[sample.index]) is None:
            return []
        fields = []
        for token in sample.data.token_ids[tokens]:
            before, (blocks, shown) = blocks.place, blocks.read(token)
            fields.append(_token_fields(Place.THOUGHT in (before, blocks.place), shown))
        self._blocks[sample.index] = blocks
        return fields


@cache
def _token_fields(is_reasoning: bool, shown: bytes | None) -> Json:
    """Tokens share these few objects, so a long reply needs no more memory for them."""
    return {"is_reasoning": is_reasoning, "shown_as": None if shown is None else shown.decode()}


def _tool_call(call: ToolCallDelta, is_streamed: bool) -> Json:
    entry: Json = {"index": call.number} if is_streamed else {}
    if call.id is None:
        return entry | {"function": {"arguments": call.arguments}}
    return entry | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
