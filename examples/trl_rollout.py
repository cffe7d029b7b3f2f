"""For scripts that import the rollout from this file. New ones take it from `loopserve.training.trl`."""

from loopserve.training.trl import LoopserveRollout

__all__ = ["LoopserveRollout"]
