"""An inference engine for looped language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from loopserve.errors import (
    CheckpointError,
    ConfigError,
    DeviceMemoryError,
    EngineStateError,
    InvalidRequestError,
    LoopserveError,
)
from loopserve.inputs import TextPrompt, TokensPrompt
from loopserve.outputs import CompletionOutput, EngineStats, Logprob, LoopOutput, RequestOutput
from loopserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from loopserve.async_llm import AsyncLLM
    from loopserve.llm import LLM
    from loopserve.replicas.llm import ReplicatedLLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "DeviceMemoryError",
    "EngineStateError",
    "EngineStats",
    "InvalidRequestError",
    "Logprob",
    "LoopOutput",
    "LoopserveError",
    "ReplicatedLLM",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]

_NEED_TORCH = {"LLM": "loopserve.llm", "AsyncLLM": "loopserve.async_llm", "ReplicatedLLM": "loopserve.replicas.llm"}


def __getattr__(name: str) -> object:
    """These are imported on first use, because PyTorch takes seconds to load."""
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_NEED_TORCH[name]), name)
