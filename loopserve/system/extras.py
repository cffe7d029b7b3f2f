"""Says how to install an extra. The command never asks an index for loopserve, which is on none."""

import shlex
import sys
from importlib.metadata import distributions
from pathlib import Path

_ROOT = Path(__file__).parents[2]
"""A clone, or the folder that the package was installed into."""


def missing_extra(what: str, extra: str) -> str:
    """A message that starts with `what`, as in "--plot needs matplotlib", and ends with the command."""
    from packaging.requirements import Requirement  # slow to import

    installed = next(iter(distributions(name="loopserve", path=[str(_ROOT)])), None)
    if installed is None:
        arguments = ["-e", f"{_ROOT}[{extra}]"]
    else:
        arguments = [
            f"{each.name}{each.specifier}"
            for each in map(Requirement, installed.requires or ())
            if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""})
        ]
    return f"{what}. Install the extra '{extra}': {shlex.join([sys.executable, '-m', 'pip', 'install', *arguments])}"
