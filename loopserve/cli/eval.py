"""`loopserve eval`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from loopserve.checks import Checker
from loopserve.cli.eval_migration import first_format_identity
from loopserve.cli.eval_report import Report
from loopserve.cli.eval_rows import DEMO_SUMS, RowSource, demo_entries, refuse_identical_samples
from loopserve.cli.eval_sweep import SweepFlags
from loopserve.cli.eval_tasks import TaskSource
from loopserve.cli.job import Job
from loopserve.cli.job_identity import job_identity
from loopserve.cli.journal import open_journal, stored_identity
from loopserve.cli.options import (
    EncodingFlag,
    EngineFlags,
    IgnoredColumnsFlag,
    InputFormatFlag,
    SamplingFlags,
    ServedNamesFlag,
    with_flags,
)
from loopserve.cli.prompt_files import read_entries
from loopserve.cli.prompt_rows import Columns
from loopserve.cli.terminal import InputError, busy, count, note
from loopserve.cli.text_files import file_name
from loopserve.config import EngineConfig
from loopserve.evaluation.sums import MAX_ANSWER_TOKENS
from loopserve.params import EXIT_RULES

_OMITTED = {
    *("exit_rule", "exit_threshold", "max_loops", "exit_trace"),  # the sweep sets these
    *("logprobs", "prompt_logprobs", "loop_logprobs", "logprobs_mode"),
}
_GRADER = "the grader"  # a journal of format 1 names none
_REPEATS = " Can be repeated."


def _option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


@with_flags(omit=_OMITTED, temperature=0.0, max_tokens=None)
def evaluate(
    sampling: SamplingFlags,
    engine: EngineFlags,
    input_file: Annotated[
        Path | None, _option("--input", "-i", metavar="FILE", help="Prompts and answers, as JSON Lines, CSV or TSV.")
    ] = None,
    tasks: Annotated[
        list[str] | None, _option(metavar="NAMES", help="Tasks of lm-eval, as in gsm8k,arc_easy. Needs the extra eval.")
    ] = None,
    thresholds: Annotated[
        list[str] | None, _option("--exit-threshold", metavar="X", help="A threshold to sweep." + _REPEATS)
    ] = None,
    depths: Annotated[
        list[str] | None,
        _option("--max-loops", metavar="N", help="A fixed depth to sweep, or a cap on the exit rule." + _REPEATS),
    ] = None,
    rules: Annotated[
        list[str] | None,
        _option(
            "--exit-rule",
            metavar="NAME",
            help=f"{', '.join(EXIT_RULES)}; or with its own thresholds, as in kl=0.1,0.01." + _REPEATS,
        ),
    ] = None,
    output_file: Annotated[
        Path | None, _option("--output", "-o", metavar="FILE", help="Write a JSON line for each setting, or CSV.")
    ] = None,
    samples_file: Annotated[
        Path | None, _option("--samples", metavar="FILE", help="Write a JSON line for each sample and setting, or CSV.")
    ] = None,
    plot_file: Annotated[
        Path | None, _option("--plot", metavar="FILE", help="Draw accuracy against loops. Needs the extra plot.")
    ] = None,
    resume: Annotated[bool, _option("--resume", help="Go on with an unfinished run.")] = False,
    match: Annotated[
        str | None,
        _option(metavar="NAME", help="exact, number or pattern. Default: number for each answer that is mathematics."),
    ] = None,
    pattern: Annotated[
        str | None, _option(metavar="REGEX", help="The answer is this pattern's last match, or the group in it.")
    ] = None,
    perplexity: Annotated[
        bool, _option("--perplexity", help="Score each text, or with --answer-column each answer after its prompt.")
    ] = False,
    limit: Annotated[
        int | None, _option(metavar="N", help=f"Only the first N rows or documents. The demo has {DEMO_SUMS} sums.")
    ] = None,
    chat: Annotated[bool, _option("--chat", help="Send each prompt as a user's chat message.")] = False,
    system: Annotated[
        str | None, _option(metavar="TEXT", help="A system message for prompts without one. Implies --chat.")
    ] = None,
    allow_control_tokens: Annotated[
        bool, _option("--allow-control-tokens", help="Read control tokens in users' messages as tokens, not as text.")
    ] = False,
    prompt_column: Annotated[
        str | None, _option(metavar="NAME", help="The column or field of the prompt. Default: prompt, or question.")
    ] = None,
    answer_column: Annotated[
        str | None, _option(metavar="NAME", help="The column or field of the answer. Default: answer.")
    ] = None,
    keep_columns: Annotated[
        list[str] | None,
        _option("--keep-column", metavar="NAME", help="Copy this column to --samples; * for all." + _REPEATS),
    ] = None,
    ignored_columns: IgnoredColumnsFlag = None,
    input_format: InputFormatFlag = None,
    encoding: EncodingFlag = None,
    served_names: ServedNamesFlag = None,
    skip_bad_rows: Annotated[
        bool, _option("--skip-bad-rows", help="List the rows that cannot run, and grade the others.")
    ] = False,
    num_fewshot: Annotated[int | None, _option(metavar="N", help="Examples in a task's prompts.")] = None,
    include_paths: Annotated[
        list[Path] | None, _option("--include-path", metavar="FOLDER", help="A folder of your own tasks." + _REPEATS)
    ] = None,
    metric: Annotated[
        str | None, _option(metavar="NAME", help="A task's metric or filter to show. Default: its first accuracy.")
    ] = None,
) -> None:
    """Measure accuracy against loops, over exit rules, thresholds and depths. Without arguments, on the demo."""
    given, chat, check = sampling.arguments(), chat or system is not None, Checker(InputError)
    if "temperature" not in sampling.given:
        del given["temperature"]  # so that a task keeps its own
    if tasks and input_file is not None:
        raise InputError("give --input or --tasks, not both")
    if input_file is None:
        _refuse("needs --input", prompt_column=prompt_column, answer_column=answer_column, input_format=input_format)
        _refuse("needs --input", skip_bad_rows=skip_bad_rows, keep_column=keep_columns, encoding=encoding)
        _refuse("needs --input", ignore_column=ignored_columns, served_model_name=served_names)
    if tasks:
        _refuse("does not apply to --tasks", match=match, pattern=pattern, perplexity=perplexity)
        _refuse("does not apply to --tasks", n=given.get("n", 1) != 1, allow_control_tokens=allow_control_tokens)
    else:
        _refuse("needs --tasks", num_fewshot=num_fewshot, include_path=include_paths, metric=metric)
    if perplexity:
        drawing = dict.fromkeys(given.keys() - {"min_loops", "exit_delay"}, True)
        _refuse("does not apply to --perplexity", match=match, pattern=pattern, **drawing)
    if samples_file is None:
        _refuse("needs --samples", keep_column=keep_columns)
        _refuse("needs --output or --samples", resume=resume and output_file is None)
    if limit is not None:
        check.integer("--limit", limit, 1)
    sweep, config = SweepFlags(rules or (), thresholds or (), depths or ()), EngineConfig(**engine.arguments())
    params = sampling.params({"max_tokens": None})  # unless a flag limits it, an answer runs to its end
    refuse_identical_samples(params)
    names = [str(config.model), *(served_names or ())]
    job = Job([], params, chat, 1, system, skip_bad_rows, allow_control_tokens, names)

    source: RowSource | TaskSource
    title = Path(config.model).name
    if tasks:
        source = TaskSource(job, given, tasks, include_paths or (), num_fewshot, limit, metric)
    elif input_file is not None:
        answer = answer_column or (None if perplexity else "answer")
        usual = ("question", "problem") if answer else ("text",)
        columns = Columns(prompt_column, keep_columns or (), answer=answer, usual=usual, ignore=ignored_columns or ())
        job = replace(job, entries=read_entries(input_file, columns, input_format, encoding)[:limit])
        source = RowSource(job, answer, match or "auto", pattern, perplexity)
        title += f" on {Path(file_name(input_file)).name}"
    else:
        match = match or ("exact" if pattern is None else "pattern")
        if "max_tokens" not in given and match == "exact" and not chat:  # a longer answer cannot be the right working
            params = replace(params, max_tokens=MAX_ANSWER_TOKENS)
        job = replace(job, entries=demo_entries(limit or DEMO_SUMS), params=params)
        source = RowSource(job, "answer", match, pattern, perplexity)
        title += f" on {count(len(job.entries), 'sum')}"
        note("These are the demo's sums. Give your own prompts with --input, or standard tasks with --tasks.")
    report = Report(output_file, samples_file, plot_file, title)
    report.check(input_file)
    if isinstance(source, TaskSource):
        source.load(plot_file)

    with ExitStack() as stack:
        journal = None
        if (anchor := output_file or samples_file) is not None:
            identity = job_identity(job, config) | source.identity() | sweep.identity()
            identity |= {"--limit": limit, "--max-tokens": job.params.max_tokens}
            stored = stored_identity(anchor) if resume else {}
            if stored and _GRADER not in stored:
                identity = first_format_identity(identity, stored, job.entries)
            else:
                identity[_GRADER] = "Math-Verify"
            journal = stack.enter_context(open_journal(anchor, identity, resume, config))
            if journal is not None and journal.is_complete:
                report.repeat(journal)
                return
        _check_greedy_settings(sampling, job, isinstance(source, TaskSource) and source.draws_at_random)
        llm = stack.enter_context(sweep.load(engine))
        settings = sweep.settings(llm.engine, job.params.min_loops)
        with busy("Checking prompts"):
            workloads = source.workloads(llm, max(settings, key=lambda setting: setting.max_loops))
        note(f"Running {count(len(settings), 'setting')} on {', '.join(each.describe() for each in workloads)}")
        report.run(llm.engine, workloads, settings, journal)


def _check_greedy_settings(sampling: SamplingFlags, job: Job, tasks_draw: bool) -> None:
    """Refuses a filter such as top_p where no temperature lets it act."""
    rows = [(entry.origin, entry.body or entry.settings) for entry in job.entries if entry.error is None]
    for origin, settings in rows:
        sampling.check_greedy_row(origin, settings)
    if not (tasks_draw or any(settings.get("temperature") for _, settings in rows)):
        sampling.note_unused()


def _refuse(reason: str, **flags: object) -> None:
    """Refuses the first of these flags that was given."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} {reason}")
