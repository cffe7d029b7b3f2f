"""What a model family provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from loopserve.errors import ConfigError
from loopserve.layers.rope import Rope
from loopserve.layers.weights import WeightMap
from loopserve.models.loop_spec import LoopSpec
from loopserve.shapes import ModelShape, Shard


class Model(ABC):
    stop_tokens: ClassVar[frozenset[int]] = frozenset()
    """Tokens that end a text although the checkpoint's files may not say so."""
    assistant_role: ClassVar[str] = "assistant"
    """What the chat template calls the assistant."""
    tie_option: ClassVar[str] = "tie_word_embeddings"
    """The entry of config.json that makes the embedding the head too."""
    vocab_option: ClassVar[str] = "vocab_size"
    """The entry of config.json that gives the embedding's rows."""

    shape: ModelShape
    rope: Rope | None = None
    exit_threshold: float = 1.0
    """The checkpoint's default."""
    aliases: Mapping[str, str]
    """Names that a checkpoint may also hold, each for the same tensor as another name."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read config.json, and refuse what is not supported."""

    def own_names(self, name: str) -> Sequence[str]:
        """The model's name for a tensor that another layout stores. Several names divide its rows equally."""
        return [name]

    def check_tensors(self, names: Collection[str]) -> None:  # noqa: B027  (most families have nothing to check)
        """Refuse another architecture that has the same `model_type`, and that only its tensors give away."""

    def narrow(self, shard: Shard) -> None:
        """Become one rank's part of the model, before `build`."""
        raise ConfigError(
            f"{type(self).__name__} models cannot be sharded: leave tensor_parallel_size and pipeline_parallel_size "
            "at 1, and use replicas for more throughput"
        )

    @abstractmethod
    def build(self, weights: WeightMap) -> LoopSpec:
        """Make the layers. Their weights are allocated and named, and are written later."""
