"""What a model family provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from loopserve.errors import ConfigError
from loopserve.layers.rope import Rope
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models.loop_spec import LoopSpec
from loopserve.planning.shapes import ModelShape, Shard


class Model(ABC):
    stop_tokens: frozenset[int] = frozenset()
    """Tokens that end a text although the checkpoint's files may not say so."""
    assistant_role: ClassVar[str] = "assistant"
    """What the chat template calls the assistant."""
    tie_option: ClassVar[str] = "tie_word_embeddings"
    """The entry of config.json that makes the embedding the head too."""
    vocab_option: ClassVar[str] = "vocab_size"
    """The entry of config.json that gives the embedding's rows."""

    is_shardable: ClassVar[bool] = False
    """Whether `build` takes all its sizes from `shape`, uses `on_driver`, and passes `shard` on."""
    has_added_gate: ClassVar[bool] = False
    """Whether its gate comes from `add_gate`, and not from the family."""

    shape: ModelShape
    shard = Shard()
    rope: Rope | None = None
    exit_threshold: float = 1.0
    """The checkpoint's default threshold for early exit."""
    aliases: Mapping[str, str]
    """Names that a checkpoint may also hold, each for the same tensor as another name."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read config.json, and refuse what is not supported."""

    def weight_names(self, name: str) -> Sequence[str]:
        """The model's name for a tensor that another layout stores. Several names divide its rows equally.

        A tensor without any name belongs to a part of the checkpoint that is never run, and updates skip it too.
        """
        return [name]

    def check_tensors(self, names: Collection[str]) -> None:  # noqa: B027  (most families have nothing to check)
        """Refuse a checkpoint whose tensors show that it is another architecture with the same `model_type`."""

    def config_to_save(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """What a saved checkpoint has as config.json, given the config that the model was made from."""
        return config

    def narrow(self, shard: Shard) -> None:
        """Become one rank's part of the model, before `build`. This divides the heads and the MLP's channels."""
        name, shape, ways = type(self).__name__, self.shape, shard.tp_size
        if ways > 1 and shape.experts.count:
            raise ConfigError(
                f"this {name} model has experts, which cannot be divided among devices: leave tensor_parallel_size "
                "at 1, and use replicas for more throughput"
            )
        if not self.is_shardable:
            raise ConfigError(
                f"{name} models cannot be sharded: leave tensor_parallel_size and pipeline_parallel_size "
                "at 1, and use replicas for more throughput"
            )
        if shard.pp_size > 1 and (shape.has_coda or shape.has_inner_state):
            raise ConfigError(
                f"this {name} model has several stages, so it cannot run in a pipeline: use tensor_parallel_size"
            )
        for label, count in (
            ("attention heads", shape.num_heads),
            ("KV heads", shape.num_kv_heads),
            ("MLP channels", shape.intermediate_size),
        ):
            if count % ways:
                raise ConfigError(f"tensor_parallel_size ({ways}) does not divide the model's {count} {label}")
        self.shard = shard
        self.shape = replace(
            shape,
            vocab_size=shape.vocab_size if shard.is_driver else 1,  # a rank without the head needs no room for logits
            intermediate_size=shape.intermediate_size // ways,
            num_heads=shape.num_heads // ways,
            num_kv_heads=shape.num_kv_heads // ways,
        )

    def on_driver(self, weights: WeightMap) -> WeightMap:
        """The map for weights that only rank 0 stores: those outside the layers, such as the embedding and head."""
        return weights if self.shard.is_driver else WeightMap(on_meta, weights.dtype)

    @abstractmethod
    def build(self, weights: WeightMap) -> LoopSpec:
        """Make the layers. Their weights are allocated and named, and are written later."""
