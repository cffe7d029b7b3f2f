"""A family that declares what no built-in one does, and the mistakes that a declaration can have."""

from dataclasses import replace

import pytest
import torch

from loopserve import SamplingParams, models
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models.decoder import Decoder
from loopserve.models.stages import Added, Carried, Stage, ToFirstStates, ToState
from loopserve.ops.state import Phase
from loopserve.planning.plan import ExitRule
from loopserve.training import TrainableModel
from tests.families import CONFIGS, SIZES, write_family

CONFIG = SIZES | {"model_type": "halfway", "num_hidden_layers": 4}
PROMPT = list(b"how many loops?")


class Halfway(Decoder):
    """Its prelude and its loop each end with a norm, and a loop moves the state half of the way."""

    norms_each_loop = False

    def __init__(self, config):
        super().__init__(config, loops=3)
        self.record_groups = [[1, 2], [0, 3]]
        self.shape = replace(self.shape, num_layers=2, outer_layers=2)

    def _stages(self, weights, norm):
        first, each = (weights.tensor(f"model.{name}_norm.weight", 96) for name in ("prelude", "loop"))
        return [
            Stage(self._blocks(weights, [0]), Phase.PRELUDE, norm=first, output=ToFirstStates()),
            Stage(self._blocks(weights, [1, 2]), input=Added(), norm=each, output=ToState(0.5)),
            Stage(self._blocks(weights, [3]), Phase.CODA),
        ]


def test_closing_norms_and_a_step_give_the_values_and_gradients_of_plain_autograd(
    make_llm, device, tmp_path, monkeypatch
):
    monkeypatch.setitem(models._BUILT_IN, "halfway", Halfway)
    monkeypatch.setitem(CONFIGS, "halfway", CONFIG)
    llm = make_llm(write_family("halfway", tmp_path), device)
    (output,) = llm.generate([PROMPT], SamplingParams(max_tokens=6, ignore_eos=True, seed=0, exit_trace=[3, 1, 2] * 2))

    exact = TrainableModel.from_pretrained(tmp_path, device=llm.engine.device, engine_dtype="float32")
    plain = TrainableModel.from_pretrained(tmp_path, dtype=torch.float64)
    found, wanted = (model([output.continuation()], per_loop=True) for model in (exact, plain))
    tolerance = 0 if device == "cuda" else 1e-4
    assert found.logprobs[0].tolist() == pytest.approx(output.outputs[0].token_logprobs, rel=0, abs=tolerance)
    torch.testing.assert_close(found.loop_logprobs.cpu().double(), wanted.loop_logprobs, rtol=0, atol=1e-4)
    for scores in (found, wanted):
        scores.logprobs.sum().backward()
    for name, weight in plain.named_parameters():
        gradient = exact.get_parameter(name).grad.cpu().double()
        assert (gradient - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


def changed(index, **fields):
    return lambda spec: replace(
        spec, stages=[replace(stage, **fields) if at == index else stage for at, stage in enumerate(spec.stages)]
    )


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (changed(0, output=ToState()), "needs input=Carried.. and output=ToFirstStates"),
        (changed(0, input=Added()), "needs input=Carried.. and output=ToFirstStates"),
        (changed(1, output=ToState), "a stage's output must be"),
        (changed(1, input=Added), "a stage's input must be"),
        (changed(1, blocks=[]), "shape.num_layers is 2, but its stages have 0"),
        (changed(1, output=ToFirstStates()), "the last core stage needs"),
        (changed(2, output=ToState(0.5)), "a coda needs"),
        (changed(2, phase=Phase.CORE), "one coda after them"),
        (lambda spec: changed(2, blocks=spec.stages[0].blocks)(spec), "share a record"),
        (lambda spec: replace(spec, exit_rule=ExitRule.GATE), "has no gate"),
    ],
)
def test_a_mistake_in_the_stages_is_refused(mistake, cause):
    spec = Halfway(CONFIG).build(WeightMap(on_meta, torch.float32))
    with pytest.raises((ValueError, TypeError), match=cause):
        mistake(spec)


def test_a_later_stage_cannot_read_the_embedding_again():
    spec = models.model_from_config(CONFIGS["hrm_text"]).build(WeightMap(on_meta, torch.float32))
    with pytest.raises(ValueError, match="only the first stage"):
        changed(1, input=Carried())(spec)


def test_a_weight_that_would_never_be_loaded_or_used_is_refused():
    model, weights = Halfway(CONFIG), WeightMap(on_meta, torch.float32)
    model.build(weights)
    with pytest.raises(ValueError, match="declared twice"):
        model.build(weights)
    model.norms_each_loop = True
    with pytest.raises(ValueError, match=r"no stage ends with model\.norm"):
        model.build(WeightMap(on_meta, torch.float32))
