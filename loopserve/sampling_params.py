"""The settings of one request. A field of `SamplingParams` is the only place where a setting is declared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from loopserve.errors import InvalidRequestError, UnknownSettingError
from loopserve.settings import check_settings, setting, structured, vllm_arguments
from loopserve.settings.checks import Checker
from loopserve.settings.structured import StructuredOutputsParams as StructuredOutputsParams  # where vLLM has it

MAX_SAMPLES = 4096
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_STOP_TOKEN_IDS = 128
MAX_LOGIT_BIAS = 1024
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_TEMPERATURE = 1e6
EXIT_RULES = ("gate", "state_change", "entropy", "confidence", "kl")
NO_EXIT_THRESHOLDS = {"gate": 1.0, "state_change": 0.0, "entropy": 0.0, "kl": 0.0}
"""The threshold at which no token leaves. `confidence` has none."""
_BOUNDED_RULES = (None, "gate", "confidence")  # a threshold above 1 needs one of the others, by name

_check = Checker(InvalidRequestError)


def _biased_token(key: object) -> int:
    """A key may be a string of digits, as it is in JSON."""
    is_spelt = isinstance(key, str) and key.isdecimal() and len(key) < 20
    return _check.integer("each key of logit_bias", int(str(key)) if is_spelt else key, 0)


def _logit_bias(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _check.refuse("logit_bias", "a mapping from token ids to numbers", value)
    return {
        _biased_token(token): _check.number("each value of logit_bias", bias, -100, 100)
        for token, bias in _check.items("logit_bias", value.items(), MAX_LOGIT_BIAS)
    }


def _stop(value: object) -> list[str]:
    stops = _check.items("stop", [value] if isinstance(value, str) else value, MAX_STOP_STRINGS)
    for text in stops:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
            raise _check.refuse("each entry of stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", text)
    return stops


def _stop_token_ids(value: object) -> list[int]:
    tokens = _check.items("stop_token_ids", value, MAX_STOP_TOKEN_IDS)
    return [_check.integer("each entry of stop_token_ids", token, 0) for token in tokens]


def _allowed_token_ids(value: object) -> list[int]:
    if not (tokens := _check.items("allowed_token_ids", value, MAX_ALLOWED_TOKEN_IDS)):
        raise _check.refuse("allowed_token_ids", "None or a list of at least one token id", value)
    return [_check.integer("each entry of allowed_token_ids", token, 0) for token in tokens]


def _exit_trace(value: object) -> list[int]:
    return [_check.integer("each entry of exit_trace", depth) for depth in _check.items("exit_trace", value)]


@vllm_arguments.takes_vllm_arguments(vllm_arguments.SAMPLING, UnknownSettingError)
@dataclass(kw_only=True)
class SamplingParams:
    """How to sample, when to stop and how many loops to run. A request keeps a copy of its settings."""

    n: int = setting(1, "Samples for each prompt.", "N", low=1, high=MAX_SAMPLES)
    temperature: float = setting(1.0, "0 is greedy.", "T", low=0, high=MAX_TEMPERATURE)
    top_p: float = setting(
        1.0, "Keep the likeliest tokens up to this total probability.", "P", low=0, high=1, above=True
    )
    top_k: int = setting(0, "Keep this many of the likeliest tokens; 0 keeps all.", "N", low=-1, on_device=True)
    min_p: float = setting(0.0, "Drop tokens below this share of the likeliest.", "P", low=0, high=1)
    presence_penalty: float = setting(
        0.0, "Taken off the logit of each token in the answer so far.", "X", low=-2, high=2, on_device=True
    )
    frequency_penalty: float = setting(
        0.0, "Taken off a token's logit for each time that it has occurred.", "X", low=-2, high=2, on_device=True
    )
    repetition_penalty: float = setting(
        1.0, "Above 1, discourages tokens of the prompt and answer.", "X", low=0.01, high=100, on_device=True
    )
    logit_bias: Mapping[Any, float] | None = setting(
        None, "Added to a token's logit, before the penalties.", "ID=X", check=_logit_bias
    )
    allowed_token_ids: Sequence[int] | None = setting(None, "Draw only these tokens.", "ID", check=_allowed_token_ids)
    structured_outputs: Mapping[str, Any] | None = setting(
        None, "Constrains the answer: json, json_object, regex, choice or grammar.", check=structured.checked
    )
    seed: int | None = setting(None, "Makes sampling repeatable. -1 is no seed.", "N", low=-(2**63), high=2**64 - 1)
    max_tokens: int | None = setting(256, "Longest answer.", "N", low=1)
    """None generates for as long as the context allows."""
    min_tokens: int = setting(0, "Tokens before an answer may stop.", "N", low=0, high=2**31 - 1, on_device=True)
    stop: str | Sequence[str] | None = setting([], "End an answer before this text.", "TEXT", check=_stop)
    stop_token_ids: Sequence[int] | None = setting([], "End an answer at this token.", "ID", check=_stop_token_ids)
    include_stop_str_in_output: bool = setting(False, "End the text with the stop string or token.")
    ignore_eos: bool = setting(False, "Generate past the end-of-text and end-of-turn tokens.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    logprobs: int | None = setting(
        None, "Report log-probabilities, with the N likeliest tokens.", "N", low=0, high=MAX_LOGPROBS, on_device=True
    )
    prompt_logprobs: int | None = setting(
        None, "Report log-probabilities for the prompt's tokens.", "N", low=0, high=MAX_LOGPROBS, on_device=True
    )
    loop_logprobs: int | None = setting(
        None,
        "Report log-probabilities and the exit signal after every loop.",
        "N",
        low=0,
        high=MAX_LOGPROBS,
        on_device=True,
    )
    loop_hidden_states: bool = setting(False, "Report the hidden state after every loop.", on_device=True)
    exit_rule: str | None = setting(
        None, "gate, state_change, entropy, confidence or kl. Default: the model's.", "NAME", choices=EXIT_RULES
    )
    exit_threshold: float | None = setting(
        None,
        "When tokens leave the loop. gate and confidence: lower is sooner. The others: higher. Default: the model's.",
        "P",
        low=0,
        high=1e6,
        on_device=True,
    )
    min_loops: int = setting(1, "Fewest loops for a token.", "N", low=1)
    max_loops: int | None = setting(None, "Most loops for a token. Default: the model's.", "N", low=1)
    exit_delay: int = setting(0, "Leave this many loops after the exit rule says so.", "N", low=0)
    exit_trace: Sequence[int] | None = setting(
        None, "Loops for each token, as in 4,2,3, instead of the exit rule.", "LIST", check=_exit_trace
    )
    """Another sample's `exit_depths`. Entry 0 is ignored, and past the end the exit rule decides."""

    def __post_init__(self) -> None:
        if self.exit_threshold is not None and self.exit_rule in _BOUNDED_RULES:
            _check.number("exit_threshold", self.exit_threshold, 0, 1)
        check_settings(self, _check)
        self.stop, self.stop_token_ids = self.stop or [], self.stop_token_ids or []
        if self.seed == -1:
            self.seed = None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})", "min_tokens"
            )
        if self.max_loops is not None and self.min_loops > self.max_loops:
            raise InvalidRequestError(
                f"min_loops ({self.min_loops}) is above max_loops ({self.max_loops})", "min_loops"
            )

    def clone(self) -> Self:
        """A copy that shares no list or mapping with this one."""
        return replace(self)
