"""`loopserve verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopserve.cli.options import EngineFlags, with_flags
from loopserve.cli.prompt_files import read_prompts
from loopserve.cli.terminal import Terminal
from loopserve.config import EngineConfig

if TYPE_CHECKING:
    from loopserve.verify import Report

_SET_BY_ARMS = {
    "max_num_seqs",
    "max_model_len",
    "max_num_batched_tokens",
    "kv_layout",
    "enable_prefix_caching",
    "enforce_eager",
    "async_scheduling",
    "command_route",
}


@with_flags(omit=_SET_BY_ARMS)
def verify(
    engine: EngineFlags,
    input_file: Annotated[
        Path | None,
        typer.Option("--input", "-i", metavar="FILE", help="Add prompts from text lines, JSON Lines, CSV or TSV."),
    ] = None,
    exit_threshold: Annotated[
        float | None,
        typer.Option(metavar="P", help="The exit rule's threshold. Default: the model's, or 0.5 if that is off."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="Longest answer.")] = 16,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the built-in prompts and the schedules.")] = 0,
    arm: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this arm. Can be repeated.")] = None,
) -> None:
    """Check that results do not depend on batching, caching or scheduling."""
    config = EngineConfig(**engine.arguments())
    entries = [] if input_file is None else read_prompts(input_file)
    prompts = {entry.origin: entry.token_ids or entry.text or "" for entry in entries}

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
