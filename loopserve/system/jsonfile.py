"""Reading the text and JSON files of a checkpoint, with errors that name the file."""

import json
import os
import stat
from pathlib import Path
from typing import Any

from loopserve.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs."


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    """A clone made without Git LFS has a short text file in the place of each large one."""
    if head.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def regular_file(path: Path) -> os.stat_result:
    """Opening a named pipe would wait for ever, and a device may never end."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise CheckpointError(f"{path} cannot be read: it is not a regular file")
    return status


def read_bytes(path: Path) -> bytes:
    try:
        regular_file(path)
        data = path.read_bytes()
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file. With `optional`, an absent file is an empty object, but a broken link is an error."""
    if optional and not os.path.lexists(path):
        return {}
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
