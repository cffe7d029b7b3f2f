"""Streams answers to the terminal. All prompts run together, and are shown one after another."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from loopserve.batch.interrupts import deferred_interrupt
from loopserve.batch.job import Job, Task, is_scored
from loopserve.batch.tally import Tally
from loopserve.cli.answer_view import AnswerView, show_legend, show_scores
from loopserve.cli.figures import figures
from loopserve.cli.loop_view import LoopView
from loopserve.cli.terminal import Terminal
from loopserve.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_DEMO_NOTE = (
    "The demo model only does sums such as 96+149-30=: 2 to 6 numbers below 1000, with running totals from 0 to 3999. "
    "Choose another with --model."
)


def introduce(terminal: Terminal, engine: "EngineProtocol") -> None:
    if engine.config.model == "demo":
        terminal.line(_DEMO_NOTE, "dim")
    show_legend(terminal, engine.num_loops)


def stream_answers(
    engine: "EngineProtocol", job: Job, tasks: Sequence[Task], positions: Sequence[int] | None = None
) -> list[LoopView]:
    """Shows the loops of the tokens at `positions`, or of all for None. With no positions it returns their views."""
    terminal, views = Terminal(), list[LoopView]()
    introduce(terminal, engine)
    tally = Tally(engine.num_loops)
    with deferred_interrupt() as interrupt, closing(job.run(engine, tasks, interrupt)) as new_outputs:
        outputs = _LatestOutputs(new_outputs, tally, tasks)
        for index, task in enumerate(tasks):
            if interrupt:
                break
            terminal.line()
            terminal.line(f"> {task.entry.label}", "bold")
            for sample in _show_request(terminal, engine, task, outputs, index):
                if task.params.loop_logprobs is None or interrupt:
                    continue
                view = LoopView(engine, task.params, sample)
                view.show(terminal, positions)
                if positions is not None and not positions:
                    views.append(view)
            outputs.forget(index)
    terminal.line()
    terminal.line("\n".join(figures(tally, engine)))
    if interrupt:
        raise KeyboardInterrupt
    tally.raise_errors()
    return views


class _LatestOutputs:
    """Steps the engine on behalf of the answer on screen, and keeps the latest output of all others."""

    def __init__(self, new_outputs: Iterator[tuple[int, RequestOutput]], tally: Tally, tasks: Sequence[Task]) -> None:
        self._new_outputs, self._tally, self._tasks = new_outputs, tally, tasks
        self._latest: dict[int, RequestOutput] = {}

    def follow(self, index: int) -> Iterator[RequestOutput]:
        """What prompt `index` has so far, then each new output of it."""
        if index in self._latest:
            yield self._latest[index]
        for source, output in self._new_outputs:
            self._tally.add(output, self._tasks[source].params)
            self._latest[source] = output
            if source == index:
                yield output

    def forget(self, index: int) -> None:
        self._latest.pop(index, None)


def _show_request(
    terminal: Terminal, engine: "EngineProtocol", task: Task, outputs: _LatestOutputs, index: int
) -> Iterator[CompletionOutput]:
    """Yields each sample once it has been shown."""
    output, params = None, task.params
    for number in range(params.n):
        if params.n > 1:
            terminal.line(f"sample {number + 1} of {params.n}", "dim")
        view = None
        for output in outputs.follow(index):
            view = view or AnswerView(terminal, engine, params, output, is_scored(task.prompt))
            view.update(output.outputs[number])
            if output.outputs[number].finish_reason is not None:
                break
        if view is None or output is None:
            return
        view.close(output.outputs[number])
        if output.outputs[number].finish_reason is None:
            return
        yield output.outputs[number]
    if output is not None and output.prompt_logprobs is not None:
        top = params.prompt_logprobs or 0
        show_scores(terminal, "prompt token", output.prompt_token_ids, output.prompt_logprobs, top)
