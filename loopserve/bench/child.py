"""Starting another process that imports this copy of loopserve."""

import os
import sys
from pathlib import Path

import loopserve


def child_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "LOOPSERVE_API_KEY"}
    if (home := str(Path(loopserve.__file__).parents[1])) not in sys.path[1:]:  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
    return environment
