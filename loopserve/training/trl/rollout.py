"""The `rollout_func` of TRL's `GRPOTrainer`, on an engine that shares its device with the trainer."""

import random
import warnings
from collections import Counter
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from loopserve.engine.weight_sources import module_config
from loopserve.errors import ConfigError
from loopserve.llm import LLM
from loopserve.models.looped_range import loop_options
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.settings import changed_settings
from loopserve.text.tokenizer_files import read_tokenizer

_SET_BY_THE_TRAINER = {"n": "num_generations", "max_tokens": "max_completion_length"} | {
    name: name for name in ("temperature", "top_p", "top_k", "min_p")
}
_NOT_APPLIED = {
    "generation_kwargs": "give LoopserveRollout fields of SamplingParams instead",
    "vllm_structured_outputs_regex": "give LoopserveRollout structured_outputs instead",
    **dict.fromkeys(
        ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged", "cache_implementation"),
        "loopserve draws the rollouts",
    ),
}
_ENGINE_OPTIONS = "quantization", "kv_cache_dtype"


class _FirstTurns(list[RequestOutput]):
    """The outputs from `LoopserveRollout.generate`. A subclass may go on to change the tokens and leave these."""


class LoopserveRollout:
    """Keeps the engine suspended except while it generates, and gives it the trainer's weights each time.

    `settings` are fields of `SamplingParams` that TRL's config has no place for, such as `max_loops`.
    """

    def __init__(self, llm: LLM, seed: int = 0, **settings: Any) -> None:
        if not llm.engine.config.logprobs_mode.startswith("processed"):
            raise ConfigError('TRL expects log-probabilities after temperature: pass logprobs_mode="processed" to LLM')
        if taken := min(settings.keys() & _SET_BY_THE_TRAINER.keys(), default=None):
            raise ConfigError(f"{taken} comes from the trainer: set {_SET_BY_THE_TRAINER[taken]} in GRPOConfig")
        self.llm, self._seed, self._params = llm, seed, SamplingParams(**settings)
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._checked_tokenizer: object = None
        self._sleep()

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the samples, besides the trainer and its weights."""
        config = self.llm.engine.config
        return {
            "the rollout's settings": changed_settings(self._params, SamplingParams()),
            "the rollout's seed": self._seed,
            "the engine's seed": config.seed or 0,
            **{f"the engine's {name}": getattr(config, name) for name in _ENGINE_OPTIONS},
        }

    def check(self, trainer: Any) -> None:
        """Refuses settings of the trainer that the rollouts would not follow."""
        for name, remedy in _NOT_APPLIED.items():
            if getattr(trainer.args, name, None):
                raise ConfigError(f"{name} is not supported: {remedy}")
        if trainer.args.repetition_penalty != 1 and not _reads_outputs(trainer):
            raise ConfigError("repetition_penalty needs LoopedGRPOTrainer: TRL's trainer scores tokens without it")
        if trainer.args.repetition_penalty != 1 and self._params.repetition_penalty != 1:
            raise ConfigError("repetition_penalty is set in both GRPOConfig and LoopserveRollout. Set it in one")
        scored, drawn = loop_options(module_config(trainer.model) or {}), loop_options(self.llm.engine.worker.hf_config)
        if scored != drawn:
            raise ConfigError(
                f"the trainer's model has {scored or 'no loop_layers'}, and the engine's has {drawn or 'none'}. "
                "Give both the same loops, and train with LoopedGRPOTrainer"
            )
        tokenizer = getattr(trainer, "processing_class", None)
        if tokenizer is None:
            return
        if self.llm.engine.config.chat_template not in (None, tokenizer.chat_template):
            raise ConfigError(
                "the LLM's chat_template is not that of the trainer's processing_class. Set it there alone"
            )
        if tokenizer is not self._checked_tokenizer:
            self._check_vocabulary(tokenizer)
            self._checked_tokenizer = tokenizer

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt `num_generations` times, so each gets one sample and its own seed."""
        self.check(trainer)
        params, seeds = self.sampling_params(trainer), self._seeds(trainer)
        settings = [replace(params, seed=seeds.getrandbits(63)) for _ in prompts]
        self.llm.engine.update_weights(trainer.accelerator.unwrap_model(trainer.model))
        self.llm.engine.resume()
        try:
            result = self.generate(prompts, settings, trainer)
        finally:
            self._sleep()
        has_outputs = _reads_outputs(trainer) and result.keys() >= {"outputs", "exit_depths"}
        if has_outputs and not _outputs_match(result) and not isinstance(result.pop("outputs"), _FirstTurns):
            raise ConfigError(
                "each entry of the rollout's outputs must be a RequestOutput with one sample, or a list with one for "
                "each turn, and have the tokens of its prompt_ids and completion_ids"
            )
        may_stop_early = self._params.stop or self._params.stop_token_ids
        if trainer.args.mask_truncated_completions and may_stop_early and "truncated" not in result:
            raise ConfigError(
                "mask_truncated_completions would drop each sample that stop or stop_token_ids has ended, since TRL "
                "looks for a final EOS. Use LoopedGRPOTrainer, and have any generate of your own return `truncated`"
            )
        return result

    def generate(self, prompts: list[Any], settings: list[SamplingParams], trainer: Any) -> dict[str, Any]:
        """Runs while the engine is awake. A subclass may play several turns here."""
        if isinstance(prompts[0], str):
            outputs = self.llm.generate([self._encode(text) for text in prompts], settings)
        else:
            outputs = self.llm.chat(
                prompts,
                settings,
                chat_template=trainer.processing_class.get_chat_template(),
                chat_template_kwargs=trainer.args.chat_template_kwargs,
            )
        samples = [output.outputs[0] for output in outputs]
        result: dict[str, Any] = {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [sample.token_ids for sample in samples],  # with any final EOS, as TRL needs
            "logprobs": [sample.token_logprobs for sample in samples],
            "exit_depths": [sample.exit_depths for sample in samples],  # TRL also gives these to reward functions
        }
        if _reads_outputs(trainer):
            result["outputs"] = _FirstTurns(outputs)
            result["truncated"] = [sample.finish_reason != "stop" for sample in samples]
        return result

    def _encode(self, text: str) -> Any:
        """As in TRL, a prompt that starts with the BOS token gets no second one."""
        tokenizer = self.llm.engine.tokenizer
        if tokenizer is None or not (bos := tokenizer.named_tokens.get("bos_token")) or not text.startswith(bos):
            return text
        return {"prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)}

    def _check_vocabulary(self, tokenizer: Any) -> None:
        """The engine encodes the prompts, and the trainer decodes the completions. Only the trainer pads."""
        folder = self.llm.engine.info.tokenizer_folder
        if folder is None or (found := read_tokenizer(folder)) is None:
            return
        differing = {text for text, _ in found[0].get_vocab().items() ^ tokenizer.get_vocab().items()}
        # transformers adds the named tokens that a vocabulary lacks, such as a class's default for unknown text.
        if differing := differing - {tokenizer.pad_token, tokenizer.unk_token}:
            raise ConfigError(
                f"processing_class is not the engine's tokenizer: they differ in the token {min(differing)!r}. "
                "Save it into the checkpoint, and load the LLM from there"
            )

    def sampling_params(self, trainer: Any) -> SamplingParams:
        """The rollout's settings with the trainer's, and without a seed."""
        args, ends = trainer.args, () if self._params.ignore_eos else getattr(trainer, "eos_token_ids", ())
        more_ends = sorted({*ends} - {None, *self.llm.engine.info.eos})  # of the trainer's tokenizer and template
        return replace(
            self._params,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty * self._params.repetition_penalty,  # one of them is 1
            max_tokens=args.max_completion_length,
            stop_token_ids=[*(self._params.stop_token_ids or ()), *more_ends],
        )

    def params_for_tokens(self, trainer: Any) -> SamplingParams:
        """The settings under which samples are scored if `generate` has given no outputs for them."""
        params = self.sampling_params(trainer)
        if params.min_tokens or params.structured_outputs is not None:
            message = "tokens are scored without min_tokens and structured_outputs unless generate returns `outputs`"
            warnings.warn(message, stacklevel=1)
        return replace(params, min_tokens=0, structured_outputs=None)

    def _seeds(self, trainer: Any) -> random.Random:
        """A random generator for each process and call. It depends on the step, so a resumed run gets new seeds."""
        moment = trainer.state.global_step, trainer.model.training
        self._calls[moment] += 1
        process = trainer.accelerator.process_index
        return random.Random(repr((self._seed, trainer.args.seed, process, moment, self._calls[moment])))

    def _sleep(self) -> None:
        """The next rollout brings new weights, so the old ones are not worth a copy."""
        self.llm.engine.suspend("recompute", weights="discard")


def _reads_outputs(trainer: Any) -> bool:
    return bool(getattr(trainer, "reads_outputs", False))


def _outputs_match(result: dict[str, Any]) -> bool:
    """Whether the scores of its outputs would line up with its tokens. A completion may go on with a tool's."""
    columns = (result[name] for name in ("outputs", "prompt_ids", "completion_ids", "exit_depths"))
    for entry, prompt, completion, depths in zip_longest(*columns, fillvalue=[]):
        turns = entry if isinstance(entry, list | tuple) else [entry]
        if not (turns and all(isinstance(each, RequestOutput) for each in turns) and len(turns[-1].outputs) == 1):
            return False
        tokens = turns[-1].continuation()["prompt_token_ids"]
        if turns[0].prompt_token_ids != list(prompt) or [*prompt, *completion][: len(tokens)] != tokens:
            return False
        if any(depths[len(tokens) - len(prompt) :]):
            return False
    return True
