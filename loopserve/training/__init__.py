"""Ouro in plain, differentiable PyTorch, to score rollouts at the depths that they ran and to train."""

from loopserve.training.ouro import TrainableOuro

__all__ = ["TrainableOuro"]
