"""The demo gets most hard sums wrong in three loops. A few steps of GRPO on them must put that right."""

import pytest
import torch

from loopserve import SamplingParams
from loopserve.checkpoint.adapters import merged_weights
from loopserve.training import TrainableModel

STEPS, GROUP = 5, 16
SUMS = [(585, 277, 96), (834, 77, 58)]


def settings(seed, **changes):
    return SamplingParams(**{"n": GROUP, "max_loops": 3, "max_tokens": 14, "seed": seed} | changes)


def rewards_while_training(llm, model, learning_rate, play):
    """`play` gives an episode, its reward and the engine's log-probabilities for each sample, group after group."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], learning_rate)
    means = []
    for step in range(STEPS):
        episodes, rewards, sampled = zip(*play(llm, step), strict=True)
        logprobs, mask = model(list(episodes))
        wanted = torch.tensor([logprob for each in sampled for logprob in each])
        torch.testing.assert_close(logprobs[mask].cpu(), wanted, atol=1e-3, rtol=0)
        groups = logprobs.new_tensor(rewards).view(-1, GROUP)
        optimizer.zero_grad()
        (-(groups - groups.mean(1, keepdim=True)).flatten() @ logprobs.sum(1)).backward()
        optimizer.step()
        llm.engine.update_weights(model)
        means.append(float(groups.mean()))
    return means


def one_turn(llm, step):
    for (a, b, c), output in zip(
        SUMS, llm.generate([f"{a}+{b}-{c}=" for a, b, c in SUMS], settings(step)), strict=True
    ):
        for index, sample in enumerate(output.outputs):
            yield output.continuation(index=index), sample.text == f"{a + b}-{c}={a + b - c}", sample.token_logprobs


def two_turns(llm, step):
    """The model adds, a tool copies the rest of the line, and the model subtracts."""
    firsts = llm.generate(
        [f"{a}+{b}-{c}=" for a, b, c in SUMS], [settings(step, max_tokens=len(str(a + b))) for a, b, _ in SUMS]
    )
    turns = [(each, output, index) for each, output in zip(SUMS, firsts, strict=True) for index in range(GROUP)]
    prompts = [output.continuation(list(f"-{c}=".encode()), index) for (*_, c), output, index in turns]
    seconds = llm.generate(prompts, [settings(step * len(turns) + at, n=1, max_tokens=5) for at in range(len(turns))])
    for ((a, b, c), output, index), last in zip(turns, seconds, strict=True):
        first, second = output.outputs[index], last.outputs[0]
        is_right = (first.text, second.text) == (str(a + b), str(a + b - c))
        yield last.continuation(), is_right, first.token_logprobs + second.token_logprobs


def test_lora_trains_the_demo(make_llm):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*_proj")
    model = peft.get_peft_model(TrainableModel.from_pretrained("demo"), config)
    rewards = rewards_while_training(make_llm(), model, 4e-3, one_turn)
    assert rewards[0] < 0.3 and rewards[-1] > 0.8
    with model.disable_adapter():
        torch.testing.assert_close(
            dict(merged_weights(model)), dict(TrainableModel.from_pretrained("demo").named_parameters()), rtol=0, atol=0
        )


def test_episodes_of_two_turns_train_the_demo(make_llm):
    rewards = rewards_while_training(make_llm(), TrainableModel.from_pretrained("demo"), 4e-4, two_turns)
    assert rewards[0] < 0.3 and rewards[-1] > 0.8
