"""The errors that loopserve raises on purpose. Each message names its cause."""


class LoopserveError(Exception):
    """Base class of every error below."""


class InvalidRequestError(LoopserveError, ValueError):
    """A prompt or a sampling setting is refused. Other requests are not affected."""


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
    """The same for `SamplingParams`."""


class EngineOnHoldError(EngineStateError):
    """The engine is suspended or lacks weights. Callers know it as an `EngineStateError`."""


class EngineDeadError(EngineStateError):
    """The engine behind an `AsyncLLM` has failed or is closed. Callers know it as an `EngineStateError`."""


class LinkError(RuntimeError):
    """Another rank could not be reached. It never leaves the engine, which fails with an `EngineStateError`."""
