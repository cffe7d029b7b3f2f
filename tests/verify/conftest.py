"""Runs a verification on any of the tests' devices."""

from dataclasses import replace

import pytest

from loopserve.config import EngineConfig
from loopserve.verify import Settings, run, verify
from loopserve.verify.arms import ARMS

SHORT_CONTEXT = 40


def shrink_waves(monkeypatch):
    """With `SHORT_CONTEXT`, the small pools are so small that a few requests overflow them. Every case still runs."""
    monkeypatch.setattr(run, "ARMS", [replace(arm, concurrency=12) if arm.small_pool else arm for arm in ARMS])


@pytest.fixture
def check(make_llm, monkeypatch):
    def check(device, *arms, model="demo", context=SHORT_CONTEXT, options=None, **settings):
        """A short `context` cuts the long built-in prompts, which take most of a CPU's time."""
        if context == SHORT_CONTEXT:
            shrink_waves(monkeypatch)
        fixed = {"kv_cache_memory_bytes": 2**27, "hf_overrides": {"max_position_embeddings": context}}
        return verify(
            EngineConfig(model=model, **fixed | (options or {})),
            Settings(arms=arms, **{"max_tokens": 8} | settings),
            make_engine=lambda config: make_llm(**vars(config) | {"device": device}).engine,
        )

    return check
