"""Comparing the engine's greedy outputs with what another forward pass gives."""

import pytest
import torch

from loopserve import SamplingParams

PROMPTS = [[97], list(b"hello there"), list(b"xyz" * 100)]
GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)


def assert_matches(output, case):
    (sample,) = output.outputs
    assert sample.token_ids == case["token_ids"]
    assert sample.exit_depths == case["exit_depths"]
    assert sample.token_logprobs == pytest.approx(case["logprobs"], abs=1e-3)


def assert_greedy_as(forward, outputs, loops=1):
    """`forward` takes token ids [1, position] to logits [1, position, vocabulary]."""
    for output in outputs:
        prompt, tokens = output.prompt_token_ids, output.outputs[0].token_ids
        with torch.no_grad():
            best = forward(torch.tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :].log_softmax(1).max(1)
        wanted = {"token_ids": best.indices.tolist(), "logprobs": best.values.tolist()}
        assert_matches(output, wanted | {"exit_depths": [loops] * len(tokens)})


def saved_by_transformers(folder, model_type, **config):
    """A random model whose norms and biases matter too."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config)).float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.15
    model.save_pretrained(folder)
    return model
