"""What a verification can be asked for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from loopserve.checks import Checker
from loopserve.errors import ConfigError

MIN_TOKENS = 8  # with fewer, the first requests of a wave end before the last are admitted

_check = Checker(ConfigError)


@dataclass(frozen=True, kw_only=True)
class Settings:
    prompts: Mapping[str, str | Sequence[int]] = field(default_factory=dict)
    """Text or token ids, each under a name for messages. They run beside the built-in prompts."""
    seed: int = 0
    max_tokens: int = 16
    exit_threshold: float | None = None
    """None takes the checkpoint's, or 0.5 if that would turn the gate off."""
    arms: Collection[str] = ()
    """The names of the arms to run. Empty runs all."""

    def __post_init__(self) -> None:
        _check.integer("seed", self.seed, 0, 2**63)
        _check.integer("max_tokens", self.max_tokens, MIN_TOKENS)
        if self.exit_threshold is not None:
            _check.number("exit_threshold", self.exit_threshold, 0, 1)
