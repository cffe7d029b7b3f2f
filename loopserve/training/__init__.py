"""A differentiable model, to score rollouts at the depths that they ran and to train."""

from loopserve.training.model import TrainableModel

__all__ = ["TrainableModel"]
