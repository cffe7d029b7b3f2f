"""Answers /v1/chat/completions, with a reply's `<think>` text separated from its content."""

from collections.abc import Iterator
from enum import Enum, auto

from loopserve.engine.logprobs import read_once
from loopserve.outputs import CompletionOutput, RequestOutput
from loopserve.server.calls import Call
from loopserve.server.responses import ApiError, Json
from loopserve.server.schemas import ChatBody, check_characters, count_characters
from loopserve.text import Tokenizer

OPEN, CLOSE = "<think>", "</think>"


class _Part(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    ANSWER = auto()


class ReasoningSplitter:
    """Reasoning opens at the start of the reply, or at the end of the prompt. Tags anywhere else are plain text."""

    def __init__(self, prompt: str) -> None:
        self._part = _Part.REASONING if prompt.rstrip().endswith(OPEN) else _Part.UNDECIDED
        self._held = ""

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """Return the reasoning and the answer that are now certain. Text that may yet become a tag is held back."""
        if self._part is _Part.ANSWER:
            return "", text
        text, self._held = self._held + text, ""
        if self._part is _Part.UNDECIDED:
            start = text.lstrip()
            if start.startswith(OPEN):
                self._part, text = _Part.REASONING, start.removeprefix(OPEN)
            elif OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._part = _Part.ANSWER
                return "", text
        reasoning, closed, answer = text.partition(CLOSE)
        if closed:
            self._part = _Part.ANSWER
        elif not last and (tag := text.rfind("<")) >= 0 and CLOSE.startswith(text[tag:]):
            reasoning, self._held = text[:tag], text[tag:]
        return reasoning, answer


class ChatCall(Call):
    id_prefix = "chatcmpl"
    prompt_field = "messages"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_completion_tokens and body.max_tokens not in (None, body.max_completion_tokens):
            raise ApiError(400, "max_tokens and max_completion_tokens differ: give only one", "max_tokens")
        check_characters("messages", count_characters([body.messages, body.chat_template_kwargs]))
        variables = body.chat_template_kwargs or {}
        if (effort := body.reasoning_effort) is not None:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}
        prompt = {
            "messages": body.messages,
            "add_generation_prompt": body.add_generation_prompt,
            "chat_template_kwargs": variables,
            "continue_final_message": body.continue_final_message,
            "add_special_tokens": body.add_special_tokens,
            "allow_control_tokens": body.allow_control_tokens,
            "cache_salt": body.cache_salt,
        }
        self.prompts = self._with_completions([prompt])
        self.params = body.sampling(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        self._splitters: dict[int, ReasoningSplitter] = {}
        self._has_openings = body.stream

    def _openings(self, output: RequestOutput) -> Iterator[Json]:
        """OpenAI's SDK needs the choices to open in order, and counts an opening's log-probabilities twice."""
        for index in range(self.params.n if self._has_openings else 0):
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
        message: Json = {} if self.body.stream else {"role": "assistant"}
        if tokens.start == 0:
            self._splitters[sample.index] = ReasoningSplitter(output.prompt or "")
        reasoning, message["content"] = self._splitters[sample.index].split(text, sample.finish_reason is not None)
        if reasoning or not self.body.stream:
            message["reasoning_content"] = reasoning or None
        # The SDK's stream helper joins the lists of a delta, but keeps a choice's own from its first chunk only.
        message |= {name: choice[name] for name in ("exit_depths", "token_ids") if name in choice}
        if "loop_outputs" in choice:  # it joins only lists of plain values, or of objects that have an index
            loops = enumerate(self.formatter.loops(sample.data, tokens), tokens.start)
            message["loop_outputs"] = ({"index": at, "loops": own} for at, own in loops)
        choice["delta" if self.body.stream else "message"] = message
        if (scores := sample.data.logprobs) is not None:
            ids = sample.data.token_ids[tokens]
            choice["logprobs"] = self.formatter.entries(ids, read_once(scores, tokens), self.params.logprobs or 0)
