"""What a journal records of a checkpoint, so that --resume can refuse another model."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loopserve.config import EngineConfig

_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "*config*.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_OLDER_VOCABULARY = ("vocab.json", "merges.txt", "tokenizer.model")  # read only where there is no tokenizer.json
_PART_BYTES = 1 << 24  # each part is hashed by one thread
_READ_BYTES = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


def checkpoint_identity(config: EngineConfig) -> dict[str, str | None]:
    """A hash of every byte that the model is loaded from, an adapter's base included. It survives a copy or a move.

    The weights of a Hub model are not read, since its commit names them.
    """
    from loopserve.checkpoint import base_folder, locate  # loads torch

    folder = locate(config.model, revision=config.revision, weights=False, download_dir=config.download_dir)
    digest = hashlib.sha256(b"demo" if config.model == "demo" else b"")  # results name the demo, and not its folder
    with ThreadPoolExecutor() as threads:
        for each in dict.fromkeys((folder, base_folder(folder, download_dir=config.download_dir))):
            paths = _matching(each, _FILES if (each / "tokenizer.json").exists() else _FILES + _OLDER_VOCABULARY)
            if commit := _hub_commit(each):
                digest.update(commit.encode())
                paths = [path for path in paths if not (path.suffix == ".safetensors" and path.is_symlink())]
            sizes = {path: path.stat().st_size for path in paths}
            digest.update(repr([(path.relative_to(each).as_posix(), size) for path, size in sizes.items()]).encode())
            parts = [(path, start) for path, size in sizes.items() for start in range(0, size, _PART_BYTES)]
            digest.update(b"".join(threads.map(_hash_part, parts)))
    return {"--model": digest.hexdigest(), "--revision": _hub_commit(folder)}


def sampled_checkpoint_identity(config: EngineConfig) -> dict[str, str | None]:
    """What a journal of format 1 recorded: blocks from all over a folder's files, and of a Hub model only its name."""
    if config.model == "demo" or not (folder := Path(config.model).expanduser()).is_dir():
        return {}
    digest = hashlib.sha256()
    for path in _matching(folder, ("*.safetensors", "*config.json", "tokenizer.json", "tokenizer.model", "*.jinja")):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return {"--model": digest.hexdigest()}


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _hub_commit(folder: Path) -> str | None:
    is_in_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.name if is_in_cache else None


def _hash_part(part: tuple[Path, int]) -> bytes:
    (path, start), digest = part, hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
