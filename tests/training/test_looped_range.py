"""Adapters and trainers on a looped range of a plain model."""

import json

import pytest
import torch

from loopserve import CheckpointError, ConfigError, SamplingParams
from loopserve.checkpoint.adapters import merged_weights
from loopserve.training import TrainableModel
from tests.checkpoint import test_hub
from tests.checkpoint.fake_hub import REPO
from tests.checkpoints import write_tiny_llama
from tests.driving import assert_same
from tests.training.test_round_trips import adapted, contents, peft
from tests.training.test_trl import SUMS, LoopedGRPOTrainer, LoopserveRollout, config, lora, odd_share, quiet, trl

hub, quiet = test_hub.hub, quiet
LOOPS = {"loop_layers": (1, 2), "num_loops": 3, "loop_step": 0.5}
ROLLOUT = [[49, 50, 43, 51]], [[52, 54, 55]], [[3, 2, 3]]


@pytest.fixture
def plain(tmp_path):
    return write_tiny_llama(tmp_path / "plain")


def output_of(llm):
    return llm.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))[0]


def test_an_adapter_loads_with_its_loops(hub, make_llm, plain, tmp_path):
    model = adapted(TrainableModel.from_pretrained(plain, **LOOPS))
    model.save_pretrained(folder := tmp_path / "adapter")
    assert sorted(contents(folder)) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    hub.publish(contents(folder))
    (llm := make_llm(plain, **LOOPS)).engine.update_weights(model)
    for name in (folder, REPO):
        assert_same(output_of(make_llm(name)), output_of(llm))
        assert torch.equal(TrainableModel.from_pretrained(name)(*ROLLOUT).logprobs, model(*ROLLOUT).logprobs)
    assert make_llm(folder, num_loops=5).engine.num_loops == 5

    again = peft.get_peft_model(TrainableModel.from_pretrained(plain, **LOOPS), model.peft_config["default"])
    again.load_adapter(folder, "default", is_trainable=True)
    assert torch.equal(again(*ROLLOUT).logprobs, model(*ROLLOUT).logprobs)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LOOPED_LORA", "base_model_name_or_path": str(plain)})
    )
    with pytest.raises(CheckpointError, match="is damaged: it needs loop_layers"):
        make_llm(folder)


def test_other_engines_refuse_the_adapter(plain, tmp_path):
    from transformers import AutoModelForCausalLM

    settings = peft.LoraConfig(target_modules=["q_proj"], task_type=None)
    model = peft.get_peft_model(TrainableModel.from_pretrained(plain, loop_layers=(0, 1)), settings)
    model.save_pretrained(folder := tmp_path / "adapter")
    for load in (
        lambda: AutoModelForCausalLM.from_pretrained(folder),
        lambda: peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        lambda: peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(plain), folder),
    ):
        with pytest.raises(KeyError, match="LOOPED_LORA"):
            load()
    saved = json.loads((folder / "adapter_config.json").read_text())
    assert [saved[name] for name in LOOPS] == [[0, 1], 2, 1]
    assert not saved.keys() & {"r", "lora_alpha", "target_modules"}  # vLLM requires all three

    for used in (settings, model.peft_config["default"]):  # either still makes a plain adapter for a plain model
        peft.get_peft_model(TrainableModel.from_pretrained(plain), used).save_pretrained(folder)
        assert peft.PeftConfig.from_pretrained(folder).target_modules == {"q_proj"}


def test_an_update_has_the_engines_loops_or_none(make_llm, plain, tmp_path):
    model = adapted(base := TrainableModel.from_pretrained(plain, **LOOPS))
    model.save_pretrained(adapter := tmp_path / "adapter")
    base.save_pretrained(merged := tmp_path / "merged")
    (once := adapted(TrainableModel.from_pretrained(plain))).load_state_dict(model.state_dict())
    once.save_pretrained(tmp_path / "once")
    for llm in (make_llm(plain, **LOOPS), make_llm(adapter)):
        for source in (adapter, tmp_path / "once"):
            llm.engine.update_weights(plain)
            before = output_of(llm).outputs[0].token_logprobs
            llm.engine.update_weights(source)
            assert output_of(llm).outputs[0].token_logprobs != before
            assert_same(output_of(llm), output_of(make_llm(merged)))
        with pytest.raises(CheckpointError, match="loop_layers=None instead of"):
            llm.engine.update_weights(once)
    for other, cause in (({}, "loop_layers"), (LOOPS | {"loop_step": 1}, "loop_step=0.5 instead of 1")):
        engine = make_llm(plain, **other).engine
        for source in (adapter, merged, model):
            with pytest.raises(CheckpointError, match=cause):
                engine.update_weights(source)
    make_llm(merged, num_loops=4).engine.update_weights(merged)


@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "lora"])
def test_the_trainer_saves_and_resumes_with_its_loops(make_llm, plain, tmp_path, adapter):
    def trainer(loops, **changes):
        args = config(tmp_path, save_strategy="steps", save_steps=1, max_steps=2, max_completion_length=2, **changes)
        rollout = LoopserveRollout(make_llm(plain, logprobs_mode="processed", **loops))
        options = {"rollout_func": rollout, "train_dataset": SUMS, "peft_config": lora(adapter)}
        return LoopedGRPOTrainer(plain, odd_share, args, **options)

    (unbroken := trainer(LOOPS)).train()
    saved = TrainableModel.from_pretrained(tmp_path / "checkpoint-2")
    assert torch.equal(saved(*ROLLOUT).logprobs, unbroken.model.trainable(*ROLLOUT).logprobs)
    (resumed := trainer(LOOPS, model_init_kwargs=LOOPS)).train(first := str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(dict(merged_weights(resumed.model)), dict(merged_weights(unbroken.model)))
    with pytest.raises(ConfigError, match="another model, which has num_loops=2 instead of 3"):
        trainer(LOOPS | {"num_loops": 2}).train(first)
    for loops in ({}, LOOPS):
        with pytest.raises(ConfigError, match="Give both the same loops"):
            trainer(loops, model_init_kwargs=LOOPS | {"loop_step": 1})


def test_a_transformers_model_cannot_score_a_looped_engines_rollouts(make_llm, plain, tmp_path):
    rollout = LoopserveRollout(make_llm(plain, logprobs_mode="processed", **LOOPS))
    with pytest.raises(ConfigError, match="the trainer's model has no loop_layers"):
        trl.GRPOTrainer(str(plain), odd_share, config(tmp_path), SUMS, rollout_func=rollout).train()


def test_the_example_trains_and_resumes_an_adapter(example, make_llm, plain, tmp_path):
    (data := tmp_path / "data.csv").write_text("question,answer\n1+2=,3\n2+2=,4\n")
    flags = f"--model {plain} --data {data} --output {tmp_path} --device cpu --prompts 1 --max-tokens 2 --held-out 0"
    flags += " --lora-rank 2 --loop-layers 1:2 --num-loops 3 --loop-step 0.5"
    example("grpo").main(f"{flags} --steps 1".split())
    with pytest.raises(SystemExit, match="--num-loops: it was 3, and is now 2"):
        example("grpo").main(f"{flags} --steps 2 --resume --num-loops 2".split())
    example("grpo").main(f"{flags} --steps 2 --resume".split())
    assert make_llm(tmp_path / "step-2").engine.num_loops == 3
