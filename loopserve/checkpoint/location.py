"""Resolves a model's name, path or Hub id to the folder that holds it."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from loopserve.checkpoint.layout import ADAPTER_CONFIG, adapter_files, file_names, is_adapter
from loopserve.checks import Checker
from loopserve.errors import CheckpointError
from loopserve.jsonfile import read_json

_DEMO = Path(__file__).parent.parent / "demo"
_HOW = "Pass a folder that holds config.json and the safetensors files, a Hub id such as ByteDance/Ouro-1.4B, or demo."


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    weights: bool = True,
    accept: Callable[[Path], object] | None = None,
    download_dir: str | os.PathLike[str] | None = None,
) -> Path:
    """The folder of "demo", of a local checkpoint or of a Hub id, which is downloaded if need be.

    `accept` sees the folder once the config and tokenizer are there, and may raise before any weights are fetched.
    A `Path` is never taken for a Hub id or for the demo. The base of an adapter is downloaded with it.
    """
    folder = _locate(model, revision, weights, accept, None if download_dir is None else os.fspath(download_dir))
    if weights:
        base_folder(folder, weights=True)
    return folder


def base_folder(folder: Path, *, weights: bool = False) -> Path:
    """The folder of the model that an adapter was trained on. Any other checkpoint is its own base."""
    if not os.path.lexists(path := folder / ADAPTER_CONFIG) or not is_adapter(file_names(folder)):
        return folder
    config = read_json(path)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name:
        raise Checker(CheckpointError).refuse(f"base_model_name_or_path in {path}", "a folder or a Hub id", name)
    try:
        base = _locate(name, None if os.path.lexists(name) else revision, weights, None)
    except CheckpointError as error:
        raise CheckpointError(f"base_model_name_or_path in {path} names a model that cannot be had: {error}") from error
    if is_adapter(file_names(base)):
        raise CheckpointError(f"base_model_name_or_path in {path} names {name}, which is an adapter too")
    return base


def has_own_adapter(folder: Path) -> bool:
    """Whether the folder holds a whole model and an adapter that transformers would put on it.

    On the Hub it would not. There the whole model is usually the merged one, and the adapter names another base.
    """
    names = file_names(folder)
    from_hub = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return bool(adapter_files(names)) and not is_adapter(names) and not from_hub


def tokenizer_folder(folder: Path) -> Path:
    """An adapter that has no tokenizer of its own uses its base's."""
    own = any(os.path.lexists(folder / name) for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))
    return folder if own else base_folder(folder)


def _locate(
    model: str | os.PathLike[str],
    revision: str | None,
    weights: bool,
    accept: Callable[[Path], object] | None,
    cache: str | None = None,
) -> Path:
    check = Checker(CheckpointError)
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise check.refuse("model", "a folder, a Hub id or 'demo'", model)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise check.refuse("revision", "the name of a branch, tag or commit", revision)
    accept = accept or (lambda _: None)

    if isinstance(model, str) and model != "demo" and not os.path.lexists(model):
        from loopserve.checkpoint import hub  # slow to import, and a folder does not need it

        if hub.is_repo_id(model):
            return hub.fetch(model, revision, weights, accept, cache)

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
