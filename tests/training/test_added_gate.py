"""`add_gate`, and other parameters that a model's checkpoint does not have."""

import math

import pytest
import torch
from safetensors.torch import load_file

from loopserve import CheckpointError, ConfigError, SamplingParams
from loopserve.models.defaults import save_defaults
from loopserve.training import TrainableModel
from tests.checkpoints import edit_tensors
from tests.driving import assert_same
from tests.training.rollouts import columns
from tests.training.test_model import device
from tests.training.test_round_trips import ROLLOUT, adapted, peft
from tests.training.test_sampling import ENGINE, assert_as_drawn

device = device
LOOPS = {"llama": {"loop_layers": (0, 1), "num_loops": 3, "loop_step": 0.5}}
PARAMS = SamplingParams(seed=0, max_tokens=16, ignore_eos=True, exit_threshold=0.5)


@torch.no_grad()
def scatter_exits(model):
    """Stands for training: the gate's logits get a spread of 2 around 0."""
    gate, prompt = model.model.early_exit_gate, [list(range(40, 60))]
    gate.weight.copy_(torch.randn(gate.weight.shape, generator=torch.Generator().manual_seed(0)))
    logits = model([[1]], prompt, [[2] * 20], per_loop=True).gate_logits[0, 1:, 0] - gate.bias
    gate.weight.mul_(2 / logits.std())
    gate.bias.copy_(-2 * logits.mean() / logits.std())


@pytest.mark.parametrize("family", ["llama", "huginn", "nanbeige", "dory"])
def test_a_new_gate_changes_no_score_and_gets_a_gradient(family, model):
    plain, gated = (
        TrainableModel.from_pretrained(model, add_gate=each, **LOOPS.get(family, {})) for each in (False, True)
    )
    scores = gated(*ROLLOUT, per_loop=True)
    assert torch.equal(scores.logprobs, plain(*ROLLOUT).logprobs)
    assert scores.gate_logits.flatten().tolist() == pytest.approx([-math.log(gated._shape.num_loops)] * 3)
    scores.gate_logits.sum().backward()
    assert all(weight.grad.any() for weight in gated.model.early_exit_gate.parameters())


def test_the_engine_exits_by_the_gate_that_the_trainer_has(make_llm, device, tiny_llama):
    model = TrainableModel.from_pretrained(tiny_llama, device=device, add_gate=True, **LOOPS["llama"])
    scatter_exits(model)
    llm = make_llm(tiny_llama, device, hf_overrides={"add_gate": True}, **LOOPS["llama"], **ENGINE)
    llm.engine.update_weights(model)
    outputs = llm.generate([[1, 2, 3]], PARAMS)
    assert_as_drawn(scores := model(outputs, per_loop=True), columns(outputs)[3])
    has_left = (1 - scores.gate_logits[0, 1:].sigmoid()).cumprod(1) <= 0.5
    depths = outputs[0].outputs[0].exit_depths[1:]
    assert depths == (1 + (~has_left[:, :2]).sum(1)).tolist() and len(set(depths)) > 1
    (scores.loop_logprobs.sum() + scores.gate_logits.sum()).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_a_gate_leaves_and_returns_with_the_range_and_saved_defaults_do_not_follow(make_llm, tiny_llama, tmp_path):
    model = TrainableModel.from_pretrained(tiny_llama, add_gate=True, **LOOPS["llama"])
    model.save_pretrained(tmp_path, max_loops=2)
    engine = make_llm(tmp_path).engine
    assert engine.num_loops == 2
    engine.change_loops(dict.fromkeys(LOOPS["llama"]))
    assert (engine.num_loops, engine.worker.spec.gate, engine.worker.hf_config["add_gate"]) == (1, None, False)
    engine.change_loops(LOOPS["llama"] | {"loop_layers": [0, 1]})
    assert engine.num_loops == 3 and "gate" in engine.info.exit_rules
    engine.update_weights(model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"modules_to_save": ["early_exit_gate"]}),
        ("huginn", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
def test_a_gate_is_saved_whole_and_in_an_adapter(make_llm, tmp_path, family, model, settings):
    loops = LOOPS.get(family, {})
    base = TrainableModel.from_pretrained(model, dtype="bfloat16", engine_dtype="float32", add_gate=True, **loops)
    trained = adapted(base.float() if family == "huginn" else base, **settings)
    learning = {weight.dtype for name, weight in trained.named_parameters() if weight.requires_grad and "bias" in name}
    assert learning == {torch.float32}
    scatter_exits(base)
    base.save_pretrained(whole := tmp_path / "whole")
    trained.save_pretrained(adapter := tmp_path / "adapter")
    gates = [TrainableModel.from_pretrained(each).model.early_exit_gate.state_dict() for each in (whole, adapter)]
    torch.testing.assert_close(*gates, atol=0, rtol=0)

    llm = make_llm(adapter)
    assert (llm.engine.info.exit_rule, llm.engine.info.exit_threshold) == ("gate", 1)
    llm.engine.update_weights(adapter)
    assert_same(llm.generate([[1, 2, 3]], PARAMS)[0], make_llm(adapter).generate([[1, 2, 3]], PARAMS)[0])
    (wanted,) = make_llm(whole).generate([[1, 2, 3]], PARAMS)
    assert len(set(wanted.outputs[0].exit_depths[1:])) > 1
    gateless = make_llm(model, **loops).engine
    for source in (whole, trained):
        llm.engine.suspend("recompute", weights="discard")
        llm.engine.update_weights(source)
        llm.engine.resume()
        assert_same(llm.generate([[1, 2, 3]], PARAMS)[0], wanted)
    for source in (whole, adapter, trained):
        with pytest.raises(CheckpointError, match="add_gate=True instead of None"):
            gateless.update_weights(source)


def test_a_gate_is_never_replaced_or_made_up(tiny_llama, tmp_path):
    own = TrainableModel.from_pretrained(add_gate=True)
    assert own.checkpoint_config == (demo := TrainableModel.from_pretrained()).checkpoint_config
    assert own.weights_digest() == demo.weights_digest()
    model = TrainableModel.from_pretrained(tiny_llama, add_gate=True, **LOOPS["llama"])
    scatter_exits(model)
    model.save_pretrained(tmp_path)
    assert TrainableModel.from_pretrained(tmp_path, add_gate=True).weights_digest() == model.weights_digest()
    edit_tensors(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if "exit_gate" not in name})
    with pytest.raises(CheckpointError, match=r"lacks model\.early_exit_gate\.bias"):
        TrainableModel.from_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="add_gate needs a model that loops"):
        TrainableModel.from_pretrained(tiny_llama, add_gate=True)
    with pytest.raises(ConfigError, match="add_gate must be"):
        TrainableModel.from_pretrained(add_gate="yes")


@pytest.mark.parametrize("rule", [None, "kl"])
def test_a_new_gate_does_not_inherit_the_threshold_of_another_rule(make_llm, checkpoints, tmp_path, rule):
    base, whole, adapter = (tmp_path / name for name in ("base", "whole", "adapter"))
    TrainableModel.from_pretrained(checkpoints("huginn")).save_pretrained(
        base, exit_rule=rule, exit_threshold=0.03, max_loops=2
    )
    (model := TrainableModel.from_pretrained(base, add_gate=True)).save_pretrained(whole)
    adapted(model, target_modules=["Wqkv"]).save_pretrained(adapter)
    for llm in (make_llm(base, hf_overrides={"add_gate": True}), make_llm(whole), make_llm(adapter)):
        assert (llm.engine.info.exit_rule, llm.engine.info.exit_threshold, llm.engine.num_loops) == ("gate", 1, 2)
    for folder in (whole, adapter):
        save_defaults(folder, None, 0.5, None)
        defaults = make_llm(folder, hf_overrides={"add_gate": True}).engine.info.loop_defaults
        assert str(defaults) == "max_loops 2, exit_rule gate, exit_threshold 0.5"


def test_a_subclasss_own_tensors_start_as_it_sets_them_and_load_as_it_saved_them(tmp_path, caplog):
    class Critic(TrainableModel):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            self.value_head, self.scale = torch.nn.Linear(128, 1), torch.nn.Parameter(torch.full((3,), 7.0))
            torch.nn.init.zeros_(self.value_head.weight)
            self.register_buffer("mean", torch.full((3,), 5.0), persistent=False)
            self.copied = torch.nn.Parameter(self.model.norm.weight.clone())

    model = Critic.from_pretrained()
    assert not model.value_head.weight.any() and (model.scale.tolist(), model.mean.tolist()) == ([7] * 3, [5] * 3)
    assert not model.copied.any() and "start as zeros: copied" in caplog.text
    assert torch.equal(model(*ROLLOUT).logprobs, TrainableModel.from_pretrained()(*ROLLOUT).logprobs)

    with torch.no_grad():
        for weight in (model.value_head.weight, model.scale, model.copied):
            weight.add_(1)
    model.save_pretrained(tmp_path)
    caplog.clear()
    torch.testing.assert_close(Critic.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not caplog.text
    TrainableModel.from_pretrained(tmp_path)
    assert "not loaded: copied, scale, value_head.bias" in caplog.text


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"], ids=str)
def test_an_adapter_keeps_a_subclasss_value_head(make_llm, tmp_path, caplog, targets):
    class WithValues(TrainableModel):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            self.value_head = torch.nn.Linear(128, 1)

    model = adapted(base := WithValues.from_pretrained(), target_modules=targets)
    assert 0 < base.value_head.weight.abs().max() <= 128**-0.5
    model.save_pretrained(tmp_path)
    assert any("value_head" in name and "bias" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    again = peft.PeftModel.from_pretrained(WithValues.from_pretrained(), tmp_path)
    assert torch.equal(again.value_head(torch.ones(128)), model.value_head(torch.ones(128)))
    outputs = make_llm(tmp_path).generate([[1, 2, 3]], PARAMS)
    assert "not loaded: value_head.bias, value_head.weight" in caplog.text
    assert_as_drawn(model(outputs), columns(outputs)[3])
