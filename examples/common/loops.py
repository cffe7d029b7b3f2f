"""What loops cost: the loss that trains a gate, and the mean that a run reports."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from loopserve import CompletionOutput


def exit_loss(scores: Any, loop_cost: float) -> Tensor:
    """[sample]: each token's cross-entropy plus the cost of its loops, expected under the gate's exits.

    Exits are not drawn at random, so a cost in the reward would send the gate no gradient. This does.
    """
    # The first token comes from the prompt, which runs every loop whatever the gate says.
    logprobs, gates, ran = scores.loop_logprobs[:, 1:], scores.gate_logits[:, 1:], scores.loop_mask[:, 1:]
    went_on = F.pad(ran[..., 1:], (0, 1))  # the last loop that ran takes all the chance that is left
    stays = F.logsigmoid(-gates) * went_on
    chances = (stays.cumsum(2) - stays + F.logsigmoid(gates) * went_on).exp() * ran
    loss: Tensor = (chances * (loop_cost * (ran.cumsum(2) - 1) - logprobs)).sum((1, 2))
    return loss


def mean_loops(samples: list[CompletionOutput]) -> float:
    """A sample's first depth is the prompt's, so it counts only if no sample has another."""
    depths = [depth for sample in samples for depth in sample.exit_depths[1:]] or samples[0].exit_depths
    return sum(depths) / len(depths)
