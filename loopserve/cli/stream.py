"""Streams answers to the terminal. All prompts run together, and are shown one after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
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
    tally, latest = Tally(engine.num_loops), dict[int, RequestOutput]()

    def follow(index: int) -> Iterator[RequestOutput]:
        """What prompt `index` has so far, then each new output of it. Of other prompts, the latest is kept."""
        if index in latest:
            yield latest[index]
        for source, output in new_outputs:
            tally.add(output, tasks[source].params)
            latest[source] = output
            if source == index:
                yield output

    with deferred_interrupt() as interrupt, closing(job.run(engine, tasks, interrupt)) as new_outputs:
        for index, task in enumerate(tasks):
            if interrupt:
                break
            terminal.line()
            terminal.line(f"> {task.entry.label}", "bold")
            for sample in _show_request(terminal, engine, task, partial(follow, index)):
                if task.params.loop_logprobs is None or interrupt:
                    continue
                view = LoopView(engine, task.params, sample)
                view.show(terminal, positions)
                if positions is not None and not positions:
                    views.append(view)
            latest.pop(index, None)
    terminal.line()
    terminal.line("\n".join(figures(tally, engine)))
    if interrupt:
        raise KeyboardInterrupt
    tally.raise_errors()
    return views


def _show_request(
    terminal: Terminal, engine: "EngineProtocol", task: Task, follow: Callable[[], Iterator[RequestOutput]]
) -> Iterator[CompletionOutput]:
    """Yields each sample once it has been shown."""
    output, params = None, task.params
    for number in range(params.n):
        if params.n > 1:
            terminal.line(f"sample {number + 1} of {params.n}", "dim")
        view = None
        for output in follow():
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
