"""One model on several devices. Rank 0 is the engine, and the other ranks are workers that follow its orders."""

from typing import TYPE_CHECKING

from loopserve.config import EngineConfig

if TYPE_CHECKING:
    from loopserve.engine import Engine


def start_engine(config: EngineConfig) -> "Engine":
    """The engine that the sizes ask for. One device loads nothing else from this package."""
    if config.ranks == 1:
        from loopserve.engine import Engine

        return Engine(config)
    from loopserve.executor.engine import ParallelEngine

    return ParallelEngine(config)
