"""`loopserve chat`."""

import importlib
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

from loopserve.batch.interrupts import deferred_interrupt
from loopserve.batch.job import user_turn
from loopserve.batch.runner import check_settings, run_prompts
from loopserve.batch.tally import Tally
from loopserve.cli.answer_view import AnswerView
from loopserve.cli.figures import figures
from loopserve.cli.flag_groups import option, with_flags
from loopserve.cli.loop_view import LoopView, parse_positions
from loopserve.cli.options import GenerationEngineFlags, SamplingFlags
from loopserve.cli.stream import introduce
from loopserve.cli.terminal import Terminal, complain
from loopserve.cli.token_chooser import can_choose, choose_tokens
from loopserve.errors import InputError, InvalidRequestError
from loopserve.outputs import CompletionOutput
from loopserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol, Prompt

Messages = list[dict[str, str]]

_KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves."
_TOKEN_KEYS = "/token shows the last answer's tokens loop by loop, and /token N one of them."


@with_flags(omit={"n", "prompt_logprobs"}, temperature=0.0)
def chat(
    sampling: SamplingFlags,
    engine: GenerationEngineFlags,
    system: Annotated[str | None, option("Chat", "TEXT", "A system message to start with.")] = None,
    allow_control_tokens: Annotated[
        bool,
        option("Chat", None, "Read control tokens in your turns as tokens, not as text.", "--allow-control-tokens"),
    ] = False,
) -> None:
    """Talk with a model.

    Sampling flags that are left out come from the checkpoint's generation_config.json, if it has them.
    """
    sampling.params({"max_tokens": None})  # refuses a bad value without the wait for the model
    opening = [] if system is None else [{"role": "system", "content": system}]
    with engine.load() as llm:
        params = sampling.params(llm.engine.info.sampling_defaults)
        check_settings(llm.engine, params)
        # A missing template or an over-long system message would refuse every turn.
        llm.engine.check_request({"messages": [*opening, user_turn("1")]}, params)
        sampling.check_greedy((), params.temperature > 0)
        _converse(llm.engine, params, opening, allow_control_tokens)


def _converse(engine: "EngineProtocol", params: SamplingParams, opening: Messages, allow_control_tokens: bool) -> None:
    terminal = Terminal()
    introduce(terminal, engine)
    if params.loop_logprobs is not None:
        terminal.line(_TOKEN_KEYS, "dim")
    history: Messages = []
    sample = None
    for line in _user_lines(terminal):
        if line.strip() == "/clear":
            history, sample = [], None
            terminal.line("(the conversation is forgotten)", "dim")
            continue
        if line.split()[0] == "/token":
            _show_tokens(terminal, engine, params, sample, line.split()[1:])
            continue
        prompt = {"messages": [*opening, *history, user_turn(line)], "allow_control_tokens": allow_control_tokens}
        try:
            engine.check_request(prompt, params)
        except InvalidRequestError as error:
            complain(f"{error}. This turn is left out{'; /clear forgets the earlier ones' if history else ''}")
            continue
        sample = _answer(terminal, engine, params, prompt)
        if sample is not None and sample.text:
            history += [user_turn(line), {"role": "assistant", "content": sample.text}]


def _show_tokens(
    terminal: Terminal,
    engine: "EngineProtocol",
    params: SamplingParams,
    sample: CompletionOutput | None,
    words: list[str],
) -> None:
    if params.loop_logprobs is None:
        complain("/token needs a chat that was started with --loop-logprobs N")
    elif sample is None:
        complain("/token needs an answer: write a turn first")
    elif not words and can_choose(terminal):
        choose_tokens(terminal, [LoopView(engine, params, sample)])
    else:
        try:
            LoopView(engine, params, sample).show(terminal, parse_positions(words or ["all"]))
        except InputError as error:
            complain(str(error))


def _user_lines(terminal: Terminal) -> Iterator[str]:
    typed = sys.stdin.isatty() and sys.stdout.isatty()
    if typed:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing and recall
        terminal.line(_KEYS, "dim")
    while True:
        terminal.line()
        try:
            line = input("> " if typed else "").removeprefix("\ufeff").removesuffix("\r")  # as Windows pipes it
        except EOFError:
            if typed:
                terminal.line()
            return
        except KeyboardInterrupt:
            if not typed:
                raise
            terminal.line("\n(Ctrl-D leaves)", "dim")
            continue
        if line.strip():
            if not typed:
                terminal.line(f"> {line}", "bold")
            yield line


def _answer(
    terminal: Terminal, engine: "EngineProtocol", params: SamplingParams, prompt: "Prompt"
) -> CompletionOutput | None:
    """Streams one reply, and returns as much of it as was shown."""
    tally, view, sample = Tally(engine.num_loops), None, None
    with deferred_interrupt() as interrupt, closing(run_prompts(engine, [prompt], params, interrupt)) as new_outputs:
        for _, output in new_outputs:
            tally.add(output, params)
            sample = output.outputs[0]
            view = view or AnswerView(terminal, engine, params, output)
            view.update(sample)
    if view is not None and sample is not None:
        view.close(sample)
    terminal.line(f"({'stopped; ' if interrupt else ''}{', '.join(figures(tally, engine, brief=True))})", "dim")
    if interrupt.received == signal.SIGTERM:
        raise KeyboardInterrupt
    return sample
