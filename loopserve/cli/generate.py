"""`loopserve generate`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopserve.batch.file_job import run_to_file
from loopserve.batch.identity import CHECKPOINT_SETTINGS, job_identity
from loopserve.batch.job import Job
from loopserve.batch.journal import open_journal, stored_identity
from loopserve.batch.messages import count, note
from loopserve.batch.prompt_files import read_entries
from loopserve.batch.prompt_rows import Columns, PromptEntry
from loopserve.batch.result_file import check_output, is_standard_output
from loopserve.cli import options
from loopserve.cli.figures import figures
from loopserve.cli.flag_groups import REPEATS, option, with_flags
from loopserve.cli.loop_view import parse_positions
from loopserve.cli.options import EngineFlags, GenerationEngineFlags, SamplingFlags, refuse
from loopserve.cli.stream import stream_answers
from loopserve.cli.terminal import Terminal, busy, progress
from loopserve.cli.token_chooser import can_choose, choose_tokens
from loopserve.config import EngineConfig
from loopserve.errors import InputError
from loopserve.settings.checks import Checker

if TYPE_CHECKING:
    from loopserve.llm import LLM

DEMO_SUMS = ("12+34=", "96+149-30=", "512-87+260-5=", "731+208-654+99-17=")
_LIKELIEST = 3  # after each loop, if --show-token comes without --loop-logprobs


@with_flags(temperature=0.0)
def generate(
    sampling: SamplingFlags,
    engine: GenerationEngineFlags,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Without any, a few sums.", show_default=False)
    ] = None,
    input_file: Annotated[
        Path | None, option("Input", "FILE", "Read prompts from text lines, JSON Lines, CSV or TSV.", "--input", "-i")
    ] = None,
    prompt_column: options.PromptColumnFlag = None,
    ignore_column: options.IgnoredColumnsFlag = None,
    input_format: options.InputFormatFlag = None,
    encoding: options.EncodingFlag = None,
    served_model_name: options.ServedNamesFlag = None,
    skip_bad_rows: options.SkipBadRowsFlag = False,
    output_file: Annotated[
        Path | None, option("Output", "FILE", "Write JSON Lines, or CSV for a .csv name.", "--output", "-o")
    ] = None,
    keep_column: Annotated[
        list[str] | None, option("Output", "NAME", "Copy this column to the results; * for all." + REPEATS)
    ] = None,
    resume: Annotated[bool, option("Output", None, "Go on with an unfinished --output file.", "--resume")] = False,
    show_token: Annotated[
        list[str] | None, option("Output", "LIST", "Show these tokens loop by loop, as in 0,3,-1, or all.")
    ] = None,
    chat: options.ChatFlag = False,
    system: options.SystemFlag = None,
    allow_control_tokens: options.ControlTokensFlag = False,
    completion: Annotated[
        list[str] | None, option("Scoring", "TEXT", "Score this answer. Give one, or one for each prompt.")
    ] = None,
    completion_column: Annotated[
        str | None, option("Scoring", "NAME", "The column or field that holds an answer to score.")
    ] = None,
    replicas: Annotated[
        int | None,
        option("Several devices", "N", "Spread the prompts over N copies of the model. Needs the extra ray."),
    ] = None,
    ray_address: Annotated[
        str | None,
        option("Several devices", "ADDRESS", "The replicas' Ray cluster: HOST:PORT or auto. Default: a new local one."),
    ] = None,
) -> None:
    """Answer prompts, and show how many loops each token took.

    Sampling flags that are left out come from the checkpoint's generation_config.json, if it has them.
    """
    if replicas is not None:
        Checker(InputError).integer("--replicas", replicas, 1)
    elif ray_address is not None:
        raise InputError("--ray-address needs --replicas")
    columns = Columns(prompt_column, keep_column or (), completion=completion_column, ignore=ignore_column or ())
    if input_file is None:
        if columns.flags:
            raise InputError(f"{columns.flags[0][0]} needs --input")
        refuse("needs --input", keep_column=keep_column, input_format=None if input_format == "auto" else input_format)
        refuse("needs --input", encoding=encoding, served_model_name=served_model_name)
    if output_file is None:
        refuse("needs --output", resume=resume, keep_column=keep_column)
    if completion_column is not None and completion:
        raise InputError("--completion-column cannot go with --completion")
    if show_token and output_file is not None:
        raise InputError("--show-token is for the screen. With --loop-logprobs, --output has every token's loops")
    positions = parse_positions(show_token) if show_token else [] if can_choose(Terminal()) else None
    if show_token:
        sampling.defaults["loop_logprobs"] = _LIKELIEST
    if is_scoring := bool(completion) or completion_column is not None:
        sampling.defaults["logprobs"] = 0  # these are the scores
    config = EngineConfig(**engine.arguments())
    # A resumed job goes on with the checkpoint's settings that it was begun with. A new one gets them from the engine.
    stored = stored_identity(output_file) if resume and output_file and not is_scoring else {}
    recommended = stored.get(CHECKPOINT_SETTINGS, {})
    params = sampling.params(recommended)
    if input_file is None:
        entries = [PromptEntry(f"prompt {number}", text) for number, text in enumerate(prompts or DEMO_SUMS, 1)]
    elif prompts:
        raise InputError("give prompts as arguments or with --input, not both")
    else:
        entries = read_entries(input_file, columns, input_format, encoding)
    if completion:
        entries = _with_completions(entries, completion)
    names = [str(config.model), *(served_model_name or ())]
    job = Job(entries, params, chat, replicas or 1, system, skip_bad_rows, allow_control_tokens, names)
    job.check_rows()
    with ExitStack() as stack:
        journal = None
        if output_file is not None:
            check_output(output_file, input_file)
            identity = job_identity(job, config, recommended)
            journal = stack.enter_context(open_journal(output_file, identity, resume, config, busy))
            if journal is not None and journal.is_complete:
                note(f"{output_file} is complete: there is nothing to resume")
                return
        llm = stack.enter_context(_load(engine, replicas, ray_address))
        is_resumed = journal is not None and journal.is_resumed
        if not (is_resumed or is_scoring) and llm.engine.info.sampling_defaults != recommended:
            recommended = dict(llm.engine.info.sampling_defaults)
            job = replace(job, params=sampling.params(recommended))
            if journal is not None:
                journal.identity = job_identity(job, config, recommended)
        with busy("Checking prompts"):
            tasks, skipped = job.check(llm.engine)
        greedy = [task.entry for task in tasks if not task.params.temperature]
        sampling.check_greedy(greedy, len(greedy) < len(tasks))
        if output_file is not None:
            # Results that are printed to the same terminal would garble a progress bar.
            bar = partial(progress, may_draw=not (is_standard_output(output_file) and Terminal().console.is_terminal))
            tally = run_to_file(llm.engine, job, tasks, skipped, output_file, journal, bar)
            note("\n".join(figures(tally, llm.engine)))
            tally.raise_errors()
            return
        views = stream_answers(llm.engine, job, tasks, positions)
    choose_tokens(Terminal(), views)  # the model's memory is free by now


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
