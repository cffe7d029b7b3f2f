"""The input and the settings that decide a job's results, so that --resume can refuse to mix two jobs in one file."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from loopserve.cli.job import Job
from loopserve.cli.prompt_rows import PromptEntry
from loopserve.config import EngineConfig
from loopserve.params import SamplingParams

# A job that ran out of memory or lost its machine must be able to go on with other values of these.
_MAY_CHANGE = {
    *("device", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kv_cache_memory_bytes"),
    *("kv_layout", "enable_prefix_caching", "enforce_eager", "async_scheduling", "command_route", "speculate"),
    *("tensor_parallel_size", "pipeline_parallel_size", "rank_timeout", "download_dir", "max_logprobs"),
}


def job_identity(job: Job, config: EngineConfig) -> dict[str, Any]:
    """Plain JSON values, by the name that a refusal shows. Defaults are left out, so a new setting changes nothing."""
    rows = ((row.text, row.token_ids, row.messages, _settings(row), row.body, row.error is None) for row in job.entries)
    identity = {
        "the input": _digest(json.dumps(row).encode() for row in rows),
        "the ids or kept columns": _digest(json.dumps(row.carried).encode() for row in job.entries),
        "--chat": job.chat or job.system is not None,
        "--system": job.system,
    }
    if any(row.completion is not None for row in job.entries):
        identity["the completions"] = _digest(json.dumps([row.completion]).encode() for row in job.entries)
    if job.allow_control_tokens:
        identity["--allow-control-tokens"] = True
    for given, default in ((config, EngineConfig()), (job.params, SamplingParams())):
        for name in {item.name for item in fields(default)} - _MAY_CHANGE:
            if (value := getattr(given, name)) != getattr(default, name):
                identity[f"--{name.replace('_', '-')}"] = value
    result: dict[str, Any] = json.loads(json.dumps(identity, default=str))
    return result


def _settings(row: PromptEntry) -> dict[str, Any]:
    """A row's `model` only checks the model's name."""
    return {name: value for name, value in row.settings.items() if name != "model"}


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
