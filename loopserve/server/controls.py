"""Pausing, sleeping and new weights. Each method returns once its work is done."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

from loopserve.engine import Engine
from loopserve.server.worker import Worker

Mode: TypeAlias = Literal["abort", "wait", "keep"]
"""What becomes of the requests that the engine has."""

T = TypeVar("T")

PAUSE, SLEEP = "pause", "sleep"


class Controls:
    """A pause is undone by `resume` alone, and a sleep or a suspend by `wake_up` alone."""

    def __init__(self, engine: Engine, worker: Worker) -> None:
        self._engine, self._worker = engine, worker
        self._one_at_a_time = asyncio.Lock()

    @property
    def is_paused(self) -> bool:
        return PAUSE in self._worker.holds

    @property
    def is_sleeping(self) -> bool:
        return SLEEP in self._worker.holds or self._engine.is_suspended

    async def pause(self, mode: Mode, clear_cache: bool) -> None:
        def transition() -> None:
            self._worker.holds.add(PAUSE)
            if clear_cache:
                self._engine.reset_prefix_cache()

        await self._change(transition, mode)

    async def resume(self) -> None:
        await self._change(partial(self._worker.holds.discard, PAUSE))

    async def sleep(self, level: int, mode: Mode) -> None:
        if level == 0:
            await self._change(partial(self._worker.holds.add, SLEEP), mode)
        else:
            weights = "offload" if level == 1 else "discard"
            await self._change(partial(self._engine.suspend, "recompute", weights=weights), mode)

    async def suspend(self, mode: str, weights: str | None, keep_graphs: bool) -> None:
        await self._change(partial(self._engine.suspend, mode, weights=weights, keep_graphs=keep_graphs))

    async def wake_up(self, tags: Collection[str] | None) -> None:
        def transition() -> None:
            self._engine.resume(tags and [tag for tag in tags if tag != "scheduling"])
            if not self._engine.is_suspended:
                self._worker.holds.discard(SLEEP)

        await self._change(transition)

    async def reset_prefix_cache(self) -> None:
        await self._change(self._engine.reset_prefix_cache)

    async def update_weights(self, folder: Path, mode: Mode) -> tuple[int, bool]:
        """Returns the new version, and whether every weight now has a value."""

        def transition() -> tuple[int, bool]:
            self._engine.update_weights(folder)
            return self._engine.stats().weight_version, not self._engine._updates._unwritten

        return await self._change(transition, mode)

    async def _change(self, transition: Callable[[], T], mode: Mode = "keep") -> T:
        worker = self._worker

        def order() -> T:
            worker.admitting = True
            result = transition()
            if mode == "abort":  # afterwards, so that a refused transition costs no request. No step runs in between
                worker.abort_admitted()
            return result

        async with self._one_at_a_time:
            if mode == "wait":
                await asyncio.wrap_future(await asyncio.wrap_future(worker.call(worker.close_admission)))
            return await asyncio.wrap_future(worker.call(order))
