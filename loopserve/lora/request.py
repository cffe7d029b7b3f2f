"""Tells a script that imports vLLM's `LoRARequest` what to use instead."""

from typing import NoReturn

from loopserve.vllm_arguments import missing_name


def __getattr__(name: str) -> NoReturn:
    raise missing_name(__name__, name)
