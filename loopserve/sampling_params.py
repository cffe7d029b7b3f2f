"""The module from which scripts for vLLM import `SamplingParams`."""

from loopserve.params import SamplingParams
from loopserve.structured import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
