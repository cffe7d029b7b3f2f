"""Each case run alone: one sample at a time, eagerly, synchronously, and without guesses or the prefix cache."""

from dataclasses import dataclass
from typing import Any

from loopserve.engine import Engine
from loopserve.outputs import RequestOutput
from loopserve.verify.cases import Case
from loopserve.verify.close_calls import CloseCalls

OPTIONS: dict[str, Any] = {
    "max_num_seqs": 1,
    "enforce_eager": True,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "speculate": False,
}


@dataclass(frozen=True)
class Reference:
    output: RequestOutput
    close_calls: CloseCalls


def run_alone(engine: Engine, case: Case, tolerance: float) -> Reference:
    close_calls, sample = CloseCalls(), 0
    engine.add_request("alone", case.prompt, case.params)
    while True:
        news = engine.step()
        if tolerance:
            close_calls.watch(engine, case, sample, tolerance)
        for output in news:
            if output.finished:
                return Reference(output, close_calls)
            sample = sum(own.finish_reason is not None for own in output.outputs)
