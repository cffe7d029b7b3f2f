"""Answers /v1/completions."""

from collections.abc import Sequence

from loopserve.engine.logprobs import read_once
from loopserve.outputs import CompletionOutput, RequestOutput
from loopserve.server.calls import Call
from loopserve.server.logprobs import Offsets
from loopserve.server.responses import ApiError, Json
from loopserve.server.schemas import CompletionBody
from loopserve.server.settings import MAX_TRACE_ENTRIES
from loopserve.text import Tokenizer


class CompletionCall(Call):
    id_prefix = "cmpl"
    prompt_field = "prompt"
    objects = ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        self.prompts = [
            {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "cache_salt": body.cache_salt}
            for prompt in body.prompts()
        ]
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is not supported, except when it equals n", "best_of", "unsupported_value")
        if len(body.exit_trace or ()) * len(self.prompts) > MAX_TRACE_ENTRIES:
            raise ApiError(400, f"exit_trace is limited to {MAX_TRACE_ENTRIES} entries over all prompts", "exit_trace")
        has_text = any(isinstance(prompt, str) for prompt in body.prompts())
        if not body.add_special_tokens and has_text and tokenizer is not None and tokenizer.encode(""):
            message = "add_special_tokens cannot be false for text, since this tokenizer adds some: send token ids"
            raise ApiError(400, message, "add_special_tokens", "unsupported_value")
        self.echoes = body.echo
        # The engine always samples a token. A call that only scores its prompt is not shown it.
        self.shows_output = not (body.echo and body.max_tokens == 0)
        self.params = body.sampling(
            max_tokens=body.max_tokens if self.shows_output else 1,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        self._offsets: dict[int, Offsets] = {}
        self._echoed: tuple[str, Json] = ("", {})  # the latest prompt's request id and columns, which its choices share

    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        echoes = self.echoes and tokens.start == 0
        echo = self._prompt_text(output) if echoes else ""
        choice["text"] = echo + text
        if not self.shows_output and sample.finish_reason != "abort":
            choice["finish_reason"], choice["stop_reason"] = "length", None
        if (scores := sample.data.logprobs) is None:
            return
        if tokens.start == 0:
            skips = self.params.skip_special_tokens
            self._offsets[choice["index"]] = self._new_offsets(output.prompt_token_ids, skips, len(echo))
        ids = sample.data.token_ids[tokens]
        columns = self.formatter.columns(ids, read_once(scores, tokens), self._offsets[choice["index"]].of(ids))
        if echoes:
            if self._echoed[0] != output.request_id:
                self._echoed = output.request_id, self._prompt_columns(output, echo)
            before = self._echoed[1]
            columns = {name: before[name] + column for name, column in columns.items()}
        choice["logprobs"] = columns

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None or self.tokenizer is None:
            return output.prompt or ""
        return self.tokenizer.decode(output.prompt_token_ids, skip_special_tokens=False)

    def _prompt_columns(self, output: RequestOutput, text: str) -> Json:
        ids, cursor = output.prompt_token_ids, self._new_offsets((), False, 0)
        offsets = cursor.of(ids)
        if cursor.end > len(text):  # the tokenizer has added special tokens that are not in the text
            offsets = [min(offset, len(text)) for offset in self._new_offsets((), True, 0).of(ids)]
        return self.formatter.columns(ids, output.prompt_logprobs or [None] * len(ids), offsets)

    def _new_offsets(self, after: Sequence[int], skip_special_tokens: bool, start: int) -> Offsets:
        return Offsets(self.tokenizer.stream(after, (), skip_special_tokens) if self.tokenizer else None, start)
