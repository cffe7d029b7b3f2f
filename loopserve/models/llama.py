"""Llama: a looped model with one loop and no gate."""

from collections.abc import Mapping
from typing import Any

from loopserve.models.decoder import Decoder


class Llama(Decoder):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, loops=1)
