"""Scoring the engine's outputs under the filters, penalties and masks that they were drawn with."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import pytest
import torch

from loopserve import InvalidRequestError, SamplingParams
from loopserve.training import TrainableModel, kernels, passes, sampler
from loopserve.training import model as model_module
from tests.doubles import SimulatedGpu
from tests.ops import twins
from tests.tool_samples import TEMPLATES, TOOLS
from tests.training.rollouts import columns
from tests.training.test_model import assert_gradients, device, gradients, mixed

device = device
EOS, LONG = 256, {"max_position_embeddings": 2048}
ENGINE = {"dtype": "auto", "logprobs_mode": "processed", "seed": 3, "enforce_eager": True, "max_num_seqs": 4}
PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": 0.6, "frequency_penalty": -0.4}
WITHOUT_MASKS = [
    {"top_p": 0.9},
    {"top_k": 5, "logprobs": 2},
    {"min_p": 0.05},
    PENALTIES | {"logit_bias": {49: -9, 50: 6, 51: 6}, "top_k": 40, "top_p": 0.8},
    {"allowed_token_ids": [49, 50, 51, 52], "frequency_penalty": 1},
    {},
]
SETTINGS = [
    *WITHOUT_MASKS,
    {"min_tokens": 3, "stop_token_ids": [53], "logit_bias": {EOS: 30, 53: 30}},
    {"structured_outputs": {"regex": "[1-4]{2}-abc[5-9]+"}, "top_p": 0.95, "stop_token_ids": [57]},
    {"structured_outputs": {"choice": ["1", "2"]}, "min_tokens": 2, "max_tokens": 2},  # its masks leave no token
]


def roll_out(llm, settings=SETTINGS, **changes):
    shared = {"n": 2, "temperature": 1.5, "max_tokens": 8, "exit_trace": [2, 1, 2, 1, 1, 2], "max_loops": 2} | changes
    params = [SamplingParams(seed=seed, **shared | each) for seed, each in enumerate(settings)]
    return llm.generate([[49, 50, 43, 51][: 1 + at % 4] for at in range(len(params))], params), params


def assert_as_drawn(scores, wanted):
    """Only a GPU is batch-invariant."""
    assert scores.mask.sum(1).tolist() == [len(row) for row in wanted]
    flat = [logprob for row in wanted for logprob in row]
    assert scores.logprobs[scores.mask].tolist() == pytest.approx(flat, abs=0 if scores.mask.is_cuda else 1e-3, rel=0)


@pytest.mark.parametrize("family", ["ouro", "huginn"])
def test_outputs_have_the_engines_log_probabilities(make_llm, monkeypatch, device, family, model):
    monkeypatch.setattr(sampler, "SORTED_LOGITS", 1)
    monkeypatch.setattr(kernels, "TICK_ROWS", (64,) if device == "cpu" else (256,))
    outputs, params = roll_out(make_llm(model, device, **ENGINE))
    *rollouts, wanted = columns(outputs)
    trained = TrainableModel.from_pretrained(model, device=device, seed=3)
    assert_as_drawn(scores := trained(outputs, sampling_params=params), wanted)
    assert torch.equal(trained(copy.deepcopy(outputs)).logprobs, scores.logprobs)
    unfiltered = trained(outputs, temperature=1.5).logprobs
    assert torch.equal(unfiltered, trained(*rollouts, 1.5).logprobs)
    differs = ((unfiltered - scores.logprobs).abs().amax(1) > 2e-3).view(-1, 2).any(1)
    assert differs.tolist() == [bool(each) for each in SETTINGS]

    count = 2 * len(WITHOUT_MASKS)
    by_sample = [each for each in params for _ in range(2)][:count]
    assert_as_drawn(trained(*(each[:count] for each in rollouts), sampling_params=by_sample), wanted[:count])


def test_each_turn_of_an_episode_has_its_own_settings(make_llm, device):
    """The last turn carries on from a cut, and the first has a sample that is not continued."""
    llm, prompt, outputs, wanted = make_llm("demo", device, **ENGINE), "12+34-5=", [], []
    turns = [({"n": 2, "top_k": 3}, [45]), ({"temperature": 4} | PENALTIES, []), (PENALTIES, [])]
    for seed, (settings, reply) in enumerate(turns):
        params = SamplingParams(**{"temperature": 3, "seed": seed, "ignore_eos": True, "max_tokens": 4} | settings)
        outputs += llm.generate(prompt, params)
        prompt = outputs[-1].continuation(reply, index=params.n - 1)
        wanted.append(outputs[-1].outputs[-1].token_logprobs)
    trained = TrainableModel.from_pretrained(device=device)
    assert_as_drawn(scores := trained([outputs]), [[logprob for turn in wanted for logprob in turn]])
    assert scores.mask.tolist() == [[True] * 4 + [False] + [True] * 8]
    assert_as_drawn(trained(outputs[1:]), wanted[1:])
    tokens = [outputs[1].continuation()], *columns(outputs[2:])[1:3]
    assert_as_drawn(trained(*tokens, sampling_params=params), wanted[2:])
    for broken, cause in ((outputs[::-1], "of the turn before it"), (outputs[::2], "list every turn")):
        with pytest.raises(InvalidRequestError, match=cause):
            trained([broken])


def test_a_tool_call_is_scored_under_its_grammar(make_llm, tiny_llama):
    llm = make_llm(tiny_llama, chat_template=TEMPLATES["hermes"], logprobs_mode="processed", hf_overrides=LONG)
    params = SamplingParams(seed=0, max_tokens=40)
    outputs = llm.chat([{"role": "user", "content": "Hi"}], params, tools=TOOLS[:1], tool_choice="required")
    trained = TrainableModel.from_pretrained(tiny_llama, hf_overrides=LONG)
    assert_as_drawn(trained(outputs, sampling_params=params), wanted := columns(outputs)[3])
    assert 0 in wanted[0]  # a token that the grammar forces


def test_the_gradient_is_that_of_the_kept_tokens_even_for_a_token_that_is_dropped():
    """The second sample's token is not among the top five."""
    trained = TrainableModel.from_pretrained()
    settings = PENALTIES | {"temperature": 3, "top_k": 5, "logit_bias": {49: -2}}
    logits = trained.unroll(torch.tensor([[49, 50, 43, 51, 61, 49]])).logits[0, -1, -1]
    seen, generated = (torch.isin(torch.arange(len(logits)), torch.tensor(each)) for each in ([49, 50, 43, 51, 61], 49))
    logits = logits - 2 * generated
    logits = (torch.where(seen, torch.where(logits > 0, logits / 1.7, logits * 1.7), logits) - 0.2 * generated) / 3
    order = logits.argsort(descending=True)
    assert seen[order[:5]].any()
    inside, outside = int(order[1]), int(order[9])
    wanted = torch.stack([logits[order[:5]].log_softmax(0)[1], logits[order[[0, 1, 2, 3, 4, 9]]].log_softmax(0)[5]])

    rollouts = [[49, 50, 43, 51, 61]] * 2, [[49, inside], [49, outside]], [[4, 4]] * 2
    found = trained(*rollouts, sampling_params=SamplingParams(**settings), entropy=True)
    torch.testing.assert_close(found.logprobs[:, 1], wanted, atol=1e-3, rtol=0)
    entropy = torch.distributions.Categorical(logits=logits[order[:5]]).entropy().item()
    assert found.entropy[:, 1].tolist() == pytest.approx([entropy] * 2, abs=1e-3)
    assert_gradients(gradients(trained, mixed(found.logprobs[:, 1])), gradients(trained, mixed(wanted)), 2e-3)


def test_every_setting_has_the_gradient_of_a_finite_difference(make_llm, monkeypatch, device, checkpoints):
    monkeypatch.setattr(passes, "HEAD_LOGITS", 20 * 264)
    outputs, _ = roll_out(make_llm(model := checkpoints("looped_qwen3")), n=1)
    exact = TrainableModel.from_pretrained(model, device=device, engine_dtype="float32")
    plain = TrainableModel.from_pretrained(model, dtype="float64")

    def loss(model):
        return mixed(model(outputs, per_loop=True).loop_logprobs)

    slopes = gradients(plain, loss(plain))
    assert_gradients({name: each.cpu() for name, each in gradients(exact, loss(exact)).items()}, slopes, 5e-3)
    torch.manual_seed(0)
    direction, ends = {name: torch.randn_like(each) for name, each in slopes.items()}, []
    with torch.no_grad():
        for step in (1e-8, -2e-8):
            for name, weight in plain.named_parameters():
                weight += step * direction[name]
            ends.append(float(loss(plain)))
    slope = sum(float((slopes[name] * each).sum()) for name, each in direction.items())
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-8, rel=1e-4)


@pytest.mark.skipif(twins.ON_GPU, reason="the GPU's tests run the kernels for real")
def test_the_gpus_sampler_and_fused_readout_run_in_the_interpreter(make_llm, monkeypatch, checkpoints):
    model = checkpoints("looped_qwen3")
    outputs, _ = roll_out(make_llm(model), [SETTINGS[3], SETTINGS[7]], n=1, max_tokens=2, exit_trace=None)
    trained, card = TrainableModel.from_pretrained(model), SimulatedGpu()
    wanted, card.ops = trained(outputs, per_loop=True).loop_logprobs, twins.kernels
    monkeypatch.setattr(model_module, "choose_platform", lambda _: card)
    found = trained(outputs, per_loop=True).loop_logprobs
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert_gradients(gradients(trained, mixed(found)), gradients(trained, mixed(wanted)), 1e-3)


def test_a_temperature_alone_needs_no_sampler(make_llm, monkeypatch):
    monkeypatch.setattr(model_module, "Sampler", None)
    outputs, params = roll_out(make_llm(logprobs_mode="processed"), [{"top_k": -1}, {"temperature": 3, "top_k": 999}])
    assert_as_drawn(TrainableModel.from_pretrained()(outputs, sampling_params=params), columns(outputs)[3])


def test_an_output_without_a_constraint_does_not_keep_the_grammars_alive(make_llm):
    (output,) = (llm := make_llm()).generate("1+2=", SamplingParams(max_tokens=1))
    compiler, llm.engine.input_processor = weakref.ref(llm.engine.input_processor._compiler), None
    llm.close()
    gc.collect()
    assert compiler() is None and TrainableModel.from_pretrained()([output]).mask.all()


def test_settings_that_cannot_be_scored_are_refused(make_llm):
    (plain, greedy, constrained), (params, *_) = roll_out(make_llm(), [{}, {"temperature": 0}, SETTINGS[7]], n=1)
    trained, tokens = TrainableModel.from_pretrained(), ([[49]], [[50]], [[4]])
    for arguments, given, cause in (
        ([[plain]], replace(params, top_p=0.5), r"has top_p=0\.5, and an output was drawn with 1"),
        ([[plain]], [params] * 2, "1 outputs or prompts, and 2 sampling_params"),
        ([[plain]], [{"top_p": 1}], "must be a SamplingParams"),
        ([[greedy]], None, "score greedy samples at temperature 1"),
        ([[plain, plain.continuation()]], None, "only some samples"),
        ([[pickle.loads(pickle.dumps(constrained))]], None, "has lost its constraint"),
        ([*tokens, 1.0], params, "not both"),
        (tokens, SamplingParams(min_tokens=1), "need the engine's outputs"),
        (tokens, SamplingParams(allowed_token_ids=[51]), "sample 0 has the token 50, which its allowed_token_ids"),
        (tokens, SamplingParams(logit_bias={9999: 1}), "each token id of logit_bias"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            trained(*arguments, sampling_params=given)
