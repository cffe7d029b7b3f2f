"""A `TrainableModel` wrapped as a transformers model, which is what TRL's trainers expect."""

import os
from collections.abc import Collection
from typing import Any, NoReturn

from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from loopserve.sampling_params import SamplingParams
from loopserve.training import TrainableModel


class Policy(PreTrainedModel):  # type: ignore[misc]
    """Holds the model's own modules under the same names, so checkpoints and adapters need no renaming."""

    config_class = PreTrainedConfig

    def __init__(self, model: TrainableModel, tokenizer: Any, eos: Collection[int]) -> None:
        tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": sorted(eos)}
        super().__init__(PreTrainedConfig(name_or_path=model.name_or_path, **tokens))
        self.generation_config = GenerationConfig(**tokens)
        # Sharing the tables lets the model see each module that PEFT replaces, without making it a submodule.
        shared = {table: getattr(model, table) for table in ("_modules", "_parameters", "_buffers")}
        self.__dict__.update(shared, trainable=model, checkpoint_config=model.checkpoint_config)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # the model checks its adapters when it gets this
            self.trainable.peft_config = value
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "peft_config":
            del self.trainable.peft_config
        super().__delattr__(name)

    def forward(
        self, rollouts: list[Any], sampling_params: SamplingParams | None, entropy: bool, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        """`rollouts` are the model's positional arguments. PEFT adds arguments of transformers, all unset."""
        scores = self.trainable(*rollouts, sampling_params=sampling_params, entropy=entropy)
        return scores.logprobs, scores.entropy if entropy else None

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        self.trainable.prepare_adapters_for_saving()
        return super().state_dict(*arguments, **options)

    def save_pretrained(self, folder: str | os.PathLike[str], is_main_process: bool = True, **_: object) -> None:
        if is_main_process:
            self.trainable.save_pretrained(folder)

    def enable_input_require_grads(self) -> None:
        self.trainable.enable_input_require_grads()

    def get_input_embeddings(self) -> Any:
        return self.trainable.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.trainable.get_output_embeddings()

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def prepare_inputs_for_generation(self, *_: object, **__: object) -> NoReturn:
        """PEFT looks this up for `task_type="CAUSAL_LM"`."""
        raise NotImplementedError("a TrainableModel does not generate: give its weights to an LLM")
