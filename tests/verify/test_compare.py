"""What counts as a difference, and what as a tie."""

import math

import pytest
import torch

from loopserve import CompletionOutput, Logprob, RequestOutput, SamplingParams
from loopserve.outputs import Cursor, SampleData
from loopserve.verify.cases import Case
from loopserve.verify.compare import CPU_TOLERANCE, Differences
from loopserve.verify.reference import OPTIONS, NearTies, Reference, run_alone
from loopserve.verify.states import States, state_faults

TOP = {5: Logprob(-1.0, 1), 6: Logprob(-2.0, 2)}


def output(tokens=(5, 6, 7), exits=(4, 2, 3), logprobs=(-1, -1, -1), top=TOP, scores=TOP, text="abc", end="length"):
    tops = [top] * len(tokens)
    data = SampleData(list(tokens), list(exits), list(logprobs), logprobs=tops, pieces=[text])
    sample = CompletionOutput(0, data, Cursor(), end, None)
    return RequestOutput("", None, [1, 2], [sample], True, scores and [None, scores])


def counts(found, tolerance=0.0, **near):
    differences = Differences(tolerance)
    differences.add("case", found, Reference(output(), NearTies(**near)))
    assert bool(differences.cases) == bool(differences.total)
    names = "tokens", "exits", "logprobs", "endings", "ties"
    return {name: getattr(differences, name) for name in names if getattr(differences, name)}


@pytest.mark.parametrize(
    ("changes", "exact", "tolerant"),
    [
        ({}, {}, {}),
        ({"tokens": (5, 9, 9), "logprobs": (-1, -5, -5)}, {"tokens": 2}, {"tokens": 2}),
        ({"exits": (4, 2, 4)}, {"exits": 1}, {"exits": 1}),
        ({"tokens": (5, 6), "exits": (4, 2), "logprobs": (-1, -1)}, *[{"tokens": 1, "exits": 1}] * 2),
        ({"tokens": (5, 6), "exits": (4, 2), "logprobs": (-1, -1), "end": "abort"}, {}, {}),
        ({"tokens": (9,), "exits": (4,), "logprobs": (-1,), "end": "abort"}, {"tokens": 1}, {"tokens": 1}),
        ({"logprobs": (-1, math.nextafter(-1, 0), -1)}, {"logprobs": 1}, {}),
        ({"logprobs": (-1, -1.01, math.nan)}, {"logprobs": 2}, {"logprobs": 2}),
        ({"top": {5: TOP[5], 8: Logprob(-2.0, 2)}}, {"logprobs": 3}, {}),
        ({"top": {5: TOP[5], 8: Logprob(-2.5, 2)}}, {"logprobs": 3}, {"logprobs": 3}),
        ({"scores": {5: TOP[6], 6: TOP[5]}}, {"logprobs": 1}, {"logprobs": 1}),
        ({"scores": None}, {"logprobs": 1}, {"logprobs": 1}),
        ({"text": "ab"}, {"endings": 1}, {"endings": 1}),
        ({"end": "stop"}, {"endings": 1}, {"endings": 1}),
    ],
)
def test_differences_are_counted(changes, exact, tolerant):
    assert counts(output(**changes)) == exact
    assert counts(output(**changes), CPU_TOLERANCE) == tolerant


def test_only_a_near_tie_of_the_same_kind_and_place_excuses_a_divergence():
    diverged = output(tokens=(5, 9, 9))
    assert counts(diverged, CPU_TOLERANCE, tokens={(0, 1)}) == {"ties": 1}
    assert counts(diverged, CPU_TOLERANCE, tokens={(0, 2), (1, 1)}, exits={(0, 1)}) == {"tokens": 2}
    assert counts(output(tokens=(5, 9, 9), exits=(4, 3, 3)), CPU_TOLERANCE, exits={(0, 1)}) == {"ties": 1}
    early = output(tokens=(5, 9, 9), logprobs=(-2, -1, -1))
    assert counts(early, CPU_TOLERANCE, tokens={(0, 1)}) == {"ties": 1, "logprobs": 1}


def test_near_ties_are_found_where_the_model_is_undecided(make_llm):
    engine = make_llm(**OPTIONS).engine
    params = SamplingParams(temperature=0, n=2, max_tokens=3, exit_threshold=0.5)
    case = Case("sum", engine.tokenizer.encode("120+345="), params, built_in=True)
    sure = run_alone(engine, case, CPU_TOLERANCE)
    assert (sure.output.outputs[1].text, sure.near_ties.tokens, sure.near_ties.exits) == ("465", set(), set())

    head = engine.worker.spec.head.weight.clone()
    head[ord("x")] = head[ord("6")]
    gate = {"model.early_exit_gate.weight": torch.zeros(1, 128), "model.early_exit_gate.bias": torch.zeros(1)}
    engine.update_weights({"lm_head.weight": head})
    assert run_alone(engine, case, CPU_TOLERANCE).near_ties.tokens == {(0, 1), (1, 1)}
    engine.update_weights(gate)
    assert run_alone(engine, case, CPU_TOLERANCE).near_ties.exits == {(0, 1), (0, 2), (1, 1), (1, 2)}


def test_states_are_compared_by_their_bits_and_their_rows():
    def states(*values, depth=0):
        return States({(1, 0, depth): torch.tensor(values)}, (1, 0))

    wanted = states(0.0, 1.0, 2.0)
    assert not list(state_faults(states(0.0, 1.0, 2.0), wanted, 0))
    assert "hidden states" in next(state_faults(states(-0.0, 1.0, 2.0), wanted, 0))
    assert "gate values" in next(state_faults(states(0.0, 1.0, 2.0001), wanted, 0))
    assert not list(state_faults(states(0.0, 1.0, 2.0001), wanted, CPU_TOLERANCE))
    assert "different rows" in next(state_faults(states(0.0, 1.0, 2.0, depth=1), wanted, 0))


def test_near_ties_follow_huginns_own_rule(make_llm, checkpoints):
    engine = make_llm(checkpoints("huginn"), **OPTIONS).engine

    def tied_exits(threshold):
        params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, exit_threshold=threshold)
        return run_alone(engine, Case("case", [5, 6], params, True), CPU_TOLERANCE).near_ties.exits

    assert tied_exits(0) == set()
    assert tied_exits(float(engine.worker.runner.state.change[0])) == {(0, 1)}
