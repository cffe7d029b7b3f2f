"""`ReplicatedLLM`: an `LLM` that spreads its prompts over many engines."""

import os
from collections.abc import Collection
from typing import Unpack

from loopserve.config import EngineConfig, EngineOptions
from loopserve.engine.protocol import NamedTensors
from loopserve.llm import LLM
from loopserve.outputs import EngineStats
from loopserve.replicas.engine import ReplicatedEngine


class ReplicatedLLM(LLM):
    """`replicas` copies of `LLM(model, **options)` on Ray.

    Without `ray_address` it uses the Ray that this process is connected to, or else starts a local one. A replica that
    dies, fails or gives no answer for `timeout` seconds is dropped, and the others redo its work.
    """

    engine: ReplicatedEngine  # type: ignore[assignment]

    def __init__(
        self,
        model: str | os.PathLike[str] = "demo",
        *,
        replicas: int,
        ray_address: str | None = None,
        timeout: float = 600.0,
        **options: Unpack[EngineOptions],
    ) -> None:
        self.engine = ReplicatedEngine(EngineConfig(model=model, **options), replicas, ray_address, timeout)

    @property
    def is_suspended(self) -> bool:
        """Whether any replica is suspended."""
        return self.engine.is_suspended

    def suspend(
        self,
        mode: str = "offload",
        *,
        weights: str | None = None,
        keep_graphs: bool = True,
        prefix_cache_bytes: int = 2**30,
    ) -> None:
        """`Engine.suspend` on every replica. If one refuses, the others are resumed."""
        self.engine.suspend(mode, weights=weights, keep_graphs=keep_graphs, prefix_cache_bytes=prefix_cache_bytes)

    def resume(self, tags: Collection[str] | None = None) -> None:
        """`Engine.resume` on every replica. If one lacks the memory, free some and call it again."""
        self.engine.resume(tags)

    def update_weights(self, named_tensors: NamedTensors, keep_kv: bool = False) -> None:
        """`Engine.update_weights` on every replica, or on none. A folder is read by this process."""
        self.engine.update_weights(named_tensors, keep_kv)

    def stats(self) -> list[EngineStats]:
        """One entry for each replica that is left."""
        return self.engine.stats_by_replica()
