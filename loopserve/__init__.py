"""An inference engine for looped language models."""

from typing import TYPE_CHECKING

from loopserve.errors import (
    CheckpointError,
    ConfigError,
    DeviceMemoryError,
    EngineStateError,
    InvalidRequestError,
    LoopserveError,
)
from loopserve.outputs import CompletionOutput, EngineStats, Logprob, RequestOutput
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.llm import LLM
    from loopserve.replicas.llm import ReplicatedLLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "DeviceMemoryError",
    "EngineStateError",
    "EngineStats",
    "InvalidRequestError",
    "Logprob",
    "LoopserveError",
    "ReplicatedLLM",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> object:
    """The two kinds of `LLM` are imported on first use, because PyTorch takes seconds to load."""
    if name == "LLM":
        from loopserve.llm import LLM

        return LLM
    if name == "ReplicatedLLM":
        from loopserve.replicas.llm import ReplicatedLLM

        return ReplicatedLLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
