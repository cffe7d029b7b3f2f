"""The errors that loopserve raises on purpose. Each message names its cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class LoopserveError(Exception):
    """Base class of every error below. `param` is the argument or setting at fault, if one is known."""

    def __init__(self, message: object = "", param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequestError(LoopserveError, ValueError):
    """A prompt or a sampling setting is refused. Other requests are not affected."""


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit the context."""


class EngineTooSmallError(InvalidRequestError):
    """The request fits the context, and would run with a larger KV pool or tick."""


class ConfigError(LoopserveError, ValueError):
    """An engine option is out of range, or does not suit the machine."""


class CheckpointError(LoopserveError, ValueError):
    """A checkpoint cannot be found or read, or asks for something that is not supported."""


class InputError(LoopserveError, ValueError):
    """A command's argument, a file of prompts or a place for results is refused."""


class EngineStateError(LoopserveError, RuntimeError):
    """The call is not possible in the engine's present state."""


class DeviceMemoryError(LoopserveError, RuntimeError):
    """The device has too little free memory."""


class UnknownOptionError(ConfigError, TypeError):
    """`LLM` has no such option. It is a `TypeError` too, as for any unknown keyword."""


class UnknownSettingError(InvalidRequestError, TypeError):
    """`SamplingParams` or a call has no such keyword. It is a `TypeError` too."""


class EngineOnHoldError(EngineStateError):
    """The engine is suspended or lacks weights. Users catch it as an `EngineStateError`."""


class EngineDeadError(EngineStateError):
    """The engine behind an `AsyncLLM` has failed or is closed. Users catch it as an `EngineStateError`."""


class LinkError(RuntimeError):
    """Another rank could not be reached. It never leaves the engine, which fails with an `EngineStateError`."""


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Set `param` on an error that has none. It also works as a decorator."""
    try:
        yield
    except LoopserveError as error:
        error.param = error.param or param
        raise
