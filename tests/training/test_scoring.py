import random

import numpy as np
import pytest
import torch

from loopserve import InvalidRequestError, SamplingParams
from loopserve.training import TrainableModel
from tests.checkpoints import MODELS, OURO_RANDOM, expected
from tests.training.plain_ouro import TrainableOuro
from tests.training.rollouts import RAGGED, TINY, assert_scores, columns


@pytest.mark.parametrize("name", MODELS)
def test_every_fixture_case_in_one_batch(name):
    cases = expected(name)["cases"]
    model = TrainableOuro.from_pretrained(MODELS[name])
    with torch.no_grad():
        scores = model(*([case[key] for case in cases] for key in ("prompt_token_ids", "token_ids", "exit_depths")))
    assert_scores(scores, [case["logprobs"] for case in cases])


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_agrees_with_the_engine_on_sampled_rollouts(make_llm, device, torch_device, mode):
    rng = random.Random(0)
    settings = [
        SamplingParams(n=2, seed=index, ignore_eos=True, **each)
        for index, each in enumerate(
            [
                {"temperature": 0.7, "exit_threshold": 0.3, "max_tokens": 20},
                {"temperature": 1.5, "exit_threshold": 0.6, "max_loops": 3, "max_tokens": 13},
                {"temperature": 1.0, "exit_threshold": 0.2, "exit_delay": 1, "max_tokens": 17},
                {"temperature": 2.0, "max_loops": 1, "max_tokens": 6},
                {"temperature": 0.5, "max_loops": 2, "max_tokens": 1},
                {"temperature": 0.9, "exit_trace": [4, 1, 4, 1, 1, 3, 2, 4], "max_tokens": 8},
            ]
        )
    ]
    prompts = [[rng.randrange(131) for _ in range(length)] for length in (9, 1, 30, 4, 41, 2)]
    *rollouts, wanted = columns(make_llm(OURO_RANDOM, device, logprobs_mode=mode).generate(prompts, settings))
    assert {depth for depths in rollouts[2][:2] for depth in depths} == {1, 2, 3, 4}

    model = TrainableOuro.from_pretrained(OURO_RANDOM, device=torch_device)
    temperature = [each.temperature for each in settings for _ in range(each.n)] if mode == "processed" else 1.0
    assert_scores(model(*rollouts, temperature), wanted)


def test_agrees_with_the_engine_under_scaled_rope(make_llm):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
    params = SamplingParams(seed=0, max_tokens=8, ignore_eos=True)
    *rollouts, wanted = columns(make_llm(OURO_RANDOM, hf_overrides=yarn).generate([list(range(30))], params))
    assert_scores(TrainableOuro.from_pretrained(OURO_RANDOM, hf_overrides=yarn)(*rollouts), wanted)


def test_the_engine_takes_trained_parameters(make_llm, device, torch_device):
    llm = make_llm(OURO_RANDOM, device)
    model = TrainableModel.from_pretrained(OURO_RANDOM, device=torch_device, engine_dtype="float32")
    params = SamplingParams(n=3, seed=0, exit_threshold=0.4, max_tokens=10, ignore_eos=True)
    *rollouts, before = columns(llm.generate([[5, 6, 7]], params))
    model(*rollouts).logprobs.sum().backward()
    torch.optim.Adam(model.parameters(), 1e-2).step()
    assert (model(*rollouts).logprobs.cpu() - torch.tensor(before)).abs().max() > 0.1

    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(model.named_parameters())
    llm.engine.resume()
    *rollouts, after = columns(llm.generate([[5, 6, 7]], params))
    assert_scores(model(*rollouts), after)


def test_a_sample_without_tokens_is_masked_out():
    model = TrainableModel(TINY)
    alone = model([[4]], [[3, 1]], [[2, 1]]).logprobs[0].tolist()
    assert_scores(model([[1, 2, 3], [4]], [[], [3, 1]], [[], [2, 1]]), [[], alone])
    assert model([[1, 2]], [[]], [[]]).logprobs.shape == (1, 0)


def test_arrays_and_tensors_count_as_lists():
    model = TrainableModel(TINY)
    scores = model(torch.tensor([[1, 2]]), [np.array([3, 4])], ((3, 1),), torch.tensor([0.5]))
    assert torch.equal(scores.logprobs, model([[1, 2]], [[3, 4]], [[3, 1]], 0.5).logprobs)


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16 weights", "autocast"])
def test_reduced_precision_gives_float32_scores(torch_device, autocast):
    model = TrainableModel.from_pretrained(device=torch_device, dtype=torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(torch_device, torch.bfloat16, enabled=autocast):
        scores = model([list(b"72-15=")], [[*b"57", 256]], [[4, 4, 4]])
        unrolled = model.unroll(torch.tensor([list(b"72-15=")]), 0.5)
    assert {scores.logprobs.dtype, unrolled.logits.dtype, unrolled.gate_logits.dtype} == {torch.float32}
    assert scores.logprobs.min() > -0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [], []), "no samples"),
        (([[1]], [[1], [2]], [[1]]), "one entry per sample, and have 1, 2 and 1"),
        (([1], [2], [3]), r"prompt_ids\[0\] must be a list"),
        ((["1+2="], [[2]], [[3]]), r"prompt_ids\[0\] must be a list"),
        (([[1]], [[2]], None), "exit_depths must be a list"),
        (([[1], []], [[2], [2]], [[3], [3]]), r"prompt_ids\[1\] is empty"),
        (([[7]], [[2]], [[3]]), r"prompt_ids\[0\] must be an integer from 0 to 6, got 7"),
        (([[1]], [[-100]], [[3]]), r"completion_ids\[0\] must be an integer from 0 to 6, got -100"),
        (([[1]], [[2.0]], [[3]]), r"completion_ids\[0\] must be an integer"),
        (([[1]], [[2, 2]], [[3]]), "2 completion tokens and 1 exit depths"),
        (([[1]], [[2, 2]], [[3, -1]]), r"exit_depths\[0\] must be an integer from 0 to 3, got -1"),
        (([[1]], [[2]], [[4]]), "from 0 to 3, got 4"),
        (([[1]], [[2, 2]], [[2, 3]]), "above its first entry"),
        (([[1] * 15], [[2, 2]], [[3, 3]]), "17 tokens, and the model has 16 positions"),
        ((*RAGGED, 0), "score greedy samples at temperature 1"),
        ((*RAGGED, -1), "temperature must be a number above 0"),
        ((*RAGGED, [1, float("nan")]), "temperature must be a number above 0"),
        ((*RAGGED, [1.0]), "2 samples and 1 temperatures"),
        ((*RAGGED, "hot"), "temperature"),
    ],
)
def test_bad_rollouts_are_refused(arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        TrainableModel(TINY)(*arguments)
