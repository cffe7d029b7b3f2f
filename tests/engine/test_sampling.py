import copy
import math

import pytest
import torch

from loopserve import Logprob, SamplingParams
from tests.checkpoints import OURO_RANDOM
from tests.driving import assert_same, finish
from tests.training.plain_ouro import TrainableOuro

PROMPT = [3, 4, 5, 6, 7, 8, 9, 10]


def settings(**changes):
    return SamplingParams(**{"max_tokens": 12, "ignore_eos": True, "exit_threshold": 0.6} | changes)


@pytest.fixture
def llm(make_llm, device):
    return make_llm(OURO_RANDOM, device)


def draw(llm, **changes):
    return llm.generate(PROMPT, settings(**changes))[0]


def test_seeds_repeat_and_share_no_noise(llm, device):
    assert_same(draw(llm, seed=0, n=3), draw(llm, seed=0, n=3), device)
    samples = [tuple(s.token_ids) for seed in (0, 1, 2, None, None) for s in draw(llm, seed=seed, n=3).outputs]
    assert len(set(samples)) == 15
    assert draw(llm, seed=1).outputs[0].token_ids == list(samples[3])


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-300}])
def test_the_narrowest_filters_are_greedy(llm, narrow):
    assert draw(llm, **narrow).outputs[0].token_ids == draw(llm, temperature=0).outputs[0].token_ids


def test_logprobs_list_the_sampled_token_and_the_likeliest(llm):
    (sample,) = draw(llm, seed=3, temperature=3, top_k=9, logprobs=3).outputs
    ranks = []
    for token, logprob, entries in zip(sample.token_ids, sample.token_logprobs, sample.logprobs, strict=True):
        assert entries[token].logprob == pytest.approx(logprob, abs=1e-6)
        ordered = sorted(entries.values(), key=lambda entry: -entry.logprob)
        assert [entry.rank for entry in ordered] == sorted({1, 2, 3, entries[token].rank})
        ranks.append(entries[token].rank)
    assert 3 < max(ranks) <= 9
    assert [list(entries) for entries in draw(llm, seed=3, logprobs=0, max_tokens=1).outputs[0].logprobs] == [
        draw(llm, seed=3, max_tokens=1).outputs[0].token_ids
    ]
    assert draw(llm).outputs[0].logprobs is None


def test_prompt_scores_equal_the_logprobs_of_generating_that_text(llm):
    (sample,) = draw(llm, seed=5, exit_threshold=1.0).outputs
    scores = llm.generate(PROMPT + sample.token_ids, settings(max_tokens=1, prompt_logprobs=2, temperature=0.3))[
        0
    ].prompt_logprobs
    assert scores[0] is None
    assert len(scores) == len(PROMPT) + 12
    found = [entries[token].logprob for token, entries in zip(sample.token_ids, scores[len(PROMPT) :], strict=True)]
    assert found == pytest.approx(sample.token_logprobs, abs=1e-4)


def test_processed_logprobs_are_those_of_the_sampled_distribution(make_llm, device):
    settings = {"seed": 2, "temperature": 0.7, "top_k": 4, "logprobs": 6, "prompt_logprobs": 1}
    raw = draw(make_llm(OURO_RANDOM, device), **settings)
    llm = make_llm(OURO_RANDOM, device, logprobs_mode="processed")
    processed = draw(llm, **settings)
    assert processed.outputs[0].token_ids == raw.outputs[0].token_ids
    for before, after in zip(raw.outputs[0].logprobs, processed.outputs[0].logprobs, strict=True):
        kept = {token: math.exp(entry.logprob / 0.7) for token, entry in before.items() if entry.rank <= 4}
        wanted = {token: math.log(mass / sum(kept.values())) for token, mass in kept.items()}
        assert {token: entry.logprob for token, entry in after.items()} == pytest.approx(wanted, abs=1e-4)
    assert processed.prompt_logprobs == raw.prompt_logprobs
    assert draw(llm, temperature=0).outputs[0].token_logprobs == [0] * 12


def test_a_samples_exit_depths_replay_it(llm, device):
    first = draw(llm, seed=4)
    depths = first.outputs[0].exit_depths
    assert len(set(depths)) > 2
    assert_same(draw(llm, seed=4, exit_threshold=1.0, exit_trace=[0, *depths[1:]]), first, device)
    assert draw(llm, exit_threshold=1.0, exit_trace=[1, 2, 1]).outputs[0].exit_depths == [4, 2, 1] + [4] * 9


@pytest.mark.parametrize(
    ("bounds", "depth"),
    [
        ({}, 1),
        ({"min_loops": 3}, 3),
        ({"exit_delay": 2}, 3),
        ({"exit_delay": 1, "min_loops": 2}, 2),
        ({"exit_delay": 10**12}, 4),
    ],
)
def test_bounds_and_delay_when_the_rule_holds_at_once(llm, bounds, depth):
    assert draw(llm, exit_threshold=0, **bounds).outputs[0].exit_depths == [4] + [depth] * 11


def test_a_request_keeps_its_own_copy_of_the_settings(make_llm):
    engine, params = make_llm().engine, SamplingParams(temperature=0, max_tokens=2)
    engine.add_request("a", "96+149-30=", params)
    params.stop.append("2")
    params.max_tokens = 50
    while not (outputs := engine.step()) or not outputs[0].finished:
        pass
    assert outputs[0].outputs[0].text == "24"


PENALTIES = {
    "presence_penalty": 0.4,
    "frequency_penalty": 0.3,
    "repetition_penalty": 1.3,
    "logit_bias": {8: -2.0, 49: 1.0, 3: 4.0},
}


def test_penalties_follow_their_definition_and_leave_raw_logprobs_alone(llm):
    (sample,) = draw(llm, temperature=0, exit_threshold=1.0, max_tokens=30, **PENALTIES).outputs
    with torch.no_grad():
        tokens = torch.tensor([PROMPT + sample.token_ids[:-1]])
        all_logits = TrainableOuro.from_pretrained(OURO_RANDOM).unroll(tokens, 1.0).logits[0, len(PROMPT) - 1 :, -1]
    assert len(all_logits) == 30
    for index, logits in enumerate(all_logits):
        earlier, scores = sample.token_ids[:index], []
        for token, logit in enumerate(logits.tolist()):
            logit += PENALTIES["logit_bias"].get(token, 0)
            if token in PROMPT + earlier:
                logit = logit / 1.3 if logit > 0 else logit * 1.3
            scores.append(logit - 0.3 * earlier.count(token) - 0.4 * (token in earlier))
        assert sample.token_ids[index] == scores.index(max(scores))
        assert sample.token_logprobs[index] == pytest.approx(
            float(logits.log_softmax(0)[sample.token_ids[index]]), abs=1e-3
        )
    assert sample.token_ids != all_logits.argmax(1).tolist()


@pytest.mark.parametrize("mode", ["offload", "recompute"])
def test_penalties_outlast_a_suspend_and_not_their_slot(llm, device, mode):
    plain, penalised = draw(llm, seed=1), draw(llm, seed=1, **PENALTIES)
    llm.engine.add_request("a", PROMPT, settings(seed=1, **PENALTIES))
    for _ in range(15):
        llm.engine.step()
    llm.engine.suspend(mode)
    llm.engine.resume()
    assert_same(finish(llm.engine)["a"], penalised, device)
    assert_same(draw(llm, seed=1), plain, device)
    assert plain.outputs[0].token_ids != penalised.outputs[0].token_ids


def test_log_probabilities_become_objects_only_when_they_are_read(make_llm, monkeypatch):
    built = []
    monkeypatch.setattr("loopserve.engine.logprobs.Logprob", lambda *fields: built.append(fields) or Logprob(*fields))
    (output,) = make_llm().generate("96+149-30=", SamplingParams(temperature=0, logprobs=3, prompt_logprobs=0))
    assert not built
    twin, (sample,) = copy.deepcopy(output), output.outputs
    assert len(built) == 4 * len(sample.token_ids) + 9
    assert twin.outputs[0] == sample
    assert (
        "".join(top[token].decoded_token for top, token in zip(sample.logprobs, sample.token_ids[:-1], strict=False))
        == sample.text
    )
