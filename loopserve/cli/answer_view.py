"""Shows one answer as it grows, each token in the colour of its loop count, and then its log-probabilities."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.cells import cell_len

from loopserve.batch.messages import count
from loopserve.cli.terminal import Terminal
from loopserve.outputs import CompletionOutput, Logprob, RequestOutput
from loopserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

# These are among the eight standard colours, so they stay distinct on any terminal and follow its theme.
_COLOURS = ("green", "cyan", "yellow", "magenta")


class AnswerView:
    def __init__(
        self,
        terminal: Terminal,
        engine: "EngineProtocol",
        params: SamplingParams,
        request: RequestOutput,
        is_scored: bool = False,
    ) -> None:
        self._is_scored = is_scored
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
                self._terminal.write(f" {token}" if self._tokens else str(token), colour(depth, self._num_loops))
            else:
                self._depth_of_next_chars.extend([depth] * len(self._stream.push(token)))
            self._tokens += 1
        known = self._depth_of_next_chars
        # An unfinished character at the very end was never decoded here. It belongs to the last token.
        chars = [(known.popleft() if known else sample.exit_depths[-1], char) for char in sample.text[self._chars :]]
        self._chars += len(chars)
        for depth, run in groupby(chars, lambda pair: pair[0]):
            self._terminal.write("".join(char for _, char in run), colour(depth, self._num_loops))

    def close(self, sample: CompletionOutput) -> None:
        """Ends the answer, whether or not it is finished."""
        terminal = self._terminal
        terminal.end_line()
        if sample.finish_reason == "error":
            terminal.line(f"(failed: {sample.stop_reason})", "dim")
        elif self._is_scored:
            terminal.line(f"(scored {count(self._tokens, 'token')}: logprob {sample.cumulative_logprob:z.3f})", "dim")
        elif sample.finish_reason == "length":
            limit = "--max-tokens" if self._tokens == self._params.max_tokens else "the end of the context"
            terminal.line(f"(cut off by {limit} after {count(self._tokens, 'token')})", "dim")
        elif sample.finish_reason == "stop" and self._stream is not None and not self._chars:
            terminal.line("(no text)", "dim")
        if not terminal.coloured and self._num_loops > 1 and sample.exit_depths:
            terminal.line(f"loops: {' '.join(map(str, sample.exit_depths))}")
        if sample.logprobs is not None:
            show_scores(terminal, "token", sample.token_ids, sample.logprobs, self._params.logprobs or 0)


def colour(depth: int, num_loops: int) -> str:
    """If there are more loops than colours, each colour covers a range. Depths past `num_loops` get the last."""
    return "" if num_loops == 1 else _COLOURS[(min(depth, num_loops) * len(_COLOURS) - 1) // num_loops]


def show_legend(terminal: Terminal, num_loops: int) -> None:
    if num_loops == 1 or not terminal.coloured:
        return
    terminal.write("Loops behind each token:", "dim")
    for name, group in groupby(range(1, num_loops + 1), lambda depth: colour(depth, num_loops)):
        first, *rest = group
        terminal.write(" ")
        terminal.write(f" {first}-{rest[-1]} " if rest else f" {first} ", f"reverse {name}")
    terminal.end_line()


def show_scores(
    terminal: Terminal,
    title: str,
    token_ids: Sequence[int],
    positions: Sequence[dict[int, Logprob] | None],
    top: int,
) -> None:
    """One row for each token that has a score, with the `top` likeliest tokens at its position."""
    scored = [(token, scores) for token, scores in zip(token_ids, positions, strict=True) if scores is not None]
    rows = [(title, "logprob", "likeliest" if top else "")]
    for token, scores in scored:
        likeliest = sorted(scores.items(), key=lambda item: item[1].rank)[:top]
        others = "  ".join(f"{_label(other, score)} {score.logprob:z.3f}" for other, score in likeliest)
        rows.append((_label(token, scores[token]), f"{scores[token].logprob:z.3f}", others))
    width = max(cell_len(label) for label, _, _ in rows)
    for at, (label, logprob, others) in enumerate(rows):
        padding = " " * (width - cell_len(label))
        terminal.line(f"  {label}{padding} {logprob:>8}  {others}".rstrip(), "" if at else "dim")


def _label(token: int, score: Logprob) -> str:
    return repr(score.decoded_token) if score.decoded_token else str(token)
