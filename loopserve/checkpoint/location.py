"""Resolves a model's name, path or Hub id to the folder that holds it."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from loopserve.checkpoint.layout import ADAPTER_CONFIG, adapter_files, file_names, is_adapter, named_base
from loopserve.errors import CheckpointError
from loopserve.settings.checks import Checker

_DEMO = Path(__file__).parent.parent / "demo"
_HOW = "Pass a folder that holds config.json and the safetensors files, a Hub id such as ByteDance/Ouro-1.4B, or demo."


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    weights: bool = True,
    accept: Callable[[Path, Path], object] | None = None,
    download_dir: str | os.PathLike[str] | None = None,
) -> Path:
    """The folder of "demo", of a local checkpoint or of a Hub id, which is downloaded if need be.

    `accept` gets the folder and its base once their configs are there, and may raise before any weights are fetched.
    A `Path` is never taken for a Hub id or for the demo. The base of an adapter is downloaded with it.
    """

    def with_base(folder: Path) -> None:
        if accept is not None:
            accept(folder, base_folder(folder, download_dir=download_dir))

    folder = _locate(model, revision, weights, with_base, download_dir)
    if weights:
        base_folder(folder, weights=True, download_dir=download_dir)
    return folder


def base_folder(folder: Path, *, weights: bool = False, download_dir: str | os.PathLike[str] | None = None) -> Path:
    """The folder of the model that an adapter was trained on. Any other checkpoint is its own base.

    As in transformers, a whole model beside an adapter is its base in a local folder, and is passed over on the Hub.
    """
    if not os.path.lexists(path := folder / ADAPTER_CONFIG) or not (hub_id(folder) or is_adapter(file_names(folder))):
        return folder
    name, revision = named_base(folder)
    if name is None:
        raise CheckpointError(f"base_model_name_or_path in {path} must be a folder or a Hub id")
    try:
        base = _locate(name, None if os.path.lexists(name) else revision, weights, None, download_dir)
    except CheckpointError as error:
        raise CheckpointError(f"base_model_name_or_path in {path} names a model that cannot be had: {error}") from error
    if is_adapter(file_names(base)) and name != hub_id(folder):  # a base in the same repository may not be fetched yet
        raise CheckpointError(f"base_model_name_or_path in {path} names {name}, which is an adapter too")
    return base


def base_at_hand(adapter: Path, near: Path) -> Path | None:
    """The base that an adapter names, if it needs no download. It may be in the same Hub cache as `near`."""
    name, revision = named_base(adapter)
    if name is None:
        return None
    if name == "demo" or os.path.isdir(os.path.expanduser(name)):
        return _locate(name, None, False, None)
    from loopserve.checkpoint import hub  # slow to import

    folder = hub.cached_folder(name, revision, near.parents[2] if hub_id(near) else None)
    return near if folder is None and revision is None and name == hub_id(near) else folder


def hub_id(folder: Path) -> str | None:
    """The repository of a folder in the Hub's cache. The folder's name is the commit."""
    kind, _, repo = folder.parent.parent.name.partition("--")
    return repo.replace("--", "/") if kind == "models" and folder.parent.name == "snapshots" else None


def has_adapter(folder: Path) -> bool:
    return bool(adapter_files(file_names(folder)))


def tokenizer_folder(folder: Path, base: Path | None = None) -> Path:
    """An adapter that has no tokenizer of its own uses its base's."""
    has_one = any(os.path.lexists(folder / name) for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))
    return folder if has_one else base or base_folder(folder)


def _locate(
    model: str | os.PathLike[str],
    revision: str | None,
    weights: bool,
    accept: Callable[[Path], object] | None,
    download_dir: str | os.PathLike[str] | None = None,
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
            return hub.fetch(
                model, revision, weights, accept, None if download_dir is None else os.fspath(download_dir)
            )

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
