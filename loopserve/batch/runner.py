"""Runs a list of prompts through the engine, with a bounded number submitted at once."""

import gc
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from loopserve.batch.interrupts import Interrupt, deferred_interrupt
from loopserve.batch.messages import count
from loopserve.errors import LoopserveError
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from loopserve.batch.journal import Journal
    from loopserve.engine.protocol import EngineProtocol


@contextmanager
def long_run(journal: "Journal | None") -> Iterator[Interrupt]:
    """Starts the journal and defers Ctrl-C.

    It also hides existing objects from the garbage collector, since a pass over PyTorch's would leave the GPU idle.
    """
    gc.freeze()
    try:
        with deferred_interrupt() as interrupt:
            if journal is not None:
                journal.start()
            yield interrupt
    finally:
        gc.unfreeze()


def check_settings(engine: "EngineProtocol", params: SamplingParams) -> None:
    """Refuses settings that no prompt could run with, so that the message does not blame a prompt."""
    engine.check_request({"prompt_token_ids": [0]}, params)


def run_prompts(
    engine: "EngineProtocol",
    prompts: Sequence[Any],
    params: SamplingParams | Sequence[SamplingParams],
    interrupt: Interrupt,
    replicas: int = 1,
) -> Generator[tuple[int, RequestOutput], None, None]:
    """Each output as it comes, with its prompt's index. What is unfinished at the end is aborted."""
    each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
    # Submit twice as many samples as can run, so that a freed slot always finds a request waiting.
    max_samples = replicas * 2 * engine.info.capacity.slots
    submitted = samples = 0
    running: dict[str, int] = {}
    try:
        while not interrupt:
            while submitted < len(prompts) and (
                len(running) < 2 * replicas or samples + each[submitted].n <= max_samples
            ):
                engine.add_request(str(submitted), prompts[submitted], each[submitted])
                running[str(submitted)] = submitted
                samples += each[submitted].n
                submitted += 1
            if not running:
                return
            for output in engine.step():
                index = running.pop(output.request_id) if output.finished else running[output.request_id]
                samples -= each[index].n if output.finished else 0
                yield index, output
    except KeyboardInterrupt:
        running.clear()  # a step was cut in half, so the engine can only be closed
        raise
    finally:
        for request_id in running:
            engine.abort_request(request_id)


def sample_errors(output: RequestOutput) -> list[str]:
    return [str(sample.stop_reason) for sample in output.outputs if sample.finish_reason == "error"]


def failure(answers: int, first_error: str | None) -> LoopserveError:
    return LoopserveError(f"{count(answers, 'answer')} failed. The first: {first_error}")
