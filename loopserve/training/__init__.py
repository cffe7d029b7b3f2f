"""Differentiable models, to score rollouts at the depths that they ran and to train."""

from loopserve.training.model import TrainableModel
from loopserve.training.ouro import TrainableOuro

__all__ = ["TrainableModel", "TrainableOuro"]
