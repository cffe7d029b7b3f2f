"""The figures after a run: speed, mean loops and the KV saved."""

import time
from typing import TYPE_CHECKING

from rich.filesize import decimal

from loopserve.cli.terminal import count
from loopserve.errors import LoopserveError
from loopserve.outputs import RequestOutput
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


class Tally:
    """Counts outputs as they arrive. The clock starts when it is made."""

    def __init__(self, engine: "EngineProtocol", params: SamplingParams) -> None:
        self._max_loops = params.max_loops or engine.num_loops
        self._model_loops = engine.num_loops
        self._record_bytes = engine.info.record_bytes
        self._passes = engine.info.shape.passes
        self._copies_kv = engine.config.kv_layout == "copy"
        self._started = self._ended = time.perf_counter()
        self._tokens = 0
        self._positions = 0
        self._loops = 0
        self._full_loops = 0
        self._begun: dict[str, set[int]] = {}
        """For each running request, the samples that have a token."""
        self._errors: list[str] = []

    def add(self, output: RequestOutput, params: SamplingParams | None = None) -> None:
        """`params` are the prompt's own settings, if it has any."""
        max_loops = self._max_loops if params is None else params.max_loops or self._model_loops
        self._ended = time.perf_counter()
        begun = self._begun.setdefault(output.request_id, set())
        if output.finished:
            del self._begun[output.request_id]
            self._errors += [str(each.stop_reason) for each in output.outputs if each.finish_reason == "error"]
        for sample in (output.outputs[index] for index in output.changed):
            depths = sample.new_exit_depths
            self._tokens += len(depths)
            # Token i's KV ran exit_depths[i + 1] loops. Entry 0 belongs to the prompt.
            if depths and sample.index not in begun:
                begun.add(sample.index)
                depths = depths[1:]
            self._positions += len(depths)
            self._loops += sum(depths)
            self._full_loops += len(depths) * max_loops

    def speed(self) -> str:
        seconds = max(self._ended - self._started, 1e-9)
        return f"{count(self._tokens, 'token')} in {seconds:.2f} s, {self._tokens / seconds:,.1f} tokens/s"

    def brief(self) -> str:
        if not self._positions or self._limit() == 1:
            return self.speed()
        return f"{self.speed()}, mean loops {self._mean():.2f} of {self._limit():g}, KV saved {self._saved():.0%}"

    def lines(self) -> list[str]:
        if not self._positions:
            return [self.speed(), "No mean loops or KV saved: both count from an answer's second token"]
        return [self.speed(), f"mean loops {self._mean():.2f} of {self._limit():g}", self._kv()]

    def add_errors(self, messages: list[str]) -> None:
        """Counts answers that failed before the job was resumed."""
        self._errors += messages

    def raise_errors(self) -> None:
        if self._errors:
            raise LoopserveError(f"{count(len(self._errors), 'answer')} failed. The first: {self._errors[0]}")

    def _limit(self) -> float:
        """The mean of `max_loops`, which prompts may set for themselves."""
        return round(self._full_loops / self._positions, 2)

    def _mean(self) -> float:
        return self._loops / self._positions

    def _saved(self) -> float:
        used, full = self._records()
        return 0.0 if self._copies_kv else 1 - used / full

    def _records(self) -> tuple[int, int]:
        """The records that generated positions took, and those that they would have taken at full depth."""
        return self._passes.of(self._loops, self._positions), self._passes.of(self._full_loops, self._positions)

    def _kv(self) -> str:
        if self._limit() == 1:
            return "KV saved 0%: with one loop there is none to skip"
        if self._copies_kv:
            return "KV saved 0%: --kv-layout copy stores the skipped loops too"
        used, full = (decimal(records * self._record_bytes) for records in self._records())
        return f"KV saved {self._saved():.0%} on generated tokens ({used} vs {full} at {self._limit():g} loops each)"
