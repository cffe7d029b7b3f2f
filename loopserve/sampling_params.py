"""The module from which scripts for vLLM import `SamplingParams`."""

from loopserve.params import SamplingParams

__all__ = ["SamplingParams"]
