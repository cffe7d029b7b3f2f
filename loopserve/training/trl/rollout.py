"""The `rollout_func` of TRL's `GRPOTrainer`, on an engine that shares its device with the trainer."""

import random
from collections import Counter
from dataclasses import replace
from typing import Any

from loopserve.errors import ConfigError
from loopserve.llm import LLM
from loopserve.params import SamplingParams

_SET_BY_THE_TRAINER = {"n": "num_generations", "max_tokens": "max_completion_length"} | {
    name: name for name in ("temperature", "top_p", "top_k", "min_p")
}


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
        self._sleep()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt `num_generations` times, so each gets one sample and its own seed."""
        params, seeds = self._with_config(trainer.args), self._seeds(trainer)
        settings = [replace(params, seed=seeds.getrandbits(63)) for _ in prompts]
        self.llm.engine.update_weights(trainer.accelerator.unwrap_model(trainer.model))
        self.llm.engine.resume()
        try:
            return self.generate(prompts, settings, trainer)
        finally:
            self._sleep()

    def generate(self, prompts: list[Any], settings: list[SamplingParams], trainer: Any) -> dict[str, Any]:
        """Runs while the engine is awake. A subclass may play several turns here."""
        if isinstance(prompts[0], str):
            outputs = self.llm.generate(prompts, settings)
        else:
            outputs = self.llm.chat(prompts, settings, chat_template_kwargs=trainer.args.chat_template_kwargs)
        samples = [output.outputs[0] for output in outputs]
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [sample.token_ids for sample in samples],  # with any final EOS, as TRL needs
            "logprobs": [sample.token_logprobs for sample in samples],
            "exit_depths": [sample.exit_depths for sample in samples],  # TRL also gives these to reward functions
        }

    def _with_config(self, args: Any) -> SamplingParams:
        if args.repetition_penalty != 1 or args.generation_kwargs:
            raise ConfigError("this rollout function does not apply repetition_penalty or generation_kwargs")
        return replace(
            self._params,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
            max_tokens=args.max_completion_length,
        )

    def _seeds(self, trainer: Any) -> random.Random:
        """A stream for each process and call. It follows from the step, so a resumed run goes on with new seeds."""
        moment = trainer.state.global_step, trainer.model.training
        self._calls[moment] += 1
        process = trainer.accelerator.process_index
        return random.Random(repr((self._seed, trainer.args.seed, process, moment, self._calls[moment])))

    def _sleep(self) -> None:
        """The next rollout brings new weights, so the old ones are not worth a copy."""
        self.llm.engine.suspend("recompute", weights="discard")
