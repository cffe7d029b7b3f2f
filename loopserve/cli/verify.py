"""`loopserve verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopserve.batch.prompt_files import read_prompts
from loopserve.batch.prompt_rows import Columns, PromptEntry
from loopserve.cli.flag_groups import REPEATS, option, with_flags
from loopserve.cli.options import EncodingFlag, EngineFlags, IgnoredColumnsFlag, InputFormatFlag, PromptColumnFlag
from loopserve.cli.terminal import Terminal
from loopserve.config import EngineConfig
from loopserve.errors import InputError

if TYPE_CHECKING:
    from loopserve.verify import Report

_SET_BY_ARMS = {
    *("max_num_seqs", "max_model_len", "max_num_batched_tokens", "kv_layout", "enable_prefix_caching"),
    *("enforce_eager", "async_scheduling", "command_route"),
}


@with_flags(omit=_SET_BY_ARMS)
def verify(
    engine: EngineFlags,
    input_file: Annotated[
        Path | None, option("Input", "FILE", "Add prompts from text lines, JSON Lines, CSV or TSV.", "--input", "-i")
    ] = None,
    prompt_column: PromptColumnFlag = None,
    ignore_column: IgnoredColumnsFlag = None,
    input_format: InputFormatFlag = None,
    encoding: EncodingFlag = None,
    exit_threshold: Annotated[
        float | None, option("Runs", "P", "The exit rule's threshold. Default: the model's, or 0.5 if that is off.")
    ] = None,
    max_tokens: Annotated[int, option("Runs", "N", "Longest answer. Default: 16.")] = 16,
    seed: Annotated[int, option("Runs", "N", "Chooses the built-in prompts and the schedules. Default: 0.")] = 0,
    arm: Annotated[list[str] | None, option("Runs", "NAME", "Run only this arm." + REPEATS)] = None,
) -> None:
    """Check that results do not depend on batching, caching or scheduling."""
    config = EngineConfig(**engine.arguments())
    columns = Columns(prompt_column, ignore=ignore_column or ())
    if input_file is None and (columns.flags or input_format or encoding):
        raise InputError("--prompt-column, --ignore-column, --input-format and --encoding need --input")
    entries = [] if input_file is None else read_prompts(input_file, columns, input_format, encoding)
    prompts = {entry.origin: _plain_prompt(entry) for entry in entries}

    from loopserve import verify as verifier  # loads torch
    from loopserve.verify import table

    terminal = Terminal()

    def show(report: "Report") -> None:
        if report.arms:
            terminal.line(table.row(report.arms[-1]), "" if report.arms[-1].passed else "bold red")
        else:
            terminal.line("\n".join(table.opening(report)))

    settings = verifier.Settings(
        prompts=prompts, seed=seed, max_tokens=max_tokens, exit_threshold=exit_threshold, arms=arm or ()
    )
    report = verifier.verify(config, settings, on_progress=show)
    terminal.line("\n".join(table.closing(report)))
    if not report.passed:
        raise typer.Exit(1)


def _plain_prompt(entry: PromptEntry) -> str | list[int]:
    """The arms choose all settings, so a row can give only text or token ids."""
    if entry.messages is not None or entry.body is not None:
        raise InputError(f"{entry.origin}: verify takes a prompt as text or token ids, not a conversation or a request")
    if entry.settings:
        raise InputError(
            f"{entry.origin}: verify chooses the settings, so a row cannot set {min(entry.settings)}. "
            "Leave its column out with --ignore-column"
        )
    return entry.token_ids or entry.text or ""
