import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from loopserve import CheckpointError, ConfigError
from loopserve.checkpoint.adapters import merged_weights
from loopserve.training import TrainableModel
from tests.checkpoints import DEMO, write_tiny_llama

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")

from datasets import Dataset  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from loopserve.training.trl import LoopedGRPOTrainer, LoopserveRollout  # noqa: E402

STEPS, GROUP, TEMPERATURE = 3, 4, 0.7
SUMS = Dataset.from_dict({"prompt": ["968+149=", "7+585-96=", "834-77=", "65+978="]})


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def odd_share(completion_ids, **_):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def config(folder, **changes):
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2 * GROUP,
        "num_generations": GROUP,
        "max_completion_length": 8,
        "temperature": TEMPERATURE,
        "learning_rate": 3e-3,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return trl.GRPOConfig(str(folder), **settings | changes)


def lora(wanted):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if wanted else None


@pytest.mark.parametrize(
    ("chat", "adapter"), [(False, False), (True, False), (False, True)], ids=["text", "chat", "lora"]
)
def test_grpo_trainer_takes_steps_on_loopserves_rollouts(make_llm, tiny_llama, tmp_path, chat, adapter):
    llm = make_llm(tiny_llama, logprobs_mode="processed")
    rollout = LoopserveRollout(llm)
    versions, weights = [], []

    def checked_rollout(prompts, trainer):
        assert llm.engine.is_suspended
        result = rollout(prompts, trainer)
        assert llm.engine.is_suspended
        versions.append(llm.engine.stats().weight_version)
        weights.append(dict(merged_weights(trainer.model))["model.layers.0.self_attn.q_proj.weight"].detach().clone())

        assert len({tuple(ids) for ids in result["completion_ids"]}) == len(prompts) == 2 * GROUP
        assert {bytes(ids) for ids in result["prompt_ids"]} == {b"1+2=", b"30-4="}
        for prompt, completion, logprobs, _ in zip(*result.values(), strict=True):
            with torch.no_grad():
                logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            wanted = (logits / TEMPERATURE).log_softmax(1)[range(len(completion)), completion]
            torch.testing.assert_close(torch.tensor(logprobs), wanted, atol=1e-3, rtol=0)
        return result

    prompts = [[{"role": "user", "content": text}] if chat else text for text in ("1+2=", "30-4=")]
    trl.GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(tiny_llama),
        reward_funcs=odd_share,
        rollout_func=checked_rollout,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        args=config(tmp_path),
        peft_config=lora(adapter),
    ).train()

    assert versions == [1, 2, 3]
    assert all((after - before).abs().max() > 1e-3 for before, after in itertools.pairwise(weights))


class Watched(LoopedGRPOTrainer):
    """Notes for each loss how far the policy, the old policy and the reference are from the engine's numbers."""

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        self.scored = super()._get_per_token_logps_and_entropies(*arguments, **options)
        return self.scored

    def _compute_loss(self, model, inputs):
        loss = super()._compute_loss(model, inputs)
        found = self.scored[0].detach(), inputs["old_per_token_logps"], inputs["ref_per_token_logps"]
        gaps = [(each - inputs["sampling_per_token_logps"]) * inputs["completion_mask"] for each in found]
        self.seen.append([self.state.global_step, *(float(gap.abs().max()) < 1e-3 for gap in gaps)])
        self.depths.update(depth for depths in inputs["exit_depths"] for depth in depths)
        return loss


@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "lora"])
def test_a_looped_model_is_scored_at_its_rollouts_depths_saved_and_resumed(make_llm, monkeypatch, tmp_path, adapter):
    monkeypatch.setattr(torch, "load", lambda path, *_, **__: pytest.fail(f"{path} was unpickled"))
    llm = make_llm(logprobs_mode="processed")

    def trained(**resume):
        settings = {"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": 2, "num_iterations": 2}
        settings |= {"max_steps": 4, "beta": 0.1, "temperature": 1.5, "learning_rate": 1e-3, "bf16": True}
        args = config(tmp_path, save_strategy="steps", save_steps=2, **settings)
        rollout = LoopserveRollout(llm, max_loops=3)
        trainer = Watched("demo", odd_share, args, rollout_func=rollout, train_dataset=SUMS, peft_config=lora(adapter))
        trainer.seen, trainer.depths = [], set()
        trainer.train(**resume)
        return trainer

    trainer = trained()
    # Each rollout serves two updates of two micro-batches. Only the first rollout is the reference's too.
    steps = [[0, True, True, True], [1, False, True, True], [2, True, True, False], [3, False, True, False]]
    assert trainer.seen == [step for step in steps for _ in range(2)]
    assert {2, 3} <= trainer.depths <= {1, 2, 3}

    weights = dict(merged_weights(trainer.model))
    torch.testing.assert_close(
        dict(TrainableModel.from_pretrained(tmp_path / "checkpoint-4").named_parameters()), weights
    )
    resumed = trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.seen == trainer.seen[4:]
    torch.testing.assert_close(dict(merged_weights(resumed.model)), weights)
    assert resumed.lr_scheduler.state_dict() == trainer.lr_scheduler.state_dict()

    for name, cause in (("state/optimizer.safetensors", "is damaged"), ("optimizer.pt", "is a pickle")):
        (tmp_path / "checkpoint-2" / name).write_bytes(b"other")
        with pytest.raises(CheckpointError, match=f"{name} {cause}"):
            resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_a_checkpoint_keeps_a_base_weight_that_is_trained_beside_the_adapter(make_llm, tmp_path):
    llm = make_llm(logprobs_mode="processed")

    def trained(**resume):
        args = config(
            tmp_path, save_strategy="steps", save_steps=1, max_steps=2, max_completion_length=2, temperature=3
        )
        options = {"rollout_func": LoopserveRollout(llm), "train_dataset": SUMS, "peft_config": lora(True)}
        trainer = LoopedGRPOTrainer("demo", odd_share, args, **options)
        norm = trainer.model.get_base_model().model.norm.weight.requires_grad_(True)
        trainer.train(**resume)
        return norm

    norm = trained()
    assert not torch.equal(TrainableModel.from_pretrained().model.norm.weight, norm)
    assert torch.equal(TrainableModel.from_pretrained(tmp_path / "checkpoint-2").model.norm.weight, norm)
    torch.testing.assert_close(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), norm)


def test_a_rollout_may_play_several_turns(make_llm, tmp_path):
    class TwoTurns(LoopserveRollout):
        def generate(self, prompts, settings, trainer):
            firsts = self.llm.generate(prompts, settings)
            seconds = self.llm.generate([each.continuation(list(b"=")) for each in firsts], settings)
            pairs = [(first.outputs[0], second.outputs[0]) for first, second in zip(firsts, seconds, strict=True)]
            depths = [[*first.exit_depths, 0, *second.exit_depths] for first, second in pairs]
            return {
                "prompt_ids": [each.prompt_token_ids for each in firsts],
                "completion_ids": [[*first.token_ids, *b"=", *second.token_ids] for first, second in pairs],
                "logprobs": [[*first.token_logprobs, 0, *second.token_logprobs] for first, second in pairs],
                "exit_depths": depths,
                "env_mask": [[int(depth > 0) for depth in each] for each in depths],
            }

    args = config(tmp_path, max_steps=1, max_completion_length=3, num_iterations=2, beta=0.1)
    rollout = TwoTurns(make_llm(logprobs_mode="processed", loop_limit=5), max_loops=5)
    trainer = Watched("demo", odd_share, args, rollout_func=rollout, train_dataset=SUMS)
    trainer.seen, trainer.depths = [], set()
    trainer.train()
    assert trainer.seen == [[0, True, True, True]] and {0, 3, 4, 5} <= trainer.depths


def test_a_turn_that_is_added_to_the_usual_rollout_is_scored_too(make_llm, tmp_path):
    class GoesOn(LoopserveRollout):
        copies_outputs = False

        def generate(self, prompts, settings, trainer):
            result = super().generate(prompts, settings, trainer)
            seconds = self.llm.generate([each.continuation(list(b"=")) for each in result["outputs"]], settings)
            for at, (second,) in enumerate(output.outputs for output in seconds):
                result["completion_ids"][at] = [*result["completion_ids"][at], *b"=", *second.token_ids]
                result["logprobs"][at] = [*result["logprobs"][at], 0, *second.token_logprobs]
                result["exit_depths"][at] = [*result["exit_depths"][at], 0, *second.exit_depths]
            result["env_mask"] = [[int(depth > 0) for depth in each] for each in result["exit_depths"]]
            return result | ({"outputs": list(result["outputs"])} if self.copies_outputs else {})

    args = config(tmp_path, max_steps=1, max_completion_length=2, num_iterations=2, beta=0.1, temperature=3.0)
    rollout = GoesOn(make_llm(logprobs_mode="processed"))
    trainer = Watched("demo", odd_share, args, rollout_func=rollout, train_dataset=SUMS)
    trainer.seen, trainer.depths = [], set()
    trainer.train()
    assert trainer.seen == [[0, True, True, True]]
    rollout.copies_outputs = True
    with pytest.raises(ConfigError, match="each entry of the rollout's outputs"):
        rollout(["1+2="], trainer)


def test_a_rollout_without_outputs_trains_under_min_tokens_with_a_warning(make_llm, tmp_path):
    class OnlyTokens(LoopserveRollout):
        def generate(self, *arguments):
            return {name: values for name, values in super().generate(*arguments).items() if name != "outputs"}

    args = config(tmp_path, max_steps=1, max_completion_length=2)
    rollout = OnlyTokens(make_llm(logprobs_mode="processed"), min_tokens=2)
    with pytest.warns(UserWarning, match="scored without min_tokens"):
        assert LoopedGRPOTrainer("demo", odd_share, args, rollout_func=rollout, train_dataset=SUMS).train().global_step


@pytest.mark.parametrize("gives_outputs", [True, False])
def test_rollouts_are_scored_under_their_filters_and_their_loops_are_logged(make_llm, tmp_path, gives_outputs):
    class Rollout(LoopserveRollout):
        def generate(self, prompts, settings, trainer):
            self.result = super().generate(prompts, settings, trainer)
            return {name: values for name, values in self.result.items() if gives_outputs or name != "outputs"}

    filters = {"temperature": 4.0, "top_p": 0.8, "top_k": 9, "repetition_penalty": 1.3, "max_completion_length": 4}
    args = config(tmp_path, max_steps=2, num_iterations=2, beta=0.1, logging_steps=1, **filters)
    masks = {"structured_outputs": {"regex": "[0-7]+"}, "min_tokens": 2} if gives_outputs else {}
    rollout = Rollout(make_llm(logprobs_mode="processed"), presence_penalty=1, **masks)
    trainer = Watched("demo", odd_share, args, rollout_func=rollout, train_dataset=SUMS)
    trainer.seen, trainer.depths = [], set()
    assert abs(trainer.train().training_loss) < 100
    assert trainer.seen == [[0, True, True, True], [1, False, True, True]]
    loops = [depth for depths in rollout.result["exit_depths"] for depth in depths[1:]]
    assert trainer.state.log_history[0]["completions/mean_loops"] == pytest.approx(sum(loops) / len(loops))


def test_a_batch_of_masked_completions_and_a_synced_reference(make_llm, tmp_path):
    settings = {"max_completion_length": 2, "mask_truncated_completions": True, "max_steps": 1}
    args = config(tmp_path, beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=1, **settings)
    model, rollout = TrainableModel.from_pretrained("demo"), LoopserveRollout(make_llm(logprobs_mode="processed"))
    before = model.model.norm.weight.detach().clone()
    trainer = LoopedGRPOTrainer(model, odd_share, args, rollout_func=rollout, train_dataset=SUMS)
    trainer.ref_model.model.norm.weight.add_(1)
    assert trainer.train().training_loss == 0
    assert torch.equal(model.model.norm.weight, before) and torch.equal(trainer.ref_model.model.norm.weight, before)


def test_a_sample_that_a_stop_string_ended_is_not_truncated(make_llm, tiny_llama, tmp_path):
    class Masks(LoopedGRPOTrainer):
        def _compute_loss(self, model, inputs):
            self.lengths, self.counted = inputs["completion_mask"].sum(1).tolist(), inputs["num_items_in_batch"]
            return super()._compute_loss(model, inputs)

    # The answers start with "46-" and "1117-", so only the first reaches the stop string within four tokens.
    args = config(tmp_path, max_steps=1, max_completion_length=4, mask_truncated_completions=True, logging_steps=1)
    args.temperature, data = 0.01, Dataset.from_dict({"prompt": ["12+34-5=", "968+149-5="]})
    rollout = LoopserveRollout(make_llm(logprobs_mode="processed"), stop="-")
    (trainer := Masks("demo", odd_share, args, rollout_func=rollout, train_dataset=data)).train()
    assert sorted(trainer.lengths) == [0] * GROUP + [len("46-")] * GROUP and trainer.counted == 3 * GROUP
    log = trainer.state.log_history[0]
    assert (log["completions/clipped_ratio"], log["completions/mean_terminated_length"]) == (0.5, 3)

    rollout = LoopserveRollout(make_llm(tiny_llama, logprobs_mode="processed"), stop="-")
    with pytest.raises(ConfigError, match="mask_truncated_completions would drop"):
        trl.GRPOTrainer(str(tiny_llama), odd_share, args, data, rollout_func=rollout).train()


def test_the_trainers_template_eos_and_dtype_are_used_and_saved(make_llm, tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    rules = json.loads((folder / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')  # it drops the normalizer
    llm, seen = make_llm(folder, logprobs_mode="processed"), set()
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template="{{ messages[0].content }}-5=", eos_token="-")

    def note(completion_ids, **_):
        seen.update(map(bytes, completion_ids))
        return odd_share(completion_ids)

    usual = {"dtype": "bfloat16", "attn_implementation": "sdpa", "trust_remote_code": True}
    args = config(tmp_path, max_steps=1, temperature=0.01, model_init_kwargs=usual)
    chat = [{"role": "user", "content": "12+34"}]
    options = {"processing_class": tokenizer, "train_dataset": Dataset.from_dict({"prompt": [chat] * 2})}
    (trainer := LoopedGRPOTrainer(folder, note, args, rollout_func=LoopserveRollout(llm), **options)).train()
    assert seen == {b"46-"} and next(trainer.model.parameters()).dtype == torch.bfloat16
    trainer.save_model(tmp_path / "saved")
    (output,) = make_llm(tmp_path / "saved").chat([{"role": "user", "content": "A"}])
    assert bytes(output.prompt_token_ids) == b"a-5="


def test_a_resume_restores_a_synced_reference_and_refuses_another_run(make_llm, tmp_path):
    base = write_tiny_llama(tmp_path / "base")
    llm, checkpoint = make_llm(base, logprobs_mode="processed"), tmp_path / "checkpoint-1"
    synced = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}

    def trainer(data=SUMS, rollout=None, adapter=False, **changes):
        args = config(tmp_path, save_strategy="steps", save_steps=1, max_steps=2, max_completion_length=2, **changes)
        options = {"rollout_func": LoopserveRollout(llm, **rollout or {}), "peft_config": lora(adapter)}
        return LoopedGRPOTrainer(base, odd_share, args, train_dataset=data, **options)

    (unbroken := trainer(**synced)).train()
    (resumed := trainer(**synced)).train(str(checkpoint))
    torch.testing.assert_close(resumed.ref_model.state_dict(), unbroken.ref_model.state_dict())
    for changes, cause in (
        (synced | {"temperature": 1.0}, "temperature: it was 0.7, and is now 1.0"),
        (synced | {"learning_rate": 0.5}, "learning_rate"),  # the saved scheduler would replace it
        (synced | {"data": SUMS.select([1, 0, 2, 3])}, "train_dataset"),
        (synced | {"rollout": {"min_tokens": 1}}, "the rollout's settings"),
        ({"adapter": True}, "peft_config"),
    ):
        with pytest.raises(ConfigError, match=cause):
            trainer(**changes).train(str(checkpoint))
    for name in ("run", "reference"):  # the first format of a checkpoint has neither
        (checkpoint / "state" / f"{name}.safetensors").unlink()
    assert trainer(**synced).train(str(checkpoint)).global_step == 2

    with pytest.raises(CheckpointError, match="holds a whole model"):
        trainer(adapter=True).save_model(checkpoint)
    for path in tmp_path.glob("checkpoint-*"):
        shutil.rmtree(path)
    trainer(adapter=True).train()
    write_tiny_llama(base, seed=1)
    with pytest.raises(ConfigError, match="the base's weights"):
        trainer(adapter=True).train(str(checkpoint))


def test_each_process_step_and_call_has_its_own_seeds(make_llm, tmp_path):
    class Seeds(LoopserveRollout):
        def generate(self, prompts, settings, trainer):
            return [each.seed for each in settings]

    llm, args, model = make_llm(logprobs_mode="processed"), config(tmp_path), TrainableModel.from_pretrained("demo")

    def seeds(rollout, process=0, step=0):
        accelerator = SimpleNamespace(process_index=process, unwrap_model=lambda model: model)
        state = SimpleNamespace(global_step=step)
        return rollout(["1+2="] * 2, SimpleNamespace(args=args, model=model, accelerator=accelerator, state=state))

    rollout = Seeds(llm)
    drawn = [seeds(rollout), seeds(rollout), seeds(Seeds(llm), process=1), seeds(Seeds(llm, 1)), seeds(rollout, step=1)]
    assert len({seed for each in drawn for seed in each}) == 10
    assert seeds(Seeds(llm), step=1) == drawn[-1]  # as after a resume


def test_what_cannot_work_is_refused(make_llm, checkpoints, tmp_path):
    with pytest.raises(ValueError, match='logprobs_mode="processed"'):
        LoopserveRollout(make_llm())
    llm = make_llm(logprobs_mode="processed")
    with pytest.raises(ConfigError, match="max_completion_length in GRPOConfig"):
        LoopserveRollout(llm, max_tokens=4)
    model, templated = TrainableModel.from_pretrained(), make_llm(logprobs_mode="processed", chat_template="{{ 1 }}")
    (larger := AutoTokenizer.from_pretrained(DEMO)).add_tokens(["<new>"])
    seeded = make_llm(huginn := checkpoints("huginn"), logprobs_mode="processed", seed=3)
    usual = {"model": "demo", "args": config(tmp_path), "reward_funcs": odd_share, "train_dataset": SUMS}
    for changes, cause in (
        ({"args": config(tmp_path, entropy_coef=0.1)}, "entropy_coef.*no gradient"),
        ({"tools": [len]}, "tools is not supported"),
        ({"args": config(tmp_path, neftune_noise_alpha=5)}, "neftune_noise_alpha"),
        ({"args": config(tmp_path, vllm_structured_outputs_regex="1")}, "structured_outputs instead"),
        ({"args": config(tmp_path, model_init_kwargs={"device_map": "auto"})}, "model_init_kwargs.*device_map"),
        ({"args": config(tmp_path, model_init_kwargs={"dtype": "float16"}), "model": model}, "loaded already"),
        ({"processing_class": larger}, "differ in the token '<new>'"),
        ({"rollout_func": LoopserveRollout(templated), "processing_class": llm.get_tokenizer()}, "chat_template"),
        ({"model": TrainableModel.from_pretrained(huginn), "rollout_func": LoopserveRollout(seeded)}, "from seed=3"),
        ({"rollout_func": print}, "a LoopserveRollout"),
        ({"model": torch.nn.Linear(1, 1)}, "TRL's own GRPOTrainer"),
    ):
        with pytest.raises(ConfigError, match=cause):
            LoopedGRPOTrainer(**usual | {"rollout_func": LoopserveRollout(llm)} | changes)
