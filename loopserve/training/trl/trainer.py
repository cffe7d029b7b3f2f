"""`GRPOTrainer`, scoring each completion at the depths that it was drawn at."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.callbacks import SyncRefModelCallback

from loopserve.checkpoint import base_folder
from loopserve.checks import Checker
from loopserve.engine import Engine
from loopserve.errors import ConfigError
from loopserve.training import TrainableModel
from loopserve.training.trl.policy import Policy
from loopserve.training.trl.rollout import LoopserveRollout
from loopserve.training.trl.state import SafetensorsTrainer

_NO_GRADIENT = "the entropy has no gradient"
_OWN_KERNELS = "the model runs the engine's kernels"
_WHOLE_WEIGHTS = "every process needs whole weights"
_OWN_TURNS = "TRL would generate the later turns itself. Override LoopserveRollout.generate instead"
_REFUSED = {
    "use_vllm": "loopserve draws the rollouts",
    "entropy_coef": _NO_GRADIENT,
    "use_adaptive_entropy": _NO_GRADIENT,
    "cast_lm_head_to_fp32": _OWN_KERNELS,
    "use_liger_kernel": _OWN_KERNELS,
    "quantization_config": _WHOLE_WEIGHTS,
    "fsdp": _WHOLE_WEIGHTS,
    "deepspeed": _WHOLE_WEIGHTS,
    "tools": _OWN_TURNS,
    "environment_factory": _OWN_TURNS,
}

_check = Checker(ConfigError)


class LoopedGRPOTrainer(GRPOTrainer, SafetensorsTrainer):  # type: ignore[misc]
    """Takes `GRPOTrainer`'s arguments. `model` is a `TrainableModel`, or the checkpoint to load one from."""

    def __init__(
        self,
        model: TrainableModel | str | os.PathLike[str],
        reward_funcs: Any = None,
        args: Any = None,
        *,
        rollout_func: LoopserveRollout,
        **options: Any,
    ) -> None:
        if not isinstance(rollout_func, LoopserveRollout):
            raise _check.refuse("rollout_func", "a LoopserveRollout", rollout_func)
        args, llm = args or GRPOConfig(), rollout_func.llm
        for name, reason in _REFUSED.items():
            if getattr(args, name, None) or options.get(name):
                raise ConfigError(f"{name} is not supported: {reason}")
        args.gradient_checkpointing = args.activation_checkpointing = False  # the model always recomputes
        if options.get("processing_class") is None:
            options["processing_class"] = llm.get_tokenizer()
        policy = _as_policy(model, llm.engine, options["processing_class"], args)
        if (
            options.get("peft_config")
            and os.path.isdir(base := policy.name_or_path)
            and base_folder(Path(base)) != Path(base)
        ):
            raise ConfigError(f"{base} is an adapter, and cannot be the base of another. Save it merged first")
        self._depths: list[list[int]] = []
        """Those of the samples that are being scored. TRL's scoring method has no argument for them."""

        # With an adapter, the reference is the model without it. Otherwise TRL would load one through transformers.
        own_reference = args.beta != 0 and options.get("peft_config") is None
        reference = copy.deepcopy(policy).requires_grad_(False) if own_reference else None
        with _changed(args, model_init_kwargs=None, **({"beta": 0.0, "sync_ref_model": False} if reference else {})):
            super().__init__(policy, reward_funcs, args, rollout_func=rollout_func, **options)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:  # `accelerate launch` can set these too
            raise ConfigError(f"FSDP and DeepSpeed are not supported: {_WHOLE_WEIGHTS}")
        if reference is not None:
            self.beta, self.ref_model = args.beta, reference.to(self.accelerator.device)
            if args.sync_ref_model:
                self.add_callback(SyncRefModelCallback(ref_model=self.ref_model, accelerator=self.accelerator))

    def _generate(self, prompts: list[Any]) -> Any:
        result = super()._generate(prompts)
        extra_fields = result[6]
        if "exit_depths" not in extra_fields:
            raise ConfigError("the rollout must return exit_depths, with a depth for each of its completion_ids")
        self._depths = extra_fields["exit_depths"]
        return result

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """TRL shuffles and splits every entry of the batch alike, so the depths stay with their samples."""
        return super()._generate_and_score_completions(inputs) | {"exit_depths": self._depths}

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        self._depths = inputs["exit_depths"]
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **_: object,
    ) -> tuple[Tensor, Tensor | None, None]:
        """Each row is a prompt, padded on the left, and then `logits_to_keep` places for its completion."""
        samples, split = [], input_ids.shape[1] - logits_to_keep
        for ids, mask, depths in zip(input_ids.tolist(), attention_mask.tolist(), self._depths, strict=True):
            # A completion that TRL has masked out keeps one token, so that every batch has a gradient.
            length = max(sum(mask[split:]), 1)
            samples.append((ids[split - sum(mask[:split]) : split], ids[split : split + length], depths[:length]))
        size, logprobs, entropies = batch_size or len(samples), [], []
        for start in range(0, len(samples), size):
            rollouts = [list(column) for column in zip(*samples[start : start + size], strict=True)]
            scores, entropy = model(rollouts=rollouts, temperature=self.temperature, entropy=compute_entropy)
            padding = 0, logits_to_keep - scores.shape[1]
            logprobs.append(F.pad(scores, padding))
            if compute_entropy:
                entropies.append(F.pad(entropy, padding))
        return torch.cat(logprobs), torch.cat(entropies) if compute_entropy else None, None


def _as_policy(model: object, engine: Engine, tokenizer: Any, args: Any) -> Policy:
    if isinstance(model, str | os.PathLike):
        config = engine.config
        options: dict[str, Any] = {
            "engine_dtype": engine.dtype,
            "seed": config.seed,
            "loop_limit": config.loop_limit,
            "hf_overrides": config.hf_overrides,
        }
        options |= {"revision": config.revision if model == config.model else None} | (args.model_init_kwargs or {})
        model = TrainableModel.from_pretrained(model, device=args.device, **options)
    if not isinstance(model, TrainableModel):
        raise ConfigError(
            f"model must be a TrainableModel or the name of a checkpoint, got a {type(model).__name__}. "
            "For LoRA, pass peft_config. A transformers model goes to TRL's own GRPOTrainer."
        )
    return Policy(model, tokenizer, engine.info.eos)


@contextmanager
def _changed(args: object, **values: object) -> Iterator[None]:
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)
