"""Resumes an evaluation from a journal of format 1, whose answers ended and were compared in other ways."""

from collections.abc import Mapping, Sequence
from typing import Any

from loopserve.cli.eval_rows import answers_digest
from loopserve.cli.eval_tasks import CONTENTS
from loopserve.cli.prompt_rows import PromptEntry
from loopserve.evaluation.samples import Query, Sample, digest, is_greedy, is_scored

_MAX_TOKENS = 256  # its default


def first_format_identity(
    identity: Mapping[str, Any], stored: Mapping[str, Any], entries: Sequence[PromptEntry]
) -> dict[str, Any]:
    """`identity`, with the stored value wherever format 1 wrote the same job down differently."""
    trimmed = [entry.answer.strip(" \t") if isinstance(entry.answer, str) else entry.answer for entry in entries]
    equivalents = {
        "--max-tokens": (_MAX_TOKENS, None),
        "--match": ("auto", "exact"),  # for a file in which most answers were text
        "the answers": (identity.get("the answers"), answers_digest(trimmed)),
    }
    same = {name: pair[1] for name, pair in equivalents.items() if (identity.get(name), stored.get(name)) == pair}
    return {name: value for name, value in identity.items() if name != CONTENTS} | same


def still_holds(query: Query, index: int, stored_digest: str, samples: Sequence[Sample]) -> bool:
    """Whether the stored samples are those that the query gives. If not, it runs again.

    They may have been cut at the default length, have run past the end of a turn or an example, or have stopped inside
    a thought. Their seeds came from the prompt's index.
    """
    params, ending = query.params, query.ending
    length = params.max_tokens or _MAX_TOKENS
    shared = [query.prompt, params.stop, length, params.temperature, params.top_p, params.top_k]
    seeds = (params.seed, index) if is_greedy(params) else (params.seed,)
    if stored_digest not in (digest([*shared, seed]) for seed in seeds):
        return False
    return is_scored(query) or not any(
        (sample.is_cut and params.max_tokens is None)
        or {*sample.token_ids[:-1]} & {*(params.stop_token_ids or ())}
        or ending.trim(sample.text)[1]
        or (params.stop and not ending.answer(sample.text))
        for sample in samples
    )
