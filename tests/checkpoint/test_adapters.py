"""`merged_weights` against PEFT's own forward pass, which runs each adapter beside its layer."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call

from loopserve import CheckpointError
from loopserve.checkpoint.adapters import merged_weights

peft = pytest.importorskip("peft")

TOKENS = torch.arange(7)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.up, self.head = nn.Embedding(7, 6), nn.Linear(6, 5), nn.Linear(5, 7, bias=False)

    def forward(self, tokens):
        return self.head(self.up(self.embed_tokens(tokens)).tanh())


def config(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["up", "embed_tokens"]} | settings)


def adapted(*configs):
    """A plain network, and a copy with these adapters, all active and away from their starting values."""
    torch.manual_seed(0)
    plain = Net()
    model = peft.get_peft_model(copy.deepcopy(plain), configs[0])
    for number, each in enumerate(configs[1:]):
        model.add_adapter(f"extra{number}", each)
        model.base_model.set_adapter(list(model.peft_config))
    with torch.no_grad():
        for weight in trained(model):
            weight += torch.randn_like(weight) * 0.3
    return plain, model


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def merged_forward(plain, model):
    return functional_call(plain, dict(merged_weights(model)), TOKENS, strict=True)


@pytest.mark.parametrize(
    "adapters",
    [
        [{}],
        [{"use_rslora": True, "rank_pattern": {"up": 3}}],
        [{"use_dora": True}],
        [{"modules_to_save": ["head"]}],
        [{"target_modules": ["up"], "trainable_token_indices": {"embed_tokens": [5, 1]}}],
        [{}, {"target_modules": ["up", "head"], "r": 1}],
    ],
    ids=["plain", "rslora", "dora", "modules_to_save", "tokens", "several"],
)
def test_outputs_and_gradients_are_pefts(adapters):
    plain, model = adapted(*(config(**settings) for settings in adapters))
    before = copy.deepcopy(model.state_dict())
    wanted = model(TOKENS)
    gradients = torch.autograd.grad(wanted.square().sum(), trained(model))
    for module in (model, model.get_base_model()):
        found = merged_forward(plain, module)
        torch.testing.assert_close(found, wanted)
        found = torch.autograd.grad(found.square().sum(), trained(model))
        torch.testing.assert_close(found, gradients, rtol=1e-4, atol=1e-4)
    with model.disable_adapter():
        assert torch.equal(merged_forward(plain, model), plain(TOKENS))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_adapter_that_peft_has_merged_counts_once():
    plain, model = adapted(config())
    wanted = model(TOKENS)
    model.merge_adapter()
    torch.testing.assert_close(merged_forward(plain, model), wanted)
    with model.disable_adapter():
        torch.testing.assert_close(merged_forward(plain, model), plain(TOKENS))


def test_the_bits_depend_on_neither_autocast_nor_matmul_precision():
    _, model = adapted(config(use_dora=True))
    wanted, precision = dict(merged_weights(model)), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(dict(merged_weights(model)), wanted, rtol=0, atol=0)
    finally:
        torch.set_float32_matmul_precision(precision)


@pytest.mark.parametrize(
    ("configs", "cause"),
    [
        ([peft.IA3Config(target_modules=["up"], feedforward_modules=[])], "of up .*ia3"),
        ([config(target_modules=["up"], lora_bias=True)], "of up .*lora_bias"),
        ([config(use_dora=True), config()], "of embed_tokens .*DoRA among several"),
    ],
    ids=["ia3", "bias", "dora"],
)
def test_what_cannot_be_merged_is_refused(configs, cause):
    with pytest.raises(CheckpointError, match=cause):
        dict(merged_weights(adapted(*configs)[1]))


def test_a_plain_module_gives_its_parameters_without_importing_peft():
    script = """
import sys
from torch import nn
from loopserve.checkpoint.adapters import merged_weights
net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
net[1].weight = net[0].weight
assert [(name, id(x)) for name, x in merged_weights(net)] == [(name, id(x)) for name, x in net.named_parameters()]
assert "peft" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
