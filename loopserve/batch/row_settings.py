"""The names under which a row of a batch file gives its settings, and how a table's cell spells a value."""

import difflib
import json
import re
import reprlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from loopserve.batch.tables import fold
from loopserve.errors import InputError
from loopserve.sampling_params import SamplingParams
from loopserve.settings import declared, vllm_arguments

CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "allow_control_tokens"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
"""The keys that the engine takes beside `messages`."""

PROMPT_OPTIONS = ("prompt_exit_depths", "end_of_turn_ids", "cache_salt")
"""The keys that a continuation has beside `prompt_token_ids`."""

CONSTRAINTS = {"json_schema": "json"} | {name: name for name in ("json_object", "regex", "choice", "grammar")}
"""The flags that set `structured_outputs`, each with its key there."""

_ALIASES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens", "system_prompt": "system"}
_SUPPORTED = {
    *(*declared(SamplingParams), *vllm_arguments.SAMPLING),
    *(*CONSTRAINTS, *CHAT_OPTIONS, *PROMPT_OPTIONS, "system", "model"),
}
_UNSUPPORTED = {
    *("response_format", "reasoning_effort", "top_logprobs", "functions", "function_call", "do_sample", "num_beams"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "stop_sequences", "chat_template"),
    *("extra_body", "generation_kwargs", "guided_decoding", "best_of", "use_beam_search", "length_penalty"),
    *("early_stopping", "logits_processors", "truncate_prompt_tokens"),
}
"""Settings of other programs. A row that has one is refused, since it would not get the answer that it asks for."""
_WHOLE_NUMBER = re.compile(r" *-?[0-9]{1,15}\.0 *")
_TEXTS = ("system", "model", "regex", "grammar", "cache_salt")


@lru_cache(maxsize=1024)
def setting_name(column: str) -> str | None:
    """The setting that a column or field is named after, as in `Max tokens`, or None for data."""
    name = fold(column).replace("-", "_").replace(" ", "_")
    name = _ALIASES.get(name, name)
    return name if name in _SUPPORTED or name in _UNSUPPORTED else None


def cell_value(name: str, cell: str) -> Any:
    """A setting's value in a table. What is not JSON stays text, which the setting's check takes or refuses."""
    if name in _TEXTS:
        return cell
    try:
        value = json.loads(cell.lower() if fold(cell) in ("true", "false") else cell)
    except (ValueError, RecursionError):
        return cell if name == "stop" else cell.strip()
    if name == "stop" and not isinstance(value, list):
        return cell
    # pandas writes 5 as 5.0 in a column that has empty cells. 5.000 may mean 5,000, so it is left to be refused.
    return int(value) if _WHOLE_NUMBER.fullmatch(cell) else value


def collect_settings(given: Iterable[tuple[str, str, Any]]) -> dict[str, Any]:
    """Merges a row's settings, each given as its place, key and value. A null leaves the flag's value."""
    settings: dict[str, Any] = {}
    for place, key, value in given:
        if value is None:
            continue
        name = setting_name(key)
        if name is None or name not in _SUPPORTED:
            near = difflib.get_close_matches(key[:80], _SUPPORTED, 1, 0.75) if name is None else []
            hint = f"Did you mean {near[0]!r}?" if near else f"If it is data, give --ignore-column {place!r}"
            holder = "the row" if place == key else place
            raise InputError(f"{holder} has the unknown setting {reprlib.repr(key)}. {hint}")
        if name in CONSTRAINTS:
            if value is False:
                continue
            name, value = "structured_outputs", {CONSTRAINTS[name]: value}
        if settings.setdefault(name, value) is not value and settings[name] != value:
            raise InputError(f"{name} is set twice, to different values")
    return settings
