"""The settings of one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from loopserve.checks import Checker
from loopserve.errors import InvalidRequestError

MAX_SAMPLES = 4096
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_STOP_TOKEN_IDS = 128
MAX_LOGIT_BIAS = 1024
MAX_TEMPERATURE = 1e6

_check = Checker(InvalidRequestError)


@dataclass(kw_only=True)
class SamplingParams:
    """How to sample, when to stop and how many loops to run. A request keeps a copy of its settings."""

    n: int = 1
    """Samples to draw for the prompt."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    """Keep the most likely tokens whose probabilities add up to this. Applied after `min_p` and `top_k`."""
    top_k: int = 0
    """Keep this many of the most likely tokens, and any that tie with the last. 0 and -1 keep all."""
    min_p: float = 0.0
    """Drop tokens that are less likely than this share of the most likely one."""
    presence_penalty: float = 0.0
    """Taken off the logit of each token that the output holds already."""
    frequency_penalty: float = 0.0
    """Taken off a token's logit once for each time that the output holds it."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output."""
    logit_bias: Mapping[int, float] | None = None
    """Added to the logits of these token ids, before the penalties."""
    seed: int | None = None
    """None draws a seed."""
    max_tokens: int | None = 256
    """None generates for as long as the context allows."""
    stop: str | Sequence[str] | None = field(default_factory=list)
    """Text that ends a sample. It is left out of `text`."""
    stop_token_ids: Sequence[int] | None = field(default_factory=list)
    """Tokens that end a sample. They stay in `token_ids` and are left out of `text`."""
    ignore_eos: bool = False
    """Generate past the checkpoint's end-of-text and end-of-turn tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of `text`. `<think>` and `</think>` always stay."""
    logprobs: int | None = None
    """Also report this many of the most likely tokens at each output position."""
    prompt_logprobs: int | None = None
    """Score the prompt, with this many of the most likely tokens at each position."""
    exit_threshold: float | None = None
    """For the model's exit rule. None takes the checkpoint's. 1 turns Ouro's rule off, and 0 turns Huginn's off."""
    min_loops: int = 1
    max_loops: int | None = None
    """None takes the checkpoint's loop count, which for most models is also the limit."""
    exit_delay: int = 0
    """Leave this many loops after the gate says so."""
    exit_trace: Sequence[int] | None = None
    """A sample's `exit_depths`, replayed instead of the gate. Entry 0 is ignored; past its end the gate decides."""

    def __post_init__(self) -> None:
        self.n = _check.integer("n", self.n, 1, MAX_SAMPLES)
        self.temperature = _check.number("temperature", self.temperature, 0, MAX_TEMPERATURE)
        self.top_p = _check.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = _check.integer("top_k", self.top_k, -1)
        self.min_p = _check.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = _check.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            self.logprobs = _check.integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = _check.integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)
        _check.flag("skip_special_tokens", self.skip_special_tokens)
        self._check_penalties()
        self._check_stops()
        self._check_loops()

    def _check_penalties(self) -> None:
        self.presence_penalty = _check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _check.number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise _check.refuse("logit_bias", "a mapping from token ids to numbers", self.logit_bias)
            self.logit_bias = {
                _check.integer("each key of logit_bias", token, 0): _check.number(
                    "each value of logit_bias", bias, -100, 100
                )
                for token, bias in _check.items("logit_bias", self.logit_bias.items(), MAX_LOGIT_BIAS)
            }

    def _check_stops(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = _check.integer("max_tokens", self.max_tokens, 1)
        _check.flag("ignore_eos", self.ignore_eos)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = [] if stops is None else _check.items("stop", stops, MAX_STOP_STRINGS)
        for text in self.stop:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                raise _check.refuse("each entry of stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", text)
        ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = [
            _check.integer("each entry of stop_token_ids", token, 0)
            for token in _check.items("stop_token_ids", ids, MAX_STOP_TOKEN_IDS)
        ]

    def _check_loops(self) -> None:
        if self.exit_threshold is not None:
            self.exit_threshold = _check.number("exit_threshold", self.exit_threshold, 0, 1)
        self.exit_delay = _check.integer("exit_delay", self.exit_delay, 0)
        self.min_loops = _check.integer("min_loops", self.min_loops, 1)
        if self.max_loops is not None:
            self.max_loops = _check.integer("max_loops", self.max_loops, 1)
            if self.min_loops > self.max_loops:
                raise InvalidRequestError(f"min_loops ({self.min_loops}) is above max_loops ({self.max_loops})")
        if self.exit_trace is not None:
            trace = _check.items("exit_trace", self.exit_trace)
            self.exit_trace = [_check.integer("each entry of exit_trace", depth) for depth in trace]
