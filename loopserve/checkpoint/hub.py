"""Downloading a checkpoint from the Hugging Face Hub into its usual cache."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm, validate_repo_id  # type: ignore[attr-defined]

from loopserve.checkpoint.layout import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    OLDER_VOCABULARY,
    TOKENIZER_FILES,
    adapter_files,
    file_names,
    is_adapter,
    named_base,
    stated_weights,
    weight_files,
)
from loopserve.errors import CheckpointError

_SMALL_FILES = {"config.json", GENERATION_CONFIG, INDEX, MODELOPT_CONFIG, *TOKENIZER_FILES}
_ESSENTIAL = ["config.json", "tokenizer.json", "tokenizer_config.json", MODELOPT_CONFIG]
"""A cached copy must have each of these files that its repository has."""
_TIMEOUT_SECONDS = 10  # the client has none of its own, and would hang on a network that drops packets


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def fetch(repo: str, revision: str | None, weights: bool, accept: Callable[[Path], object], cache: str | None) -> Path:
    """Fetch the small files, call `accept`, then fetch the weights. If the Hub fails, a complete cached copy serves."""
    try:
        with _explained(repo, revision):
            info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except CheckpointError:
        if (folder := _cached(repo, revision, weights, cache)) is None:
            raise
        accept(folder)
        return folder

    listed = {file.rfilename for file in info.siblings or ()}
    names = {name for name in listed if "/" not in name}
    if "config.json" not in names and not is_adapter(names):
        raise CheckpointError(f"{repo} on the Hugging Face Hub has no config.json, so it is not a usable checkpoint")
    small = _SMALL_FILES.difference(OLDER_VOCABULARY if "tokenizer.json" in names else ())
    if is_adapter(names) or adapter_files(names):
        small.add(ADAPTER_CONFIG)
    first = "config.json" if "config.json" in names else ADAPTER_CONFIG
    with _explained(repo, revision):
        folder = Path(hf_hub_download(repo, first, revision=revision, cache_dir=cache, tqdm_class=_NoBar)).parent
    _download(repo, folder, listed.intersection(small) - {first}, cache_dir=cache, tqdm_class=_NoBar)
    accept(folder)
    if weights:
        _fetch_weights(repo, folder, names, cache)
    return folder


def cached_folder(repo: str, revision: str | None, cache: Path | None) -> Path | None:
    """Looks in `cache` and then in the usual cache, and never asks the Hub."""
    if not is_repo_id(repo) or not isinstance(revision, str | None):
        return None
    found = (try_to_load_from_cache(repo, "config.json", each, revision) for each in (cache, None))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def fetch_file(repo: str, folder: Path, name: str) -> None:
    """Adds one more file to a folder that `fetch` gave."""
    _download(repo, folder, [name], cache_dir=folder.parents[2], tqdm_class=_NoBar)


def _needed_weights(repo: str, folder: Path, names: Collection[str]) -> list[str]:
    """A whole model beside an adapter is needed only if the adapter names this repository as its base."""
    if not (adapter := adapter_files(names)):
        return [*weight_files(folder, names, repo)]
    is_base = not is_adapter(names) and named_base(folder)[0] == repo
    return [*weight_files(folder, adapter, repo), *(weight_files(folder, names, repo) if is_base else ())]


def _fetch_weights(repo: str, folder: Path, names: set[str], cache: str | None) -> None:
    if not is_adapter(names) and (stated := stated_weights(folder, names)) and stated.endswith(".json"):
        _download(repo, folder, [stated], cache_dir=cache, tqdm_class=_NoBar)  # an index, which names the shards
    missing = [name for name in _needed_weights(repo, folder, names) if not (folder / name).exists()]
    if absent := set(missing) - names:
        raise CheckpointError(f"{repo} on the Hugging Face Hub lacks {min(absent)}, which its {INDEX} names")
    if missing:
        print(f"Downloading the weights of {repo}", file=sys.stderr, flush=True)
        _download(repo, folder, missing, cache_dir=cache)


def _cached(repo: str, revision: str | None, weights: bool, cache: str | None) -> Path | None:
    """Other clients fetch only the files that they read, so a copy serves without the optional ones."""
    try:
        folder = Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=_ESSENTIAL, cache_dir=cache, local_files_only=True
            )
        )
        names = file_names(folder)
        needed = [ADAPTER_CONFIG if is_adapter(names) else "config.json"]
        needed += _needed_weights(repo, folder, names) if weights else ()
    except (OSError, ValueError):
        return None
    return folder if all((folder / name).exists() for name in needed) else None


def _download(repo: str, folder: Path, names: Iterable[str], **options: Any) -> None:
    """Fetches each file by name, since `snapshot_download` asks for a commit's tree, which not every mirror serves."""
    commit = folder.name  # the branch may have moved since the first file came
    with _explained(repo, commit), ThreadPoolExecutor(8) as threads:
        list(threads.map(partial(hf_hub_download, repo, revision=commit, **options), names))


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets its HTTP library's errors through, and that differs by version
        raise CheckpointError(
            f"{repo} is not a local folder, and {_reason(error, revision)}. "
            "To load a local copy, pass the path of the folder that holds its config.json and safetensors files."
        ) from error


def _reason(error: BaseException, revision: str | None) -> str:
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # the client reports most failures as a miss in its cache
    match error:
        case errors.OfflineModeIsEnabled():
            return "it is not fully cached while HF_HUB_OFFLINE is set"
        case errors.GatedRepoError():
            return "it is gated on the Hugging Face Hub: ask for access on its page, then run `hf auth login`"
        case errors.RevisionNotFoundError():
            return f"the Hugging Face Hub has no revision {revision!r} of it"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            if status == 403:
                return "the Hugging Face Hub refused access to it (HTTP 403)"
            if status in (401, 404):  # without a token, the Hub answers 401 for a name that does not exist
                return (
                    f"the Hugging Face Hub did not find it (HTTP {status}): "
                    "check the name, or run `hf auth login` if it is private"
                )
            return f"the Hugging Face Hub answered HTTP {status}: try again later"
        case OSError(strerror=str(problem)) if not isinstance(error, ConnectionError | TimeoutError):
            return f"its download cannot be saved ({problem}): HF_HOME sets where downloads go"
    detail = str(error).strip().partition("\n")[0].rstrip(".")
    return f"the Hugging Face Hub cannot be reached ({type(error).__name__}: {detail})"
