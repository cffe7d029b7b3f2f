"""`loopserve eval`."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from loopserve.batch.job import Job
from loopserve.batch.journal import open_journal, stored_identity
from loopserve.batch.messages import count, note
from loopserve.batch.prompt_files import read_entries
from loopserve.batch.prompt_rows import QUESTION_COLUMNS, Columns
from loopserve.batch.result_file import is_standard_output, is_stream
from loopserve.batch.text_files import file_name
from loopserve.cli import options
from loopserve.cli.eval_table import show_tables
from loopserve.cli.flag_groups import REPEATS, option, with_flags
from loopserve.cli.options import EngineFlags, SamplingFlags, refuse
from loopserve.cli.terminal import Terminal, busy, progress
from loopserve.config import EngineConfig
from loopserve.errors import InputError
from loopserve.evaluation.identity import evaluation_identity, sweep_digest
from loopserve.evaluation.plot import check_plot
from loopserve.evaluation.ranges import Ranges, Span
from loopserve.evaluation.report import Report
from loopserve.evaluation.results import Results
from loopserve.evaluation.row_source import DEMO_SUMS, RowSource, demo_entries, refuse_identical_samples
from loopserve.evaluation.settings import DEFAULT_THRESHOLDS, Sweep
from loopserve.evaluation.sums import MAX_ANSWER_TOKENS
from loopserve.sampling_params import EXIT_RULES
from loopserve.settings.checks import Checker
from loopserve.system.extras import missing_extra

if TYPE_CHECKING:
    from loopserve.evaluation.tasks import TaskSource

_OMITTED = {
    *("exit_rule", "exit_threshold", "max_loops", "exit_trace"),  # the sweep sets these
    *("logprobs", "prompt_logprobs", "loop_logprobs", "logprobs_mode"),
}
_RULES = f"{', '.join(EXIT_RULES)}; or with its own thresholds, as in kl=0.1,0.01."
_LAYERS = "A range of a Llama, Mistral or Qwen to loop: layers FIRST to END - 1, or all for every range."
_LENGTHS = "Every range of these lengths, as in 2,4 or 2-6, inside --loop-layers if that is given."


class _SweptEngineFlags(EngineFlags):
    without_flag = (*EngineFlags.without_flag, "loop_layers", "loop_step")


@with_flags(omit=_OMITTED, temperature=0.0, max_tokens=None)
def evaluate(
    sampling: SamplingFlags,
    engine: _SweptEngineFlags,
    input_file: Annotated[
        Path | None, option("Input", "FILE", "Prompts and answers, as JSON Lines, CSV or TSV.", "--input", "-i")
    ] = None,
    prompt_column: Annotated[
        str | None, option("Input", "NAME", "The column or field of the prompt. Default: prompt, or question.")
    ] = None,
    answer_column: Annotated[
        str | None, option("Input", "NAME", "The column or field of the answer. Default: answer.")
    ] = None,
    limit: Annotated[
        int | None, option("Input", "N", f"Only the first N rows or documents. The demo has {DEMO_SUMS} sums.")
    ] = None,
    ignore_column: options.IgnoredColumnsFlag = None,
    input_format: options.InputFormatFlag = None,
    encoding: options.EncodingFlag = None,
    served_model_name: options.ServedNamesFlag = None,
    skip_bad_rows: options.SkipBadRowsFlag = False,
    tasks: Annotated[
        list[str] | None, option("Tasks", "NAMES", "Tasks of lm-eval, as in gsm8k,arc_easy. Needs the extra eval.")
    ] = None,
    num_fewshot: Annotated[int | None, option("Tasks", "N", "Examples in a task's prompts.")] = None,
    include_path: Annotated[
        list[Path] | None, option("Tasks", "FOLDER", "A folder of your own tasks." + REPEATS)
    ] = None,
    metric: Annotated[
        str | None, option("Tasks", "NAME", "A task's metric or filter to show. Default: its first accuracy.")
    ] = None,
    exit_rule: Annotated[list[str] | None, option("Sweep", "NAME", _RULES + REPEATS)] = None,
    exit_threshold: Annotated[list[str] | None, option("Sweep", "X", "A threshold to sweep." + REPEATS)] = None,
    max_loops: Annotated[
        list[str] | None, option("Sweep", "N", "A fixed depth to sweep, or a cap on the exit rule." + REPEATS)
    ] = None,
    loop_layers: Annotated[list[str] | None, option("Sweep", "FIRST:END", _LAYERS + REPEATS)] = None,
    loop_length: Annotated[list[str] | None, option("Sweep", "N", _LENGTHS + REPEATS)] = None,
    loop_stride: Annotated[
        int | None, option("Sweep", "N", "Those ranges start N layers apart, and under all they also end so.")
    ] = None,
    loop_step: Annotated[
        list[str] | None, option("Sweep", "STEP", "A loop gives x + STEP * (layers(x) - x). Default: 1." + REPEATS)
    ] = None,
    match: Annotated[
        str | None,
        option("Grading", "NAME", "exact, number or pattern. Default: number for each answer that is mathematics."),
    ] = None,
    pattern: Annotated[
        str | None, option("Grading", "REGEX", "The answer is this pattern's last match, or the group in it.")
    ] = None,
    perplexity: Annotated[
        bool,
        option(
            "Grading", None, "Score each text, or with --answer-column each answer after its prompt.", "--perplexity"
        ),
    ] = False,
    output_file: Annotated[
        Path | None, option("Output", "FILE", "Write a JSON line for each setting, or CSV.", "--output", "-o")
    ] = None,
    samples: Annotated[
        Path | None, option("Output", "FILE", "Write a JSON line for each sample and setting, or CSV.")
    ] = None,
    keep_column: Annotated[
        list[str] | None, option("Output", "NAME", "Copy this column to --samples; * for all." + REPEATS)
    ] = None,
    plot: Annotated[
        Path | None, option("Output", "FILE", "Draw accuracy against loops, or a map of ranges. Needs the extra plot.")
    ] = None,
    resume: Annotated[bool, option("Output", None, "Go on with an unfinished run.", "--resume")] = False,
    extend: Annotated[
        bool, option("Output", None, "Keep the settings that --output has, and run only the new ones.", "--extend")
    ] = False,
    chat: options.ChatFlag = False,
    system: options.SystemFlag = None,
    allow_control_tokens: options.ControlTokensFlag = False,
) -> None:
    """Measure accuracy against loops, over exit rules, depths and ranges of layers. Without arguments, on the demo."""
    given, chat = sampling.arguments(), chat or system is not None
    if "temperature" not in sampling.given:
        del given["temperature"]  # so that a task's temperature applies
    if tasks and input_file is not None:
        raise InputError("give --input or --tasks, not both")
    if input_file is None:
        refuse("needs --input", prompt_column=prompt_column, answer_column=answer_column, input_format=input_format)
        refuse("needs --input", skip_bad_rows=skip_bad_rows, keep_column=keep_column, encoding=encoding)
        refuse("needs --input", ignore_column=ignore_column, served_model_name=served_model_name)
    if tasks:
        refuse("does not apply to --tasks", match=match, pattern=pattern, perplexity=perplexity)
        refuse("does not apply to --tasks", n=given.get("n", 1) != 1, allow_control_tokens=allow_control_tokens)
    else:
        refuse("needs --tasks", num_fewshot=num_fewshot, include_path=include_path, metric=metric)
    if perplexity:
        drawing = dict.fromkeys(given.keys() - {"min_loops", "exit_delay"}, True)
        refuse("does not apply to --perplexity", match=match, pattern=pattern, **drawing)
    if samples is None:
        refuse("needs --samples", keep_column=keep_column)
        refuse("needs --output or --samples", resume=resume and output_file is None)
    if output_file is None or is_stream(output_file):
        refuse("needs --output, as a regular file", extend=extend)
    if limit is not None:
        Checker(InputError).integer("--limit", limit, 1)
    if num_fewshot is not None:
        Checker(InputError).integer("--num-fewshot", num_fewshot, 0)
    ranges = _ranges(loop_layers or (), loop_step or (), loop_length or (), loop_stride)
    sweep = _sweep(exit_rule or (), exit_threshold or (), max_loops or (), ranges)
    config, resume = EngineConfig(**engine.arguments()), resume or extend
    params = sampling.params({"max_tokens": None})  # unless a flag limits it, an answer runs to its end
    refuse_identical_samples(params)
    names = [str(config.model), *(served_model_name or ())]
    job = Job([], params, chat, 1, system, skip_bad_rows, allow_control_tokens, names)

    source: RowSource | TaskSource
    title = Path(config.model).name
    if input_file is not None:
        answer = answer_column or (None if perplexity else "answer")
        usual = QUESTION_COLUMNS if answer else ("text",)
        columns = Columns(prompt_column, keep_column or (), answer=answer, usual=usual, ignore=ignore_column or ())
        job = replace(job, entries=read_entries(input_file, columns, input_format, encoding)[:limit])
        source = RowSource(job, answer, match or "auto", pattern, perplexity)
        title += f" on {Path(file_name(input_file)).name}"
    elif not tasks:
        match = match or ("exact" if pattern is None else "pattern")
        if "max_tokens" not in given and match == "exact" and not chat:  # a longer answer cannot be the right working
            params = replace(params, max_tokens=MAX_ANSWER_TOKENS)
        job = replace(job, entries=demo_entries(limit or DEMO_SUMS), params=params)
        source = RowSource(job, "answer", match, pattern, perplexity)
        title += f" on {count(len(job.entries), 'sum')}"
        note("These are the demo's sums. Give your own prompts with --input, or standard tasks with --tasks.")
    terminal = Terminal(stderr=any(path and is_standard_output(path) for path in (output_file, samples)))
    report = Report(output_file, samples, plot, title, partial(show_tables, terminal))
    report.check(input_file)
    if tasks:
        source = _task_source(job, given, tasks, include_path or (), num_fewshot, limit, metric)
        if plot is not None:
            check_plot(plot, len(source.loaded))

    with ExitStack() as stack:
        journal = None
        if (anchor := output_file or samples) is not None:
            flags, stored = source.identity() | {"--limit": limit}, stored_identity(anchor) if resume else {}
            identity = evaluation_identity(job, config, flags, sweep, stored, extend)
            journal = stack.enter_context(open_journal(anchor, identity, resume, config, busy))
        results = Results(journal, sweep_digest(sweep, config), extend)
        if results.is_complete:
            report.repeat(results.summaries)
            return
        rows = [entry for entry in job.entries if entry.error is None]
        rows_draw = any((row.body or row.settings).get("temperature") for row in rows)
        sampling.check_greedy(rows, rows_draw or (not isinstance(source, RowSource) and source.draws_at_random))
        start = sweep.start(config, {key.loops for key in results.finished})
        llm = stack.enter_context(engine.load(**start.options, generation_config="vllm"))
        plan = sweep.plan(llm.engine, start, job.params.min_loops)
        with busy("Checking prompts"):
            workloads = source.workloads(llm, plan.deepest)
        note(f"Running {plan.describe()} on {', '.join(each.describe() for each in workloads)}")
        report.run(llm.engine, workloads, plan, results, progress)


def _task_source(job: Job, sampling: Mapping[str, Any], texts: Sequence[str], *options: Any) -> "TaskSource":
    """lm-eval is slow to import, so it comes after the checks."""
    if not (names := [name.strip() for text in texts for name in text.split(",") if name.strip()]):
        raise InputError("--tasks names no task")
    if find_spec("lm_eval") is None:
        raise InputError(missing_extra("--tasks needs lm-eval", "eval"))
    from loopserve.evaluation.tasks import TaskSource

    return TaskSource(job, sampling, names, *options)


def _ranges(layers: Sequence[str], steps: Sequence[str], lengths: Sequence[str], stride: int | None) -> Ranges:
    words = [word.strip() for text in layers for word in text.split(",")]
    spans = [_span("--loop-layers", word, "{}:{}", "12:18, or all") for word in words if word != "all"]
    groups = [_span("--loop-length", word, "{}(?:-{})?", "4 or 2-6") for text in lengths for word in text.split(",")]
    return Ranges(spans, _numbers("--loop-step", steps, float), "all" in words, groups, stride)


def _span(flag: str, word: str, form: str, examples: str) -> Span:
    """`form` has a {} for each of two numbers. A second that is left out equals the first."""
    if not (found := re.fullmatch(form.replace("{}", "([0-9]{1,9})"), word.strip())):
        raise InputError(f"{flag} takes values such as {examples}, got {word!r}")
    return int(found[1]), int(found[2] or found[1])


def _sweep(
    rule_texts: Sequence[str], threshold_texts: Sequence[str], depth_texts: Sequence[str], ranges: Ranges
) -> Sweep:
    """Reads the three repeated flags. Each value may also be a list with commas."""
    thresholds, depths = _numbers("--exit-threshold", threshold_texts, float), _numbers("--max-loops", depth_texts, int)
    rules: dict[str, list[float]] = {}
    for text in rule_texts:
        names, equals, numbers = text.partition("=")
        for name in names.split(","):
            rule = Checker(InputError).choice("--exit-rule", name.strip().replace("-", "_"), EXIT_RULES)
            values = _numbers(f"--exit-rule {rule}", [numbers], float) if equals else thresholds
            rules.setdefault(rule, []).extend(values or DEFAULT_THRESHOLDS[rule])
    if thresholds and rule_texts and all("=" in text for text in rule_texts):
        raise InputError("each --exit-rule has its own thresholds, so --exit-threshold would not be used")
    return Sweep(rules, thresholds, depths, ranges)


def _numbers(flag: str, texts: Sequence[str], kind: Callable[[str], Any]) -> list[Any]:
    for text in texts:
        if kind is float and "," in text and "." not in text and text.strip().startswith("0,"):
            raise InputError(f"{flag} {text} is ambiguous. Write a decimal point, as in 0.5")
    try:
        return [kind(word) for text in texts for word in text.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise typer.BadParameter(f"{flag} takes {wanted}, got {', '.join(map(repr, texts))}") from None
