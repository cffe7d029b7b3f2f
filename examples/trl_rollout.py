"""loopserve as the `rollout_func` of TRL's `GRPOTrainer`, sharing one device with it. Copy this file.

llm = LLM(model, logprobs_mode="processed", gpu_memory_utilization=0.5)
GRPOTrainer(model, rollout_func=LoopserveRollout(llm), ...).train()
"""

import random
from typing import Any

from loopserve import LLM, SamplingParams


class LoopserveRollout:
    """Keeps the engine suspended except while it generates, and gives it the trainer's weights each time."""

    def __init__(self, llm: LLM, seed: int = 0) -> None:
        if not llm.engine.config.logprobs_mode.startswith("processed"):
            raise ValueError('TRL expects log-probabilities after temperature: pass logprobs_mode="processed" to LLM')
        self.llm, self._rng = llm, random.Random(seed)
        self._sleep()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt `num_generations` times, so each gets one sample and its own seed."""
        settings = [self._settings(trainer.args) for _ in prompts]
        self.llm.engine.update_weights(trainer.accelerator.unwrap_model(trainer.model).named_parameters())
        self.llm.engine.resume()
        try:
            if isinstance(prompts[0], str):
                outputs = self.llm.generate(prompts, settings)
            else:
                outputs = self.llm.chat(prompts, settings, chat_template_kwargs=trainer.args.chat_template_kwargs)
        finally:
            self._sleep()
        samples = [output.outputs[0] for output in outputs]
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [sample.token_ids for sample in samples],  # with any final EOS, as TRL needs
            "logprobs": [sample.token_logprobs for sample in samples],
        }

    def _settings(self, args: Any) -> SamplingParams:
        if args.repetition_penalty != 1 or args.generation_kwargs:
            raise ValueError("this rollout function does not apply repetition_penalty or generation_kwargs")
        return SamplingParams(
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
            max_tokens=args.max_completion_length,
            seed=self._rng.getrandbits(63),
        )

    def _sleep(self) -> None:
        """The next rollout brings new weights, so the old ones are not worth a copy."""
        self.llm.engine.suspend("recompute", weights="discard")
