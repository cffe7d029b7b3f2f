"""What decides the result of a GRPO run, so that a checkpoint is resumed only by the run that wrote it."""

import json
from collections.abc import Sized
from typing import Any, cast

from loopserve.training.resuming import digest

_ARGUMENTS = (
    *("seed", "data_seed", "shuffle_dataset", "world_size", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "steps_per_generation", "num_iterations", "num_generations"),
    *("max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("loss_type", "beta", "epsilon", "epsilon_high", "delta", "importance_sampling_level", "use_bias_correction_kl"),
    *("sapo_temperature_neg", "sapo_temperature_pos", "vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos"),
    *("vespo_lambda_neg", "reward_weights", "multi_objective_aggregation", "scale_rewards", "top_entropy_quantile"),
    *("mask_truncated_completions", "off_policy_mask_threshold", "max_grad_norm", "optim"),
    *("chat_template_kwargs", "sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    # The saved optimizer and scheduler would put these back.
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim_args"),
)
_ADAPTER_SETTINGS = "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"


def describe_run(trainer: Any, base: str) -> dict[str, Any]:
    """The run's settings as JSON values. `base` is the digest of the weights before the training.

    The length of the run and the shape of its schedule are left out, as are logging and saving, since those may change.
    """
    args, adapter = trainer.args, getattr(trainer.model, "peft_config", {}).get("default")
    run = {name: getattr(args, name, None) for name in _ARGUMENTS} | trainer.rollout_func.settings
    run |= {f"the adapter's {name}": getattr(adapter, name, None) for name in _ADAPTER_SETTINGS}
    # A checkpoint of whole weights replaces those of the base, unless they stay as the reference.
    needs_base = adapter is not None or (args.beta != 0 and not args.sync_ref_model)
    run |= {
        "the base's weights": base if needs_base else None,
        "the trained parameters": digest([name for name, x in trainer.model.named_parameters() if x.requires_grad]),
        "the chat template": digest(trainer.processing_class.chat_template),
        "the vocabulary": digest(sorted(trainer.processing_class.get_vocab().items())),
        "reward_funcs": trainer.reward_func_names,
    }
    if isinstance(data := trainer.train_dataset, Sized):  # a stream may never end
        run["train_dataset"] = digest([digest(rows) for rows in cast(Any, data).with_format(None).iter(1000)])
    return dict(json.loads(json.dumps(run, default=repr)))
