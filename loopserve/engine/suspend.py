"""Whether the engine is suspended, and the order of the steps that suspend and resume it.

A step that may fail ends on all ranks before the next begins, so that a failure can be rolled back everywhere.
"""

from collections.abc import Collection
from typing import NamedTuple, Self

from loopserve.errors import ConfigError, EngineStateError
from loopserve.executor.local import Executor
from loopserve.scheduler.scheduler import Scheduler
from loopserve.settings.checks import Checker
from loopserve.worker.offload import KV_CACHE, TAGS, WEIGHTS, InUse

MODES = ("persist", "offload", "recompute")
WEIGHT_MODES = ("keep", "offload", "discard")
SLEEP_LEVELS = {1: "offload", 2: "discard"}
"""What vLLM's sleep levels do with the weights. Both drop KV."""

_check = Checker(ConfigError)


class Suspension(NamedTuple):
    mode: str
    weights: str
    keep_graphs: bool

    @classmethod
    def checked(cls, mode: str, weights: str | None, keep_graphs: bool, prefix_cache_bytes: int) -> Self:
        _check.choice("mode", mode, MODES)
        _check.integer("prefix_cache_bytes", prefix_cache_bytes, 0)
        weights = ("keep" if mode == "persist" else "offload") if weights is None else weights
        return cls(mode, _check.choice("weights", weights, WEIGHT_MODES), _check.flag("keep_graphs", keep_graphs))

    @property
    def tags(self) -> set[str]:
        return {KV_CACHE} if self.weights == "keep" else {KV_CACHE, WEIGHTS}


def checked_tags(tags: Collection[str] | None) -> list[str]:
    return list(TAGS) if tags is None else [_check.choice("each tag", tag, TAGS) for tag in _check.items("tags", tags)]


class SuspendManager:
    """No tick may be queued during a suspend or a resume."""

    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self._executor, self._scheduler = executor, scheduler
        self.suspension: Suspension | None = None
        self.asleep: set[str] = set()
        """The tags that a resume has yet to wake."""

    def is_already(self, wanted: Suspension) -> bool:
        """Whether this suspend would change nothing. Any other suspend of a suspended engine is refused."""
        if (current := self.suspension) is not None and (current != wanted or self.asleep != wanted.tags):
            raise EngineStateError(
                f"the engine is already suspended (mode {current.mode!r}, weights {current.weights!r}): resume it first"
            )
        return current is not None

    def save(self, wanted: Suspension, cached_records: int) -> bool:
        """A suspend's first step, which may fail and loses nothing. Returns whether addresses will stay the same."""
        in_use = self._in_use(cached_records) if self._executor.worker.offloader.offloads_kv(wanted.mode) else None
        return all(self._executor.call("offloader.save", wanted.mode, wanted.weights, in_use))

    def release(self, wanted: Suspension, same_addresses: bool) -> None:
        """A suspend's second step, which cannot be undone."""
        mode, weights, keep_graphs = wanted
        if mode == "recompute":
            self._scheduler.drop_kv()
        self._executor.commit("offloader.release", mode, weights, same_addresses and keep_graphs)
        self.suspension, self.asleep = wanted, wanted.tags

    def resume(self, tags: list[str]) -> None:
        try:
            self._executor.call("offloader.restore", tags)
        except Exception:
            self._executor.commit("offloader.undo_restore")
            raise
        self.asleep -= set(tags)
        if not self.asleep:
            self.suspension = None

    def _in_use(self, cached_records: int) -> InUse:
        scheduler = self._scheduler
        return InUse(
            pages=scheduler.kv.pages_to_offload(cached_records).tolist(),
            lengths=[
                (running.slot, len(sequence.group.prompt) + sequence.group.max_tokens)
                for sequence, running in scheduler.running.items()
            ],
            prefill_rows=int(scheduler.prefill.rows.hidden_row.max(initial=-1)) + 1,
            kept_logits=int(scheduler.kept_logits.used_ids().max(initial=0)),
        )
