"""Makes sure that a PEFT adapter on a `TrainableModel` loads back as the function that it was trained as."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loopserve.checkpoint.layout import ADD_GATE, lora_settings
from loopserve.checkpoint.location import hub_id
from loopserve.checkpoint.lora import check_adapter_config
from loopserve.errors import CheckpointError
from loopserve.models import model_from_config
from loopserve.models.comparison import config_difference
from loopserve.models.looped_range import loop_options

_REMEDY = "Save the model with save_pretrained before you add the adapter, and load that folder as the base."


class Source(NamedTuple):
    """The checkpoint that a model came from, which a saved adapter names as its base."""

    folder: Path
    has_adapter: bool
    stated: Mapping[str, Any]
    """Its config.json, without overrides."""
    digest: str
    """The digest of the weights as they were loaded."""

    def check_as_base(self, config: Mapping[str, Any], digest: str) -> None:
        """Refuses an adapter on a model with this config and these weights, unless the checkpoint gives that model."""
        if self.has_adapter:
            raise CheckpointError(f"{self.folder} is an adapter, and cannot be the base of another. {_REMEDY}")
        try:
            difference = config_difference(config, {**self.stated, **adapter_options(config)})  # the adapter has these
            if (model := model_from_config(config)).aliases and not model_from_config(self.stated).aliases:
                difference = f"{model.tie_option}=True"
        except CheckpointError as error:  # only the overrides make the checkpoint load
            difference = f"entries without which it is refused ({error})"
        if difference:
            raise CheckpointError(
                f"a saved adapter would load on {self.folder} without this model's hf_overrides, "
                f"which give it {difference}. {_REMEDY}"
            )
        if digest != self.digest:
            raise CheckpointError(
                f"a saved adapter would load on {self.folder}, but this model's weights have changed since. {_REMEDY}"
            )


def adapter_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a model's config that a saved adapter puts on its base: the looped range and an added gate."""
    return loop_options(config) | ({ADD_GATE: True} if config.get(ADD_GATE) else {})


def check_peft_config(config: Any, tied: Mapping[str, str]) -> None:
    """`tied` maps the name of a tied head to the embedding's. Such a head has no module, so PEFT would not train it."""
    check_adapter_config(lora_settings(config.to_dict()), "PEFT's config")
    lists = (each for each in (config.target_modules, config.modules_to_save) if each and not isinstance(each, str))
    named = {name.rpartition(".")[2] for each in lists for name in each}
    for pair in tied.items():
        head, embedding = (name.split(".")[-2] for name in pair)
        if head in named and embedding not in named:
            raise CheckpointError(
                f"PEFT's config names {head}, which in this model is tied to the embedding. "
                f"Name {embedding} to train both, or leave it out."
            )


def complete_configs(configs: dict[str, Any], source: Source | None, model: Mapping[str, Any], *, anew: bool) -> None:
    """Gives PEFT's configs what a saved adapter needs to load on the same base, as the model with this config.

    PEFT keeps this same dict, and saves the configs in it. With `anew`, each is copied even if it is complete.
    """
    from loopserve.training.lora_config import CompleteLoraConfig  # PEFT is optional

    for name, config in configs.items():
        if anew or not isinstance(config, CompleteLoraConfig):
            config = configs[name] = CompleteLoraConfig.copy_of(config)
        config.loops = adapter_options(model)
        if source is not None and (repo := hub_id(source.folder)):
            config.base_model_name_or_path, config.revision = repo, source.folder.name
