"""Answers /v1/responses. A whole answer is the response that a stream's last event holds."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate, count

from loopserve.outputs import CompletionOutput, RequestOutput, ToolCallDelta
from loopserve.server.chat import ConversationCall
from loopserve.server.responses import ApiError, Json, encode, event
from loopserve.server.responses_input import ResponsesBody, as_chat_choice, as_chat_tool, as_messages
from loopserve.text import Tokenizer
from loopserve.text.blocks import Blocks
from loopserve.text.reasoning import CLOSE, ReasoningSplitter

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_REPEATED = (
    *("instructions", "max_output_tokens", "max_tool_calls", "tools", "tool_choice", "parallel_tool_calls"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs"),
    *("user", "safety_identifier", "prompt_cache_key"),
)
"""The fields of a request that its response has too."""


class ResponsesCall(ConversationCall):
    id_prefix = "resp_"
    prompt_field = "input"
    objects = ("response", "response")

    def __init__(self, body: ResponsesBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        body.refuse_chat_fields()
        tools, effort = [*map(as_chat_tool, body.tools)], body.reasoning.effort
        self._set_prompt(body, as_messages(body), tools, as_chat_choice(body.tool_choice), effort)
        self.params = body.sampling(max_tokens=body.max_output_tokens, logprobs=body.logprobs())
        self._items: list[Json] = []
        self._response: Json = {
            "created_at": self.head.pop("created"),
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{name: getattr(body, name) for name in _REPEATED},
            "text": {"format": body.text.format or {"type": "text"}},
            "reasoning": {"effort": effort, "summary": None},
            "truncation": "disabled",
            "store": False,
            "background": False,
            "service_tier": "default",
            "metadata": body.metadata or {},
        }
        self._open: Json | None = None  # the last item, until it is done
        self._pieces: list[str] = []  # its text or its arguments
        self._logprobs: list[Json] = []  # of its tokens, if it is a message
        self._held: list[Json] = []  # of the tokens whose text is in no item yet
        self._thought: ReasoningSplitter | None = None
        self._events: list[bytes] = []
        self._numbers, self._has_started = count(), False

    def answer(self, outputs: Mapping[int, RequestOutput]) -> Iterator[bytes]:
        yield from self.events(outputs)  # this yields nothing unless the answer is streamed
        yield encode(self.head | self._response)

    def events(self, unread: Mapping[int, RequestOutput]) -> Iterator[bytes]:
        self._start()
        for _ in self.choices(unread):
            yield self._take_events()

    def last_events(self, error: ApiError | None) -> bytes:
        self._start()
        if error is not None:
            details = error.body()["error"]
            self._close_item("incomplete")
            # The SDK raises an exception only for an event that has the field `error`.
            self._emit("error", code=details["code"], message=details["message"], param=None, error=details)
            self._response |= {"status": "failed", "error": {"code": "server_error", "message": details["message"]}}
        self._emit(f"response.{self._response['status']}", response=self.head | self._response)
        return self._take_events()

    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        if sample.data.logprobs is not None:
            pieces = sample.data.pieces[tokens.start : sample.until.pieces]
            entries = self._logprob_entries(sample, tokens)["content"]
            count = len(pieces) - bool(sample.finish_reason)  # the last piece is what the end of the text released
            for entry, piece in zip(entries, pieces[:count], strict=False):
                self._add_token(output, sample, entry, piece)
            text = "".join(pieces[count:])
        self._add_reply(output, sample, text, is_last=sample.finish_reason is not None)
        if sample.finish_reason is not None:
            self._finish(output, sample)

    def _add_token(self, output: RequestOutput, sample: CompletionOutput, entry: Json, piece: str) -> None:
        """Only a message has log-probabilities. Reading one token at a time shows which tokens are in it."""
        thought = self._thought = self._thought or ReasoningSplitter(output.prompt or "")
        was_thinking, (_, answer) = thought.in_reasoning, thought.split(piece, last=False)
        if was_thinking or thought.in_reasoning:
            self._held = [entry] if answer else []
        else:
            self._held.append(entry)
        self._add_reply(output, sample, piece, is_last=False)

    def _add_reply(self, output: RequestOutput, sample: CompletionOutput, text: str, is_last: bool) -> None:
        (reasoning, content, calls), _ = self._read_reply(output, sample, text, is_last)
        if reasoning:  # it may be a later thought, in a reply of blocks
            self._held = self._held[-1:] if content else []
        self._add_text("reasoning", reasoning, [])
        self._add_text("message", content, self._held)
        for call in calls:
            self._add_to_call(call)
        if content or calls:
            self._held = []

    def _finish(self, output: RequestOutput, sample: CompletionOutput) -> None:
        is_whole = sample.finish_reason == "stop" and (self._open is None or self._open["type"] != "function_call")
        status = "completed" if is_whole else "incomplete"
        if all(item["type"] == "reasoning" for item in self._items) and is_whole:
            self._open_text("message")
        self._close_item(status)
        self._response["status"] = status
        if sample.finish_reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif sample.finish_reason == "abort":
            error = {"code": "server_error", "message": "a control call has aborted the request"}
            self._response |= {"status": "failed", "error": error}
        usage, has_thought = self.usage(), any(item["type"] == "reasoning" for item in self._items)
        blocks = self.tokenizer.blocks_after(output.prompt_token_ids) if self.tokenizer else None
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": _reasoning_tokens(sample, blocks) if has_thought else 0},
            "total_tokens": usage["total_tokens"],
        }
        self._response["exit_depths"] = sample.exit_depths

    def _add_text(self, kind: str, text: str, logprobs: list[Json]) -> None:
        if not text:
            return
        if self._open is None or self._open["type"] != kind:
            self._open_text(kind)
        self._pieces.append(text)
        self._logprobs += logprobs
        self._emit_on_item(f"{_PARTS[kind]}.delta", content_index=0, delta=text, **_scores(kind, logprobs))

    def _open_text(self, kind: str) -> None:
        fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._open_item(kind, fields | {"content": []})
        self._emit_on_item("content_part.added", content_index=0, part=_part(kind, "", []))

    def _add_to_call(self, call: ToolCallDelta) -> None:
        if call.id is not None:
            self._open_item("function_call", {"call_id": call.id, "name": call.name, "arguments": ""})
        self._pieces.append(call.arguments)
        self._emit_on_item("function_call_arguments.delta", delta=call.arguments)
        if call.ends:
            self._close_item("completed")

    def _open_item(self, kind: str, fields: Json) -> None:
        self._close_item("completed")
        name = f"{_ID_PREFIXES[kind]}_{self.head['id'].removeprefix(self.id_prefix)}_{len(self._items)}"
        self._open = {"id": name, "type": kind, "status": "in_progress", **fields}
        self._pieces, self._logprobs = [], []
        self._emit("response.output_item.added", output_index=len(self._items), item=self._open)
        self._items.append(self._open)

    def _close_item(self, status: str) -> None:
        if (item := self._open) is None:
            return
        kind, text, item["status"] = item["type"], "".join(self._pieces), status
        if kind != "function_call":
            item["content"] = [_part(kind, text, self._logprobs)]
            self._emit_on_item(f"{_PARTS[kind]}.done", content_index=0, text=text, **_scores(kind, self._logprobs))
            self._emit_on_item("content_part.done", content_index=0, part=item["content"][0])
        else:
            item["arguments"] = text
            if status == "completed":
                self._emit_on_item("function_call_arguments.done", name=item["name"], arguments=text)
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)
        self._open = None

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            for kind in ("response.created", "response.in_progress"):
                self._emit(kind, response=self.head | self._response)

    def _emit_on_item(self, kind: str, **fields: object) -> None:
        self._emit(f"response.{kind}", item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self.body.stream:
            data = event({"type": kind, "sequence_number": next(self._numbers), **fields})
            self._events.append(b"event: %b\n%b" % (kind.encode(), data))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
    fields = {"annotations": [], "logprobs": logprobs} if kind == "message" else {}
    return {"type": _PARTS[kind], "text": text} | fields


def _scores(kind: str, logprobs: list[Json]) -> Json:
    return {"logprobs": logprobs} if kind == "message" else {}


def _reasoning_tokens(sample: CompletionOutput, blocks: Blocks | None) -> int:
    """The tokens up to the end of the thought. A sample has one piece of text for each token."""
    if blocks is not None:
        return blocks.count_thought_tokens(sample.token_ids)
    if (at := sample.text.find(CLOSE)) < 0:
        return sample.until.tokens
    ends = list(accumulate(map(len, sample.data.pieces[: sample.until.pieces])))
    return min(bisect_left(ends, at + len(CLOSE)) + 1, sample.until.tokens)
