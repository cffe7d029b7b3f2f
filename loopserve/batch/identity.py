"""The input, the settings and the checkpoint that decide a job's results. A resumed job must have the same."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from loopserve.batch.job import Job
from loopserve.batch.messages import flag_name
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.config import EngineConfig
from loopserve.sampling_params import SamplingParams
from loopserve.settings import changed_settings

CHECKPOINT_SETTINGS = "the checkpoint's sampling settings"
# A job that ran out of memory or lost its machine must be able to go on with other values of these.
_MAY_CHANGE = {
    *("device", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kv_cache_memory_bytes"),
    *("kv_layout", "enable_prefix_caching", "enforce_eager", "async_scheduling", "command_route", "speculate"),
    *("tensor_parallel_size", "pipeline_parallel_size", "rank_timeout", "download_dir", "max_logprobs"),
}
_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "*config*.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*"),
)
_PART_BYTES = 1 << 24  # each part is hashed by one thread
_READ_BYTES = 1 << 18
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


def job_identity(job: Job, config: EngineConfig, recommended: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Plain JSON values, by the name that a refusal shows. `recommended` has the settings taken from the checkpoint."""
    identity = {
        "the input": json_digest(map(_row_contents, job.entries)),
        "the ids or kept columns": json_digest(row.carried for row in job.entries),
        "--chat": job.chat or job.system is not None,
        "--system": job.system,
    }
    if any(row.completion is not None for row in job.entries):
        identity["the completions"] = json_digest([row.completion] for row in job.entries)
    if job.allow_control_tokens:
        identity["--allow-control-tokens"] = True
    for settings in (changed_settings(config, EngineConfig()), changed_settings(job.params, SamplingParams())):
        identity |= {flag_name(name): value for name, value in settings.items() if name not in _MAY_CHANGE}
    plain: dict[str, Any] = json.loads(json.dumps(identity, default=str))
    return plain | ({CHECKPOINT_SETTINGS: recommended} if recommended else {})


def json_digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()


def checkpoint_identity(config: EngineConfig) -> dict[str, str | None]:
    """A hash of every byte that the model is loaded from, an adapter's base included. It survives a copy or a move.

    The weights of a Hub model are not read, since its commit identifies them.
    """
    from loopserve.checkpoint import base_folder, locate  # loads torch
    from loopserve.checkpoint.layout import OLDER_VOCABULARY
    from loopserve.checkpoint.location import hub_id

    folder = locate(config.model, revision=config.revision, weights=False, download_dir=config.download_dir)
    digest = hashlib.sha256(b"demo" if config.model == "demo" else b"")  # results name the demo, and not its folder
    with ThreadPoolExecutor() as threads:
        for each in dict.fromkeys((folder, base_folder(folder, download_dir=config.download_dir))):
            paths = _matching(each, _FILES if (each / "tokenizer.json").exists() else _FILES + OLDER_VOCABULARY)
            if hub_id(each):
                digest.update(each.name.encode())
                paths = [path for path in paths if not (path.suffix == ".safetensors" and path.is_symlink())]
            sizes = {path: path.stat().st_size for path in paths}
            digest.update(repr([(path.relative_to(each).as_posix(), size) for path, size in sizes.items()]).encode())
            parts = [(path, start) for path, size in sizes.items() for start in range(0, size, _PART_BYTES)]
            digest.update(b"".join(threads.map(_hash_part, parts)))
    return {"--model": digest.hexdigest(), "--revision": folder.name if hub_id(folder) else None}


def sampled_checkpoint_identity(config: EngineConfig) -> dict[str, str | None]:
    """What a journal of format 1 holds: a hash of sampled blocks of a folder's files, and none for a Hub model."""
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


def _row_contents(row: PromptEntry) -> tuple[object, ...]:
    settings = {name: value for name, value in row.settings.items() if name != "model"}  # which changes no result
    return row.text, row.token_ids, row.messages, settings, row.body, row.error is None


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _hash_part(part: tuple[Path, int]) -> bytes:
    (path, start), digest = part, hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.digest()
