"""`loopserve set-defaults`."""

from pathlib import Path
from typing import Annotated

import typer

from loopserve.cli.flag_groups import option


def set_defaults(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A saved model or adapter.", show_default=False)],
    exit_rule: Annotated[str | None, option("Loops", "NAME", "gate, state_change, entropy, confidence or kl.")] = None,
    exit_threshold: Annotated[float | None, option("Loops", "P", "The threshold of that rule.")] = None,
    max_loops: Annotated[int | None, option("Loops", "N", "Most loops for a token.")] = None,
) -> None:
    """Save a default exit rule, threshold and depth in a checkpoint.

    They go into its generation_config.json. Without flags, this only shows them.
    """
    from loopserve.models.defaults import save_defaults  # loads torch

    typer.echo(save_defaults(folder, exit_rule, exit_threshold, max_loops))
