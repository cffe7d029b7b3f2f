"""The prompt as /v1/completions repeats it under `echo`."""

from typing import NamedTuple

from loopserve.engine.logprobs import equal_entries, read_numbers
from loopserve.outputs import RequestOutput
from loopserve.server.logprobs import LogprobFormatter, Offsets
from loopserve.server.responses import Json
from loopserve.text import Tokenizer


class Echo(NamedTuple):
    text: str
    columns: Json
    """Its log-probabilities. Empty if the call has asked for none."""


class Echoes:
    """Keeps one call's latest prompt, for its other choices and for a next prompt that starts alike.

    An evaluator's prompts differ only in their last few tokens, and formatting one takes longer than scoring it.
    """

    def __init__(self, tokenizer: Tokenizer | None, formatter: LogprobFormatter, adds_special_tokens: bool) -> None:
        self._tokenizer, self._formatter, self._adds_special_tokens = tokenizer, formatter, adds_special_tokens
        self._output: RequestOutput | None = None
        self._echo = Echo("", {})

    def of(self, output: RequestOutput, has_logprobs: bool) -> Echo:
        if self._output is None or self._output.request_id != output.request_id:
            self._echo = self._scored(output) if has_logprobs else Echo(self._text(output), {})
            self._output = output
        return self._echo

    def _text(self, output: RequestOutput) -> str:
        if output.prompt is not None or self._tokenizer is None:
            return output.prompt or ""
        return self._tokenizer.decode(output.prompt_token_ids, skip_special_tokens=False)

    def _scored(self, output: RequestOutput) -> Echo:
        ids, earlier = output.prompt_token_ids, self._output
        known = 0
        if earlier is not None and earlier.prompt_token_ids[0] == ids[0]:
            known = equal_entries(earlier.prompt_logprobs, output.prompt_logprobs)
        scores = read_numbers(output.prompt_logprobs or [None] * len(ids), slice(known, len(ids)))
        columns = self._formatter.columns(ids[known:], scores)
        if known:
            columns = {name: self._echo.columns[name][:known] + column for name, column in columns.items()}
        text, columns["text_offset"] = self._text_and_starts(output, known)
        return Echo(text, columns)

    def _text_and_starts(self, output: RequestOutput, known: int) -> tuple[str, list[int]]:
        tokenizer, ids = self._tokenizer, output.prompt_token_ids
        if tokenizer is None:
            return output.prompt or "", [0] * len(ids)
        if output.prompt is not None:
            return output.prompt, tokenizer.token_starts(output.prompt, self._adds_special_tokens)
        *starts, start = self._earlier_starts(tokenizer, ids, known)
        at = len(starts)
        stream = tokenizer.stream(ids[at : at + 1] if start else (), (), skip_special_tokens=False)
        offsets = Offsets(stream, start)
        return self._echo.text[:start] + offsets.extend(ids[at:]) + stream.finish(), starts + offsets.starts

    def _earlier_starts(self, tokenizer: Tokenizer, ids: list[int], known: int) -> list[int]:
        """The latest prompt's offsets, up to the last shared token that reads the same whatever text precedes it."""
        if known and self._output is not None and self._output.prompt is None:
            starts: list[int] = self._echo.columns["text_offset"]
            for at in reversed(range(known)):
                if starts[at] and (text := tokenizer.token_text(ids[at])) and "\ufffd" not in text:
                    return starts[: at + 1]
        return [0]
