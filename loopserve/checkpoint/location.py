"""Resolves a model's name, path or Hub id to the folder that holds it."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from loopserve.checks import Checker
from loopserve.errors import CheckpointError

_DEMO = Path(__file__).parent.parent / "demo"
_HOW = "Pass a folder that holds config.json and the safetensors files, a Hub id such as ByteDance/Ouro-1.4B, or demo."


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    weights: bool = True,
    accept: Callable[[Path], object] | None = None,
) -> Path:
    """The folder of "demo", of a local checkpoint or of a Hub id, which is downloaded if need be.

    `accept` sees the folder once the config and tokenizer are there, and may raise before any weights are fetched.
    A `Path` is never taken for a Hub id or for the demo.
    """
    check = Checker(CheckpointError)
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise check.refuse("model", "a folder, a Hub id or 'demo'", model)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise check.refuse("revision", "the name of a branch, tag or commit", revision)
    accept = accept or (lambda _: None)

    if isinstance(model, str) and model != "demo" and not os.path.lexists(model):
        from loopserve.checkpoint import hub  # slow to import, and a folder does not need it

        if hub.is_repo_id(model):
            return hub.fetch(model, revision, weights, accept)

    folder = _DEMO if model == "demo" else _existing_folder(model)
    if revision is not None:
        raise CheckpointError(f"revision applies only to a Hub id, and {model} is a local checkpoint")
    accept(folder)
    return folder


def _existing_folder(model: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(model))
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise CheckpointError(f"the folder {path} does not exist. {_HOW}") from None
    except OSError as error:
        raise CheckpointError(f"the folder {path} cannot be read: {error.strerror}. {_HOW}") from error
    if not stat.S_ISDIR(mode):
        raise CheckpointError(f"{path} is a file. {_HOW}")
    return path.absolute()
