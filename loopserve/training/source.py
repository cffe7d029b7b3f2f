"""The checkpoint that a trainable model came from, which a saved adapter names as its base."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loopserve.errors import CheckpointError
from loopserve.models import model_from_config
from loopserve.models.comparison import config_difference
from loopserve.models.looped_range import loop_options

_REMEDY = "Save the model with save_pretrained before you add the adapter, and load that folder as the base."


class Source(NamedTuple):
    folder: Path
    has_adapter: bool
    stated: Mapping[str, Any]
    """Its config.json, without overrides."""
    digest: str
    """Of the weights as they were loaded."""

    def check_as_base(self, config: Mapping[str, Any], digest: str) -> None:
        """Refuses an adapter on a model with this config and these weights, unless the checkpoint gives that model."""
        if self.has_adapter:
            raise CheckpointError(f"{self.folder} is an adapter, and cannot be the base of another. {_REMEDY}")
        try:
            difference = config_difference(config, {**self.stated, **loop_options(config)})  # the adapter has these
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
