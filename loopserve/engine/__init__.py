"""The step, and everything that happens between two steps."""

from loopserve.engine.core import Engine

__all__ = ["Engine"]
