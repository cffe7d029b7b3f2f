"""`loopserve generate`."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopserve.checks import Checker
from loopserve.cli.batch import run_batch
from loopserve.cli.job import Job
from loopserve.cli.job_identity import job_identity
from loopserve.cli.journal import open_journal
from loopserve.cli.loop_view import parse_positions
from loopserve.cli.options import EngineFlags, SamplingFlags, with_flags
from loopserve.cli.prompt_files import read_entries
from loopserve.cli.prompt_rows import Columns, PromptEntry
from loopserve.cli.result_file import check_output
from loopserve.cli.stream import stream_answers
from loopserve.cli.terminal import InputError, Terminal, busy, count, note
from loopserve.cli.token_chooser import can_choose, choose_tokens
from loopserve.config import EngineConfig

if TYPE_CHECKING:
    from loopserve.llm import LLM

DEMO_SUMS = ("12+34=", "96+149-30=", "512-87+260-5=", "731+208-654+99-17=")
_LIKELIEST = 3  # after each loop, if --show-token comes without --loop-logprobs


@with_flags(temperature=0.0)
def generate(
    sampling: SamplingFlags,
    engine: EngineFlags,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Without any, a few sums.", show_default=False)
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", "-i", metavar="FILE", help="Read prompts from text lines, JSON Lines, CSV or TSV."),
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write JSON Lines, or CSV for a .csv name.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt as a user's chat message.")] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message for prompts without one. Implies --chat.")
    ] = None,
    allow_control_tokens: Annotated[
        bool,
        typer.Option("--allow-control-tokens", help="Read control tokens in users' messages as tokens, not as text."),
    ] = False,
    completions: Annotated[
        list[str] | None,
        typer.Option("--completion", metavar="TEXT", help="Score this answer. Give one, or one for each prompt."),
    ] = None,
    completion_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column or field that holds an answer to score.")
    ] = None,
    show_tokens: Annotated[
        list[str] | None,
        typer.Option("--show-token", metavar="LIST", help="Show these tokens loop by loop, as in 0,3,-1, or all."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished --output file.")] = False,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="List the rows that cannot run, and run the others.")
    ] = False,
    prompt_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column or field that holds the prompt.")
    ] = None,
    keep_columns: Annotated[
        list[str] | None,
        typer.Option(
            "--keep-column", metavar="NAME", help="Copy this column to the results; * for all. Can be repeated."
        ),
    ] = None,
    input_format: Annotated[
        str, typer.Option(metavar="NAME", help="jsonl, csv or text. Default: auto.", show_default=False)
    ] = "auto",
    replicas: Annotated[
        int | None,
        typer.Option(metavar="N", help="Spread the prompts over N copies of the model. Needs loopserve[ray]."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="The replicas' Ray cluster: HOST:PORT or auto. Default: a new local one."),
    ] = None,
) -> None:
    """Answer prompts, and show how many loops each token took."""
    if replicas is not None:
        Checker(InputError).integer("--replicas", replicas, 1)
    elif ray_address is not None:
        raise InputError("--ray-address needs --replicas")
    if input_file is None and (prompt_column is not None or keep_columns or input_format != "auto"):
        raise InputError("--prompt-column, --keep-column and --input-format need --input")
    if output_file is None and (resume or keep_columns):
        raise InputError(f"{'--resume' if resume else '--keep-column'} needs --output")
    if completion_column is not None and (input_file is None or completions):
        raise InputError("--completion-column needs --input, and cannot go with --completion")
    if show_tokens and output_file is not None:
        raise InputError("--show-token is for the screen. With --loop-logprobs, --output has every token's loops")
    positions = parse_positions(show_tokens) if show_tokens else [] if can_choose(Terminal()) else None
    params = sampling.params()
    if show_tokens and params.loop_logprobs is None:
        params = replace(params, loop_logprobs=_LIKELIEST)
    if (completions or completion_column is not None) and params.logprobs is None:
        params = replace(params, logprobs=0)  # these are the scores
    if input_file is None:
        entries = [PromptEntry(f"prompt {number}", text) for number, text in enumerate(prompts or DEMO_SUMS, 1)]
    elif prompts:
        raise InputError("give prompts as arguments or with --input, not both")
    else:
        columns = Columns(prompt_column, keep_columns or (), chat or system is not None, completion=completion_column)
        entries = read_entries(input_file, columns, input_format)
    if completions:
        entries = _with_completions(entries, completions)
    job = Job(entries, params, chat, replicas or 1, system, skip_bad_rows, allow_control_tokens)
    job.check_rows()
    with ExitStack() as stack:
        journal = None
        if output_file is not None:
            check_output(output_file, input_file)
            identity = job_identity(job, EngineConfig(**engine.arguments()))
            journal = stack.enter_context(open_journal(output_file, identity, resume))
            if journal is not None and journal.is_complete:
                note(f"{output_file} is complete: there is nothing to resume")
                return
        llm = stack.enter_context(_load(engine, replicas, ray_address))
        with busy("Checking prompts"):
            tasks, skipped = job.check(llm.engine)
        for entry in skipped.values():
            note(f"Skipped {entry.origin}: {entry.error}")
        if not tasks:
            raise InputError("every row is bad, so there is nothing to run")
        if not any(task.params.temperature for task in tasks):
            sampling.note_unused()
        if all(task.params.exit_threshold is None for task in tasks):
            sampling.note_missing_threshold(llm.engine.info.exit_rule)
        if output_file is not None:
            run_batch(llm.engine, job, tasks, skipped, output_file, journal)
            return
        views = stream_answers(llm.engine, job, tasks, positions)
    choose_tokens(Terminal(), views)  # the model's memory is free by now


def _with_completions(entries: list[PromptEntry], completions: list[str]) -> list[PromptEntry]:
    if len(completions) not in (1, len(entries)):
        given = f"{len(completions)} for {count(len(entries), 'prompt')}"
        raise InputError(f"give --completion once, or once for each prompt. There are {given}")
    return [replace(entry, completion=own) for entry, own in zip(entries, cycle(completions))]


def _load(engine: EngineFlags, replicas: int | None, ray_address: str | None) -> "LLM":
    if replicas is None:
        return engine.load()
    from loopserve.replicas.llm import ReplicatedLLM

    return ReplicatedLLM(replicas=replicas, ray_address=ray_address, **engine.arguments())
