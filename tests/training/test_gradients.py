import pytest
import torch

from tests.training.plain_ouro import TrainableOuro
from tests.training.rollouts import RAGGED, TINY

GATE = {"model.early_exit_gate.weight", "model.early_exit_gate.bias"}


def scored(model):
    return (model(*RAGGED, [0.7, 1.3]).logprobs * torch.tensor([[1.0], [-2.0]])).sum()


def unrolled(model):
    tokens, thresholds = torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([[1.0, 0, 1.0, 0, 0]])
    logits, gate_logits, _ = model.unroll(tokens, thresholds)
    return (logits.log_softmax(3)[..., 2] * gate_logits.sigmoid()).sum()


@pytest.mark.parametrize(
    ("loss", "tied", "unreached"), [(scored, False, GATE), (scored, True, GATE), (unrolled, False, set())]
)
def test_each_weights_gradient_equals_a_finite_difference(loss, tied, unreached):
    torch.manual_seed(0)
    model = TrainableOuro(TINY | {"tie_word_embeddings": tied}).double()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.5)
    loss(model).backward()
    assert {name for name, weight in model.named_parameters() if weight.grad is None} == unreached

    step = 1e-6
    for name, weight in model.named_parameters():
        if name in unreached:
            continue
        start, direction = weight.detach().clone(), torch.randn_like(weight)
        with torch.no_grad():
            weight.copy_(start + step * direction)
            above = loss(model)
            weight.copy_(start - step * direction)
            below = loss(model)
            weight.copy_(start)
        slope = float((weight.grad * direction).sum())
        assert abs(slope) > 1e-4, name
        assert slope == pytest.approx(float(above - below) / (2 * step), rel=1e-5), name
