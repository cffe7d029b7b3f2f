import itertools

import pytest
import torch

STEPS, GROUP, TEMPERATURE = 3, 4, 0.7


def odd_share(completion_ids, **_):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


@pytest.mark.parametrize("chat", [False, True], ids=["text", "chat"])
def test_grpo_trainer_takes_steps_on_loopserves_rollouts(example, make_llm, tiny_llama, tmp_path, monkeypatch, chat):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    llm = make_llm(tiny_llama, logprobs_mode="processed")
    rollout = example("trl_rollout").LoopserveRollout(llm)
    versions, weights = [], []

    def checked_rollout(prompts, trainer):
        assert llm.engine.is_suspended
        result = rollout(prompts, trainer)
        assert llm.engine.is_suspended
        versions.append(llm.engine.stats().weight_version)
        weights.append(trainer.model.get_parameter("model.layers.0.self_attn.q_proj.weight").detach().clone())

        assert len({tuple(ids) for ids in result["completion_ids"]}) == len(prompts) == 2 * GROUP
        assert {bytes(ids) for ids in result["prompt_ids"]} == {b"1+2=", b"30-4="}
        for prompt, completion, logprobs in zip(*result.values(), strict=True):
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
        args=trl.GRPOConfig(
            output_dir=str(tmp_path),
            max_steps=STEPS,
            per_device_train_batch_size=2 * GROUP,
            num_generations=GROUP,
            max_completion_length=8,
            temperature=TEMPERATURE,
            learning_rate=1e-2,
            use_cpu=True,
            bf16=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        ),
    ).train()

    assert versions == [1, 2, 3]
    assert all((after - before).abs().max() > 1e-3 for before, after in itertools.pairwise(weights))


def test_raw_log_probabilities_are_refused(example, make_llm, tiny_llama):
    with pytest.raises(ValueError, match='logprobs_mode="processed"'):
        example("trl_rollout").LoopserveRollout(make_llm(tiny_llama))
