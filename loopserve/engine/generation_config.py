"""The sampling settings that a checkpoint states in generation_config.json."""

from pathlib import Path
from typing import Any

from loopserve.checkpoint.saved_defaults import WAY_OUT
from loopserve.errors import CheckpointError, InvalidRequestError
from loopserve.sampling_params import SamplingParams
from loopserve.system.jsonfile import read_json

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_HONOURED = {
    **{name: name for name in _SAME_NAMES},
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
"""From transformers' name to ours."""

_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h")),
    **dict.fromkeys(("dola_layers", "watermarking_config", "max_time")),
    "num_return_sequences": 1,
}
"""transformers' other settings that change the answer, each with the value at which it does nothing."""


def sampling_defaults(folder: Path, mode: str) -> dict[str, Any]:
    """Arguments of `SamplingParams`. There are none if `mode` is "vllm"."""
    if mode == "vllm":
        return {}
    stated = read_json(path := folder / "generation_config.json", optional=True)
    for name, neutral in _UNSUPPORTED.items():
        if stated.get(name) not in (None, [], {}, neutral):
            raise CheckpointError(f"{path} sets {name}, which is not supported. {WAY_OUT}")
    found = {ours: stated[theirs] for theirs, ours in _HONOURED.items() if stated.get(theirs) is not None}
    if (samples := stated.get("do_sample")) is not None:
        found["temperature"] = found.get("temperature", 1.0) if samples else 0.0
    try:
        SamplingParams(**found)
    except InvalidRequestError as error:
        raise CheckpointError(f"in {path}, {error}. {WAY_OUT}") from None
    return found
