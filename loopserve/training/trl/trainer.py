"""`GRPOTrainer`, scoring each completion at the depths that it was drawn at."""

import copy
import os
import shutil
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.callbacks import SyncRefModelCallback

from loopserve.checkpoint import locate, read_config
from loopserve.checkpoint.layout import LOOP_OPTIONS, file_names, is_adapter
from loopserve.engine import Engine
from loopserve.errors import ConfigError
from loopserve.models.comparison import config_difference
from loopserve.models.looped_range import loop_options
from loopserve.settings.checks import Checker
from loopserve.system.jsonfile import read_json
from loopserve.training import TrainableModel
from loopserve.training.resuming import read_state, refuse_other_run, write_state
from loopserve.training.saving import staged
from loopserve.training.trl.policy import Policy
from loopserve.training.trl.resume import describe_run
from loopserve.training.trl.rollout import LoopserveRollout
from loopserve.training.trl.state import SafetensorsTrainer

_NO_GRADIENT = "the entropy has no gradient"
_ENGINE_KERNELS = "the model runs the engine's kernels"
_WHOLE_WEIGHTS = "every process needs whole weights"
_LATER_TURNS = "TRL would generate the later turns itself. Override LoopserveRollout.generate instead"
_REFUSED = {
    "use_vllm": "loopserve draws the rollouts",
    "neftune_noise_alpha": _ENGINE_KERNELS,
    "entropy_coef": _NO_GRADIENT,
    "use_adaptive_entropy": _NO_GRADIENT,
    "cast_lm_head_to_fp32": _ENGINE_KERNELS,
    "use_liger_kernel": _ENGINE_KERNELS,
    "quantization_config": _WHOLE_WEIGHTS,
    "fsdp": _WHOLE_WEIGHTS,
    "deepspeed": _WHOLE_WEIGHTS,
    "tools": _LATER_TURNS,
    "environment_factory": _LATER_TURNS,
}
_MODEL_OPTIONS = "dtype", "revision", "hf_overrides", "engine_dtype", "seed", "loop_limit", *LOOP_OPTIONS
_WITHOUT_EFFECT_ON_RESULTS = "attn_implementation", "use_cache", "trust_remote_code", "low_cpu_mem_usage"

_check = Checker(ConfigError)


class LoopedGRPOTrainer(GRPOTrainer, SafetensorsTrainer):  # type: ignore[misc]
    """Takes `GRPOTrainer`'s arguments. `model` is a `TrainableModel`, or the checkpoint to load one from."""

    reads_outputs = True
    """Asks the rollout for the engine's outputs, and which were cut off. TRL takes any without a final EOS for that."""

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
        self._policy_config, self._base = policy.checkpoint_config, policy.trainable.weights_digest()
        path = (folder := llm.engine.info.tokenizer_folder) and folder / "tokenizer.json"
        self._tokenizer_json = path.read_bytes() if path and path.is_file() else None
        self._truncated: list[bool] | None = None
        self._depths: list[list[int]] = []
        """The exit depths of the samples that are being scored. TRL's scoring method has no argument for them."""
        self._outputs: list[Any] | None = None
        """Their outputs from the engine, if the rollout gives them."""

        # With an adapter, the reference is the model without it. Otherwise TRL would load one through transformers.
        needs_reference = args.beta != 0 and options.get("peft_config") is None
        reference = copy.deepcopy(policy).requires_grad_(False) if needs_reference else None
        changes: dict[str, Any] = {"beta": 0.0, "sync_ref_model": False} if reference else {}
        with patch.multiple(args, model_init_kwargs=_reward_model_options(reward_funcs, args), **changes):
            super().__init__(policy, reward_funcs, args, rollout_func=rollout_func, **options)
        rollout_func.check(self)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:  # `accelerate launch` can set these too
            raise ConfigError(f"FSDP and DeepSpeed are not supported: {_WHOLE_WEIGHTS}")
        if reference is not None:
            self.beta, self.ref_model = args.beta, reference.to(self.accelerator.device)
            if args.sync_ref_model:
                self.add_callback(SyncRefModelCallback(ref_model=self.ref_model, accelerator=self.accelerator))

    def train(self, *arguments: Any, **options: Any) -> Any:
        self._run = describe_run(self, self._base)
        return super().train(*arguments, **options)

    def _generate(self, prompts: list[Any]) -> Any:
        result = super()._generate(prompts)
        extra_fields = result[6]
        if "exit_depths" not in extra_fields:
            raise ConfigError("the rollout must return exit_depths, with a depth for each of its completion_ids")
        self._depths, self._truncated = extra_fields["exit_depths"], extra_fields.pop("truncated", None)
        self._outputs = extra_fields.pop("outputs", None)
        self._log_loops()
        if self._truncated is None:
            ends = *self.eos_token_ids, self.processing_class.pad_token_id
            self._truncated = [ids[-1] not in ends for ids in result[1]]
        self._log_truncated([sum(mask) for mask in result[2]] if result[2] else [len(ids) for ids in result[1]])
        return result

    def _log_loops(self) -> None:
        """A turn's first token comes from a prompt position, which runs every loop, so it does not count."""
        loops = [depth for depths in self._depths for before, depth in pairwise(depths) if before and depth]
        sums = torch.tensor([[sum(loops), len(loops)]], device=self.accelerator.device)
        total, count = self.accelerator.gather(sums).sum(0).tolist()
        if count:
            self._metrics["train" if self.model.training else "eval"]["completions/mean_loops"].append(total / count)

    def _log_truncated(self, lengths: list[int]) -> None:
        """Replaces the figures that TRL has just logged for this batch."""
        counts, truncated = (
            self.accelerator.gather(torch.tensor(each, device=self.accelerator.device))
            for each in (lengths, self._truncated)
        )
        ended = counts[~truncated].float() if not truncated.all() else torch.zeros(1)
        metrics = self._metrics["train" if self.model.training else "eval"]
        metrics["completions/clipped_ratio"][-1] = truncated.float().mean().item()
        for name in ("mean", "min", "max"):
            metrics[f"completions/{name}_terminated_length"][-1] = getattr(ended, name)().item()

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """TRL shuffles and splits every entry of the batch alike, so the depths stay with their samples."""
        with patch.multiple(self, mask_truncated_completions=False):
            batch = super()._generate_and_score_completions(inputs)
        if self.mask_truncated_completions:
            ended = ~torch.tensor(self._truncated, device=self.accelerator.device)
            mask = batch["completion_mask"] = batch["completion_mask"] * ended[:, None]
            batch["num_items_in_batch"] = self.accelerator.gather((mask * batch.get("tool_mask", 1)).sum()).sum()
        return batch | {"exit_depths": self._depths} | ({"outputs": self._outputs} if self._outputs else {})

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            return
        with staged(folder := Path(output_dir or self.args.output_dir)) as staging:
            if (card := folder / "README.md").exists():  # PEFT adds to the model card that it finds
                shutil.copy(card, staging)
            super()._save(str(staging), state_dict)
            # transformers rebuilds some tokenizers with other rules than those that the rollouts were encoded by.
            if (tokenizer := self._tokenizer_json) is not None:
                (staging / "tokenizer.json").write_bytes(tokenizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            write_state(output_dir, "run", {"config": self._policy_config, "run": self._run})
            if self.args.sync_ref_model:
                write_state(output_dir, "reference", dict(self.ref_model.state_dict()))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(checkpoint := resume_from_checkpoint)
        if is_adapter(file_names(folder)) != hasattr(self.model, "peft_config"):
            raise ConfigError(f"cannot resume {folder}: one of that run and this one has a peft_config")
        saved = read_state(checkpoint, "run") or {}
        refuse_other_run(checkpoint, saved.get("run", {}), self._run)
        config = saved.get("config") or read_json(folder / "config.json", optional=True)
        if config and (difference := config_difference(self._policy_config, config)):
            raise ConfigError(f"cannot resume {folder} with another model, which has {difference}")
        super()._load_from_checkpoint(checkpoint, model)
        if self.args.sync_ref_model and (reference := read_state(checkpoint, "reference")) is not None:
            self.ref_model.load_state_dict(reference)

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        self._depths, self._outputs = inputs["exit_depths"], inputs.get("outputs")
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
            if self._outputs:
                rollouts, params = [self._outputs[start : start + size]], None
            else:
                rollouts = [list(column) for column in zip(*samples[start : start + size], strict=True)]
                params = self.rollout_func.params_for_tokens(self)
            scores, entropy = model(rollouts=rollouts, sampling_params=params, entropy=compute_entropy)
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
        options |= {"revision": config.revision if model == config.model else None} | _model_options(args)
        if loops := loop_options(engine.worker.hf_config):  # a checkpoint without loops gets the engine's
            stated = read_config(locate(model, revision=options["revision"], weights=False))
            options = options if loop_options(stated) else loops | options
        model = TrainableModel.from_pretrained(model, device=args.device, **options)
    elif _model_options(args):
        raise ConfigError("model_init_kwargs applies to a checkpoint's name, and this model is loaded already")
    if not isinstance(model, TrainableModel):
        raise ConfigError(
            f"model must be a TrainableModel or the name of a checkpoint, got a {type(model).__name__}. "
            "For LoRA, pass peft_config. A transformers model goes to TRL's own GRPOTrainer."
        )
    if engine.worker.spec.has_random_state and model.seed != (seed := engine.config.seed or 0):
        raise ConfigError(f"the model's first states come from seed={model.seed}, and the engine's from seed={seed}")
    return Policy(model, tokenizer, engine.info.eos)


def _model_options(args: Any) -> dict[str, Any]:
    """`model_init_kwargs`, as arguments of `TrainableModel.from_pretrained`."""
    stated = (args.model_init_kwargs or {}).items()
    given = {name: value for name, value in stated if value is not None and name not in _WITHOUT_EFFECT_ON_RESULTS}
    if "torch_dtype" in given:  # transformers' other name for it
        given.setdefault("dtype", given.pop("torch_dtype"))
    for name in given:
        _check.choice("each key of model_init_kwargs", name, _MODEL_OPTIONS)
    return given


def _reward_model_options(reward_funcs: Any, args: Any) -> dict[str, Any] | None:
    """TRL loads a reward model that is given by name with `model_init_kwargs` too."""
    rewards = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
    by_name = any(isinstance(each, str) for each in rewards)
    return {"dtype": dtype} if by_name and (dtype := _model_options(args).get("dtype")) else None
