"""Streams answers to the terminal. All prompts run together, and are shown one after another."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import typer

from loopserve.cli.answer_view import AnswerView, show_legend, show_scores
from loopserve.cli.interrupts import INTERRUPTED, deferred_interrupt
from loopserve.cli.job import Job
from loopserve.cli.prompt_files import PromptEntry
from loopserve.cli.tally import Tally
from loopserve.cli.terminal import Terminal
from loopserve.outputs import RequestOutput

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol

_DEMO_NOTE = "The demo model only works through sums, such as 96+149-30=. Choose another with --model."


def introduce(terminal: Terminal, engine: "EngineProtocol") -> None:
    if engine.config.model == "demo":
        terminal.line(_DEMO_NOTE, "dim")
    show_legend(terminal, engine.num_loops)


def stream_answers(engine: "EngineProtocol", job: Job) -> None:
    terminal = Terminal()
    introduce(terminal, engine)
    tally = Tally(engine, job.params)
    with deferred_interrupt() as interrupt, closing(job.run(engine, interrupt)) as new_outputs:
        outputs = _LatestOutputs(new_outputs, tally)
        for index, entry in enumerate(job.entries):
            if interrupt:
                break
            terminal.line()
            terminal.line(f"> {_heading(entry)}", "bold")
            _show_request(terminal, engine, job, outputs, index)
            outputs.forget(index)
    terminal.line()
    for line in tally.lines():
        terminal.line(line)
    if interrupt:
        raise typer.Exit(INTERRUPTED)
    tally.raise_errors()


class _LatestOutputs:
    """Steps the engine on behalf of the answer on screen, and keeps the latest output of all others."""

    def __init__(self, new_outputs: Iterator[tuple[int, RequestOutput]], tally: Tally) -> None:
        self._new_outputs, self._tally = new_outputs, tally
        self._latest: dict[int, RequestOutput] = {}

    def follow(self, index: int) -> Iterator[RequestOutput]:
        """What prompt `index` has so far, then each new output of it."""
        if index in self._latest:
            yield self._latest[index]
        for source, output in self._new_outputs:
            self._tally.add(output)
            self._latest[source] = output
            if source == index:
                yield output

    def forget(self, index: int) -> None:
        self._latest.pop(index, None)


def _show_request(terminal: Terminal, engine: "EngineProtocol", job: Job, outputs: _LatestOutputs, index: int) -> None:
    params, output = job.params, None
    for number in range(params.n):
        if params.n > 1:
            terminal.line(f"sample {number + 1} of {params.n}", "dim")
        view = None
        for output in outputs.follow(index):
            view = view or AnswerView(terminal, engine, params, output)
            view.update(output.outputs[number])
            if output.outputs[number].finish_reason is not None:
                break
        if view is None or output is None:
            return
        view.close(output.outputs[number])
        if output.outputs[number].finish_reason is None:
            return
    if output is not None and output.prompt_logprobs is not None:
        top = params.prompt_logprobs or 0
        show_scores(terminal, "prompt token", output.prompt_token_ids, output.prompt_logprobs, top)


def _heading(entry: PromptEntry) -> str:
    return entry.text or " ".join(map(str, entry.token_ids or ()))
