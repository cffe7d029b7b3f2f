"""What a journal records of an evaluation and of each query, and how to read a journal of format 1.

In format 1, answers ended and were compared in other ways.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from loopserve.batch.identity import job_identity, json_digest
from loopserve.batch.job import Job, is_scored
from loopserve.batch.messages import note
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.config import EngineConfig
from loopserve.evaluation.ranges import PLAIN, Loops
from loopserve.evaluation.samples import Query, Sample, digest, is_greedy
from loopserve.evaluation.settings import Sweep
from loopserve.sampling_params import SamplingParams
from loopserve.settings import changed_settings

CONTENTS = "the tasks or their data have"  # a refusal adds "changed"
_GRADER = "the grader"  # format 1 lacks this entry
_MAX_TOKENS = 256  # the default in format 1
_DEFAULTS = SamplingParams()


def evaluation_identity(
    job: Job, config: EngineConfig, flags: Mapping[str, Any], sweep: Sweep, stored: Mapping[str, Any], extends: bool
) -> dict[str, Any]:
    """`flags` holds the entries of the source. `stored` is the identity of the run to resume or extend, if any."""
    swept = sweep.identity() | {"--num-loops": config.num_loops, "--loop-limit": config.loop_limit}
    if stored and extends:
        swept = {name: stored.get(name) for name in swept}
    elif _GRADER in stored and any(stored.get(name) != value for name, value in swept.items()):
        note("To add other settings to these results, give --extend.")
    identity = {**job_identity(job, config), **flags, **swept, "--max-tokens": job.params.max_tokens}
    if stored and _GRADER not in stored:
        return _in_first_format(identity, stored, job.entries)
    return identity | {_GRADER: "Math-Verify"}


def sweep_digest(sweep: Sweep, config: EngineConfig) -> str:
    """Covers the flags that choose the settings."""
    return digest([sweep.identity(), config.num_loops])


def query_digest(query: Query, loops: Loops) -> str:
    """Covers everything that a task's file or data, or another choice of settings, can change."""
    parts = [query.prompt, changed_settings(query.params, _DEFAULTS), query.ending.stops]
    return digest(parts if loops == PLAIN else [*parts, loops])


def _in_first_format(
    identity: Mapping[str, Any], stored: Mapping[str, Any], entries: Sequence[PromptEntry]
) -> dict[str, Any]:
    """`identity`, with the stored value wherever format 1 wrote the same job down differently."""
    trimmed = [entry.answer.strip(" \t") if isinstance(entry.answer, str) else entry.answer for entry in entries]
    equivalents = {
        "--max-tokens": (_MAX_TOKENS, None),
        "--match": ("auto", "exact"),  # for a file in which most answers were text
        "the answers": (identity.get("the answers"), json_digest([trimmed])),
    }
    same = {name: pair[1] for name, pair in equivalents.items() if (identity.get(name), stored.get(name)) == pair}
    return {name: value for name, value in identity.items() if name != CONTENTS} | same


def still_holds(query: Query, index: int, stored_digest: str, samples: Sequence[Sample]) -> bool:
    """Whether samples stored in format 1 are those that the query gives. If not, it runs again.

    They may have been cut at the default length, have run past the end of a turn or an example, or have stopped inside
    a thought. Their seeds came from the prompt's index.
    """
    params, ending = query.params, query.ending
    length = params.max_tokens or _MAX_TOKENS
    shared = [query.prompt, params.stop, length, params.temperature, params.top_p, params.top_k]
    seeds = (params.seed, index) if is_greedy(params) else (params.seed,)
    if stored_digest not in (digest([*shared, seed]) for seed in seeds):
        return False
    return is_scored(query.prompt) or not any(
        (sample.is_cut and params.max_tokens is None)
        or {*sample.token_ids[:-1]} & {*(params.stop_token_ids or ())}
        or ending.trim(sample.text, sample.token_ids)[1]
        or (params.stop and not ending.answer(sample.text, sample.token_ids))
        for sample in samples
    )
