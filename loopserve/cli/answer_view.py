"""Shows one answer as it grows, each token in the colour of its loops."""

from collections import deque
from itertools import groupby
from typing import TYPE_CHECKING

from loopserve.cli.palette import colour
from loopserve.cli.scores import show_scores
from loopserve.cli.terminal import Terminal, count
from loopserve.outputs import CompletionOutput, RequestOutput
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


class AnswerView:
    def __init__(
        self, terminal: Terminal, engine: "EngineProtocol", params: SamplingParams, request: RequestOutput
    ) -> None:
        self._terminal, self._params, self._num_loops = terminal, params, engine.num_loops
        # The engine's text may cover several tokens, or lag while a stop string could begin. Decoding the tokens
        # again without stop strings tells which token each character came from.
        self._stream = None
        if engine.tokenizer is not None:
            self._stream = engine.tokenizer.stream(request.prompt_token_ids, (), params.skip_special_tokens)
        self._depth_of_next_chars: deque[int] = deque()
        self._tokens = 0
        self._chars = 0

    def update(self, sample: CompletionOutput) -> None:
        """Shows whatever `sample` has that is not shown yet."""
        for token, depth in zip(sample.token_ids[self._tokens :], sample.exit_depths[self._tokens :], strict=True):
            if self._stream is None:
                self._write(f" {token}" if self._tokens else str(token), depth)
            else:
                self._depth_of_next_chars.extend([depth] * len(self._stream.push(token)))
            self._tokens += 1
        known = self._depth_of_next_chars
        # An unfinished character at the very end was never decoded here. It belongs to the last token.
        chars = [(known.popleft() if known else sample.exit_depths[-1], char) for char in sample.text[self._chars :]]
        self._chars += len(chars)
        for depth, run in groupby(chars, lambda pair: pair[0]):
            self._write("".join(char for _, char in run), depth)

    def close(self, sample: CompletionOutput) -> None:
        """Ends the answer, whether or not it is finished."""
        terminal = self._terminal
        terminal.end_line()
        if sample.finish_reason == "error":
            terminal.line(f"(failed: {sample.stop_reason})", "dim")
        elif sample.finish_reason == "length":
            limit = "--max-tokens" if self._tokens == self._params.max_tokens else "the end of the context"
            terminal.line(f"(cut off by {limit} after {count(self._tokens, 'token')})", "dim")
        elif sample.finish_reason == "stop" and self._stream is not None and not self._chars:
            terminal.line("(no text)", "dim")
        if not terminal.coloured and self._num_loops > 1 and sample.exit_depths:
            terminal.line(f"loops: {' '.join(map(str, sample.exit_depths))}")
        if sample.logprobs is not None:
            show_scores(terminal, "token", sample.token_ids, sample.logprobs, self._params.logprobs or 0)

    def _write(self, text: str, depth: int) -> None:
        self._terminal.write(text, colour(depth, self._num_loops))
