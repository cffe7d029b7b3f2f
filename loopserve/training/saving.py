"""Writing checkpoint files so that a failure loses nothing, and the folder loads as what was saved."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from loopserve.checkpoint.layout import GENERATION_CONFIG, TOKENIZER_FILES, adapter_files, file_names, whole_model_files
from loopserve.errors import CheckpointError


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write in. Its files move into `folder` only once all of them are written."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            yield Path(staging)
            _refuse_mixture(Path(staging), folder)
            _move_files(Path(staging), folder)
    except (OSError, SafetensorError) as error:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise CheckpointError(f"{folder} cannot be written: {getattr(error, 'strerror', None) or error}") from error


def _refuse_mixture(staging: Path, folder: Path) -> None:
    """Loaders put an adapter on the whole model beside it, so the folder would load as neither of the two."""
    new, old = file_names(staging), file_names(folder)
    if adapter_files(old) and whole_model_files(new):
        raise CheckpointError(f"{folder} holds an adapter, which would be added to this model. Save to another folder")
    if adapter_files(new) and whole_model_files(old):
        raise CheckpointError(f"{folder} holds a whole model, which would be this adapter's base. Use another folder")


def _move_files(staging: Path, folder: Path) -> None:
    names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
    replaces_tokenizer = "config.json" in names and "tokenizer_config.json" in names
    is_checkpoint = (folder / "config.json").exists()
    # Safetensors makes its files private, so they take the mode that the umask gives any new file.
    (ordinary := staging / ".mode").touch()
    for name in names:
        shutil.copymode(ordinary, staging / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        os.replace(staging / name, folder / name)
    if is_checkpoint and replaces_tokenizer:  # what is left of the earlier checkpoint would count as part of this one
        for name in {*TOKENIZER_FILES, GENERATION_CONFIG}.difference(names):
            (folder / name).unlink(missing_ok=True)
