import pytest
import torch

from loopserve import InvalidRequestError
from loopserve.training import TrainableModel
from tests.checkpoints import MODELS, OURO_RANDOM, expected
from tests.training.rollouts import TINY


def test_gate_and_logits_after_each_loop():
    wanted = expected("ouro-random")["per_loop"]
    logits, gate_logits, depths = TrainableModel.from_pretrained(OURO_RANDOM).unroll(
        torch.tensor([wanted["prompt_token_ids"]])
    )
    torch.testing.assert_close(gate_logits[0].T, torch.tensor(wanted["gate_logits"]), atol=1e-3, rtol=0)
    torch.testing.assert_close(logits[0, -1], torch.tensor(wanted["last_position_logits"]), atol=1e-3, rtol=0)
    assert (depths == 4).all()


@pytest.mark.parametrize("name", MODELS)
def test_the_gate_gives_the_fixtures_depths_and_tokens(torch_device, name):
    model = TrainableModel.from_pretrained(MODELS[name], device=torch_device)
    plain = {"temperature", "exit_threshold", "max_tokens", "ignore_eos"}
    cases = [case for case in expected(name)["cases"] if case["params"].keys() <= plain]
    assert len({depth for case in cases for depth in case["exit_depths"]}) >= 3
    for case in cases:
        prompt, completion = case["prompt_token_ids"], case["token_ids"]
        thresholds = [1.0] * len(prompt) + [case["params"]["exit_threshold"]] * (len(completion) - 1)
        with torch.no_grad():
            unrolled = model.unroll(torch.tensor([prompt + completion[:-1]]), torch.tensor([thresholds]))
        logits, _, depths = (field[0, len(prompt) - 1 :].cpu() for field in unrolled)
        assert depths.tolist() == case["exit_depths"]
        best = logits[torch.arange(len(depths)), depths - 1].log_softmax(1).max(1)
        assert best.indices.tolist() == completion
        assert best.values.tolist() == pytest.approx(case["logprobs"], abs=1e-3)


def test_a_position_that_exited_gives_what_more_loops_would_have_given():
    model, tokens = TrainableModel.from_pretrained(OURO_RANDOM), [9, 8, 7, 6, 5, 4]
    logits, _, depths = model.unroll(torch.tensor([tokens]), torch.tensor([[1.0, 0, 0, 0, 0, 0]]))
    assert depths.tolist() == [[4, 1, 1, 1, 1, 1]]
    for depth in range(1, 5):
        scores = model([tokens[:1]], [[*tokens[1:], 3]], [[4, 1, 1, 1, 1, depth]])
        torch.testing.assert_close(
            logits[0, -1, depth - 1].log_softmax(0)[3], scores.logprobs[0, -1], atol=1e-4, rtol=0
        )


def test_a_saturated_gate_does_not_exit_at_threshold_one():
    model = TrainableModel(TINY)
    torch.nn.init.constant_(model.get_parameter("model.early_exit_gate.bias"), 1e4)
    assert model.unroll(torch.tensor([[1, 2]]), torch.tensor([[1.0, 0.999]])).depths.tolist() == [[3, 1]]


@pytest.mark.parametrize(
    ("tokens", "threshold", "message"),
    [
        ([[1, 2]], 1.0, "tokens must be an int32 or int64 tensor"),
        (torch.tensor([1, 2]), 1.0, "of shape"),
        (torch.ones(1, 2), 1.0, "int64"),
        (torch.ones(1, 0).long(), 1.0, "empty"),
        (torch.ones(1, 17).long(), 1.0, "16 positions"),
        (torch.tensor([[1, 7]]), 1.0, "from 0 to 6, got 7"),
        (torch.tensor([[-1, 1]]), 1.0, "from 0 to 6, got -1"),
        (torch.tensor([[1, 2]]), 1.5, "exit_threshold must be a number from 0 to 1"),
        (torch.tensor([[1, 2]]), torch.tensor([[0.5, torch.nan]]), "from 0 to 1, got nan"),
        (torch.tensor([[1, 2]]), torch.ones(2), r"shape \[2\], and tokens has \[1, 2\]"),
    ],
)
def test_bad_input_is_refused(tokens, threshold, message):
    with pytest.raises(InvalidRequestError, match=message):
        TrainableModel(TINY).unroll(tokens, threshold)
