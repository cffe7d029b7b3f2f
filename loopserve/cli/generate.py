"""`loopserve generate`."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loopserve.checks import Checker
from loopserve.cli.batch import run_batch
from loopserve.cli.job import Job
from loopserve.cli.job_identity import job_identity
from loopserve.cli.journal import open_journal, stored_identity
from loopserve.cli.loop_view import parse_positions
from loopserve.cli.options import (
    EncodingFlag,
    EngineFlags,
    GenerationEngineFlags,
    IgnoredColumnsFlag,
    InputFormatFlag,
    SamplingFlags,
    ServedNamesFlag,
    with_flags,
)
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
_RECOMMENDED = "the checkpoint's sampling settings"
_LIKELIEST = 3  # after each loop, if --show-token comes without --loop-logprobs


@with_flags(temperature=0.0)
def generate(
    sampling: SamplingFlags,
    engine: GenerationEngineFlags,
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
    ignored_columns: IgnoredColumnsFlag = None,
    input_format: InputFormatFlag = None,
    encoding: EncodingFlag = None,
    served_names: ServedNamesFlag = None,
    replicas: Annotated[
        int | None,
        typer.Option(metavar="N", help="Spread the prompts over N copies of the model. Needs loopserve[ray]."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="The replicas' Ray cluster: HOST:PORT or auto. Default: a new local one."),
    ] = None,
) -> None:
    """Answer prompts, and show how many loops each token took.

    Sampling flags that are left out come from the checkpoint's generation_config.json, if it has them.
    """
    if replicas is not None:
        Checker(InputError).integer("--replicas", replicas, 1)
    elif ray_address is not None:
        raise InputError("--ray-address needs --replicas")
    columns = Columns(prompt_column, keep_columns or (), completion=completion_column, ignore=ignored_columns or ())
    if input_file is None:
        reading: dict[str, object] = {
            **dict(columns.flags),
            "--keep-column": keep_columns,
            "--input-format": None if input_format == "auto" else input_format,
            "--encoding": encoding,
            "--served-model-name": served_names,
        }
        if flag := next((flag for flag, value in reading.items() if value is not None), None):
            raise InputError(f"{flag} needs --input")
    if output_file is None and (resume or keep_columns):
        raise InputError(f"{'--resume' if resume else '--keep-column'} needs --output")
    if completion_column is not None and completions:
        raise InputError("--completion-column cannot go with --completion")
    if show_tokens and output_file is not None:
        raise InputError("--show-token is for the screen. With --loop-logprobs, --output has every token's loops")
    positions = parse_positions(show_tokens) if show_tokens else [] if can_choose(Terminal()) else None
    if show_tokens:
        sampling.defaults["loop_logprobs"] = _LIKELIEST
    if is_scoring := bool(completions) or completion_column is not None:
        sampling.defaults["logprobs"] = 0  # these are the scores
    config = EngineConfig(**engine.arguments())
    # A resumed job goes on with the checkpoint's settings that it was begun with. A new one gets them from the engine.
    recommended = (
        stored_identity(output_file).get(_RECOMMENDED, {}) if resume and output_file and not is_scoring else {}
    )
    params = sampling.params(recommended)
    if input_file is None:
        entries = [PromptEntry(f"prompt {number}", text) for number, text in enumerate(prompts or DEMO_SUMS, 1)]
    elif prompts:
        raise InputError("give prompts as arguments or with --input, not both")
    else:
        entries = read_entries(input_file, columns, input_format, encoding)
    if completions:
        entries = _with_completions(entries, completions)
    names = [str(config.model), *(served_names or ())]
    job = Job(entries, params, chat, replicas or 1, system, skip_bad_rows, allow_control_tokens, names)
    job.check_rows()
    with ExitStack() as stack:
        journal = None
        if output_file is not None:
            check_output(output_file, input_file)
            journal = stack.enter_context(
                open_journal(output_file, _identity(job, config, recommended), resume, config)
            )
            if journal is not None and journal.is_complete:
                note(f"{output_file} is complete: there is nothing to resume")
                return
        llm = stack.enter_context(_load(engine, replicas, ray_address))
        is_resumed = journal is not None and journal.is_resumed
        if not (is_resumed or is_scoring) and llm.engine.info.sampling_defaults != recommended:
            recommended = dict(llm.engine.info.sampling_defaults)
            job = replace(job, params=sampling.params(recommended))
            if journal is not None:
                journal.identity = _identity(job, config, recommended)
        with busy("Checking prompts"):
            tasks, skipped = job.check(llm.engine)
        for entry in skipped.values():
            note(f"Skipped {entry.origin}: {entry.error}")
        if not tasks:
            raise InputError("every row is bad, so there is nothing to run")
        for task in tasks:
            if not task.params.temperature:
                sampling.check_greedy_row(task.entry.origin, task.entry.body or task.entry.settings)
        if not any(task.params.temperature for task in tasks):
            sampling.note_unused()
        if output_file is not None:
            run_batch(llm.engine, job, tasks, skipped, output_file, journal)
            return
        views = stream_answers(llm.engine, job, tasks, positions)
    choose_tokens(Terminal(), views)  # the model's memory is free by now


def _identity(job: Job, config: EngineConfig, recommended: dict[str, Any]) -> dict[str, Any]:
    return job_identity(job, config) | ({_RECOMMENDED: recommended} if recommended else {})


def _with_completions(entries: list[PromptEntry], completions: list[str]) -> list[PromptEntry]:
    if len(completions) not in (1, len(entries)):
        given = f"{len(completions)} for {count(len(entries), 'prompt')}"
        raise InputError(f"give --completion once, or once for each prompt. There are {given}")
    return [replace(entry, completion=text) for entry, text in zip(entries, cycle(completions))]


def _load(engine: EngineFlags, replicas: int | None, ray_address: str | None) -> "LLM":
    if replicas is None:
        return engine.load()
    from loopserve.replicas.llm import ReplicatedLLM

    return ReplicatedLLM(replicas=replicas, ray_address=ray_address, **engine.arguments())
