"""Requests in, tokens out: the engine's protocol, its step, and everything that happens between two steps."""

from loopserve.engine.core import Engine

__all__ = ["Engine"]
