"""Runs a verification on any of the tests' devices."""

from dataclasses import replace

import pytest

from loopserve.config import EngineConfig
from loopserve.verify import Settings, run, verify


@pytest.fixture
def check(make_llm, monkeypatch):
    """A tiny pool runs few requests at a time, so the arms that have one get fewer. They still run every case."""
    arms = tuple(replace(arm, concurrency=12) if arm.small_pool else arm for arm in run.ARMS)
    monkeypatch.setattr(run, "ARMS", arms)

    def check(device, *arms, model="demo", context=40, options=None, **settings):
        """A short `context` cuts the long built-in prompts, which take most of a CPU's time."""
        fixed = {"kv_cache_memory_bytes": 2**27, "hf_overrides": {"max_position_embeddings": context}}
        return verify(
            EngineConfig(model=model, **fixed | (options or {})),
            Settings(arms=arms, **{"max_tokens": 8} | settings),
            make_engine=lambda config: make_llm(**vars(config) | {"device": device}).engine,
        )

    return check
