"""Calls transformers' greedy `generate`, without cuDNN's attention, which would make a new plan for every length."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def generate(model: Any, prompts: Tensor, count: int, **settings: object) -> list[list[int]]:
    """Up to `count` new tokens for each prompt."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        tokens: Tensor = model.generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=False, max_new_tokens=count, **settings
        )
    return tokens[:, prompts.shape[1] :].tolist()


def generate_rate(model: Any, prompts: Tensor, count: int, **inputs: Tensor) -> float:
    """Tokens per second, for exactly `count` new tokens each."""
    start = time.perf_counter()
    generate(model, prompts, count, min_new_tokens=count, pad_token_id=0, **inputs)
    return len(prompts) * count / (time.perf_counter() - start)
