"""Counts a run's tokens, loops and failed answers."""

import time

from loopserve.batch.runner import failure, sample_errors
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams


class Tally:
    """Counts outputs as they arrive. The clock starts when it is made."""

    def __init__(self, num_loops: int) -> None:
        self._num_loops, self._started = num_loops, time.perf_counter()
        self.seconds = 0.0
        self.tokens = 0
        self.positions = 0
        """The generated tokens that have KV, which are all but the last of each sample."""
        self.loops = 0
        self.full_loops = 0
        """The loops that those positions would have run without early exit."""
        self.errors: list[str] = []

    def add(self, output: RequestOutput, params: SamplingParams) -> None:
        self.seconds = time.perf_counter() - self._started
        if output.finished:
            self.errors += sample_errors(output)
        for sample in (output.outputs[index] for index in output.changed):
            depths = sample.new_exit_depths
            self.tokens += len(depths)
            # Token i's KV ran exit_depths[i + 1] loops. Entry 0 belongs to the prompt.
            if not sample.since.tokens:
                depths = depths[1:]
            self.positions += len(depths)
            self.loops += sum(depths)
            self.full_loops += len(depths) * (params.max_loops or self._num_loops)

    def raise_errors(self) -> None:
        if self.errors:
            raise failure(len(self.errors), self.errors[0])
