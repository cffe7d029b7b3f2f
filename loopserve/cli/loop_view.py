"""The table of one token's loops: what each predicted, and its exit signal against the threshold."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len, chop_cells, set_cell_size

from loopserve.batch.messages import count
from loopserve.cli.terminal import Terminal
from loopserve.errors import InputError
from loopserve.outputs import CompletionOutput, LoopOutput
from loopserve.sampling_params import NO_EXIT_THRESHOLDS, SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

Line = tuple[str, str]
"""Text, and its style."""

EXIT_STYLE = "bold"
_RISING = ("gate", "confidence")  # a token leaves once these reach the threshold, and once the others are below it
_LEAST_ROOM = 16  # columns; with fewer, the likeliest tokens go on a line below the figures
_UNLIMITED = 10**6


def parse_positions(texts: Sequence[str]) -> list[int] | None:
    """Numbers such as `0,3,-1`. None stands for `all`."""
    words = " ".join(texts).replace(",", " ").split()
    try:
        return None if "all" in words else [int(word) for word in words or [""]]
    except ValueError:
        raise InputError(f"a token is chosen by its number, as in 0, 3,4 or -1, or by all. Got {words}") from None


class LoopView:
    """One answer's per-loop outputs."""

    def __init__(self, engine: "EngineProtocol", params: SamplingParams, sample: CompletionOutput) -> None:
        self.sample, self._tokenizer, self._top = sample, engine.tokenizer, params.loop_logprobs or 0
        self._max_loops = params.max_loops or engine.num_loops
        defaults = engine.info.loop_defaults
        self._rule, threshold = defaults.resolve(params.exit_rule, params.exit_threshold, needs_threshold=False)
        is_off = self._rule == "none" or threshold == NO_EXIT_THRESHOLDS.get(self._rule)
        self._threshold = None if is_off else threshold

    def __len__(self) -> int:
        return len(self.sample.token_ids)

    def show(self, terminal: Terminal, positions: Sequence[int] | None = None) -> None:
        """Prints the tables of these tokens, or of all. A negative position counts from the end."""
        width = terminal.console.width if terminal.console.is_terminal else _UNLIMITED
        for position in range(len(self)) if positions is None else positions:
            terminal.line()
            if not -len(self) <= position < len(self):
                terminal.line(f"(no token {position}: the answer has {count(len(self), 'token')}, from 0)", "dim")
                continue
            head, rows = self.table(position % len(self), width)
            for text, style in head + rows:
                terminal.line(text, style)

    def name(self, token: int) -> str:
        """In quotes, with escapes for what is not printable. Part of a character is shown as bytes."""
        data = b"" if self._tokenizer is None else self._tokenizer.token_bytes(token)
        try:
            return repr(data.decode()) if data else str(token)
        except UnicodeDecodeError:
            return repr(data)

    def table(self, position: int, width: int) -> tuple[list[Line], list[Line]]:
        """The heading and the rows, in lines that fit `width`."""
        token = self.sample.token_ids[position]
        (loops,) = (self.sample.data.loop_outputs or ())[position : position + 1]
        has_signal = any(loop.exit_signal is not None for loop in loops)
        figures = [["loop", "token", self._rule if has_signal else ""]]
        for number, loop in enumerate(loops, 1):
            score = (loop.logprobs or {}).get(token)
            signal = self._against_threshold(loop.exit_signal) if has_signal else ""
            mark = "exit" if number == len(loops) and self._max_loops > 1 else ""
            figures.append([str(number), _percent(score.logprob if score else -math.inf), f"{signal} {mark}".strip()])
        signal_width = max(len(signal) for _, _, signal in figures)
        starts = [f"{number:>4} {share:>6}  {signal:{signal_width}}" for number, share, signal in figures]

        title = f"token {position} {self.name(token)}: {self._reason(position, loops)}"
        head = [(line, "bold") for line in wrap("", title.split(" "), width, " ")]
        head += [(line, "dim") for line in _row(starts[0], ["likeliest"] if self._top else [], width)]
        rows = [
            (line, EXIT_STYLE if number == len(loops) else "")
            for number, loop in enumerate(loops, 1)
            for line in _row(starts[number], self._likeliest(loop, width), width)
        ]
        return head, rows

    def _likeliest(self, loop: LoopOutput, width: int) -> list[str]:
        by_rank = sorted((loop.logprobs or {}).items(), key=lambda item: item[1].rank)[: self._top]
        longest = max(width - len("      100.0%"), 4)
        return [f"{_shortened(self.name(token), longest)} {_percent(score.logprob)}" for token, score in by_rank]

    def _against_threshold(self, signal: float | None) -> str:
        if signal is None:
            return "-"
        return _rounded(signal, 3) if self._threshold is None else compare_signal(signal, self._threshold)

    def _reason(self, position: int, loops: Sequence[LoopOutput]) -> str:
        taken = f"{len(loops)} of {count(self._max_loops, 'loop')}"
        if self._max_loops == 1:
            return "1 loop"
        if position == 0:
            return f"{taken}, from the prompt, which runs them all"
        if self._threshold is None:
            return f"{taken}, with early exit off"
        return f"{taken}; tokens leave at {self._rule} {'>=' if self._rule in _RISING else '<'} {self._threshold:.15g}"


def compare_signal(signal: float, threshold: float) -> str:
    """As in `0.49996 <  0.5`, with as many digits as make the statement true. The engine compares in float32."""
    is_below = signal < struct.unpack("f", struct.pack("f", threshold))[0]
    texts = (_rounded(signal, digits) for digits in range(3, 12))
    text = next((text for text in texts if (float(text) < threshold) == is_below), f"{threshold:.15g}")
    return f"{text:7} {'< ' if is_below else '>='} {threshold:.15g}"


def _rounded(signal: float, digits: int) -> str:
    return f"{signal:.{digits - 2}e}" if 0 < abs(signal) < 0.001 else f"{signal:.{digits}f}"


def _percent(logprob: float) -> str:
    share = math.exp(logprob)
    return "<0.1%" if share < 0.0005 else f"{share:.1%}"


def _shortened(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def _row(start: str, likeliest: Sequence[str], width: int) -> Iterator[str]:
    if likeliest and width - len(start) >= max(_LEAST_ROOM, *(cell_len(each) + 2 for each in likeliest)):
        yield from wrap(start + "  ", likeliest, width, "  ")
    else:
        yield from chop_cells(start.rstrip(), width)
        yield from wrap(" " * 5, likeliest, width, "  ")


def wrap(start: str, items: Sequence[str], width: int, gap: str) -> Iterator[str]:
    """Lines of whole items. The first follows `start`, and the others are indented as far."""
    lines = [start + item for item in items[:1]]
    for item in items[1:]:
        if cell_len(lines[-1] + gap + item) <= width:
            lines[-1] += gap + item
        else:
            lines.append(" " * len(start) + item)
    for line in lines:
        yield from chop_cells(line, width)
