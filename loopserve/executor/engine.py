"""The engine on rank 0. It steps like any other, with parts that keep the workers in step."""

import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from loopserve.checkpoint import locate, read_config
from loopserve.config import Capacity, EngineConfig
from loopserve.engine import Engine
from loopserve.engine.interrupts import interrupts_held
from loopserve.engine.machine import Machine
from loopserve.engine.residency import Residency
from loopserve.engine.updates import Updates
from loopserve.errors import ConfigError, EngineStateError
from loopserve.executor import torchrun
from loopserve.executor.crew import Crew
from loopserve.executor.layout import Place, choose_devices
from loopserve.executor.runners import LeadingRunner
from loopserve.executor.shard import Cut, ShardAssembly
from loopserve.executor.spawn import spawn
from loopserve.executor.transitions import GroupResidency, GroupUpdates
from loopserve.models import describe
from loopserve.scheduler.pipeline import PipelineScheduler
from loopserve.scheduler.scheduler import Scheduler

START_SECONDS = 600
"""How far a worker may fall behind rank 0 in a step of the start, unless `rank_timeout` is longer."""

_numbers = itertools.count()


class ParallelEngine(Engine):
    _runner: LeadingRunner

    def close(self) -> None:
        if not self._let_go.alive:
            return
        with interrupts_held():
            try:
                with suppress(EngineStateError), self._platform.active():
                    self._runner.wait_for_ticks()
                self._out_of_service = self._out_of_service or self._crew.failure
                _close_together(self._crew, super().close)
            finally:
                self._let_go()

    def _assemble(self, config: EngineConfig) -> tuple[Machine, Scheduler, Residency, Updates]:
        with ExitStack() as held:
            after_the_workers = held.enter_context(ExitStack())
            self._crew = crew = _recruit(config, held)
            machine, cuts = _start(config, crew)
            after_the_workers.callback(machine.runner.close)  # NCCL cannot end before its graphs, even at exit
            self._let_go = weakref.finalize(self, _let_go, held.pop_all(), os.getpid())
        caching, stages = config.enable_prefix_caching, config.pipeline_parallel_size
        scheduler = (
            PipelineScheduler(machine.capacity, caching, stages)
            if stages > 1
            else Scheduler(machine.capacity, caching, machine.costs)
        )
        updates = GroupUpdates(machine, scheduler.weights_changed, crew, cuts)
        return machine, scheduler, GroupResidency(machine, crew), updates

    @contextmanager
    def _critical(self) -> Iterator[None]:
        with super()._critical():
            yield
            if not self._scheduler.running and self._crew.failure is None:  # or an idle stage would spin in NCCL
                self._runner.close_ticks()

    def _require_service(self) -> None:
        if self._let_go.alive:
            self._crew.check()
        super()._require_service()


def _let_go(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares the sockets, and must leave them alone
        held.close()


def _recruit(config: EngineConfig, held: ExitStack) -> Crew:
    """The workers, for as long as `held` is open. What can be refused is refused before a process is started."""
    if torchrun.world_size() > 1:
        crew = held.enter_context(torchrun.workers(config.ranks))
    else:
        choose_devices(config, range(config.ranks))
        _shardable_folder(config)
        crew = spawn(config.ranks)
        held.callback(crew.dismiss)
    crew.timeout = float(config.rank_timeout)
    return crew


def _shardable_folder(config: EngineConfig) -> Path:
    """Downloads the model, if need be, before the ranks would all do so."""

    def accept(folder: Path) -> None:
        describe(read_config(folder, config.hf_overrides)).narrow(Place.of(config, 0).shard)

    return locate(config.model, revision=config.revision, weights=config.load_format != "dummy", accept=accept)


def _start(config: EngineConfig, crew: Crew) -> tuple[Machine, list[dict[str, Cut]]]:
    """Returns rank 0's machine, and each rank's part of each tensor."""
    devices = choose_devices(config, [0, *(member.local_rank for member in crew.members)])
    folder = _shardable_folder(config)
    if crew.on_one_machine:
        config = replace(config, model=folder, revision=None)
    assembly = ShardAssembly(config, devices, 0)
    meeting = crew.meeting | {"name": next(_numbers), "timeout": crew.timeout}
    connect = partial(crew.watched, partial(assembly.connect, meeting), "the ranks did not connect")
    together, crew.timeout = crew.together, max(crew.timeout, START_SECONDS)
    with assembly.platform.active():
        try:
            together(lambda: None, "open", _options(config), devices)
            with crew.vital():
                links = together(connect, "connect", meeting)[0]
            crew.on_failure = links.abort
            loaded = together(assembly.load, "load")
            capacity = {name: min(own[name] for own, _ in loaded) for name in loaded[0][0]}
            finish = partial(assembly.finish, Capacity(**capacity), partial(LeadingRunner, links=links, crew=crew))
            machine: Machine = together(finish, "allocate", capacity)[0]
            if machine.runner.graphs.missing:
                machine.runner.capture()
        except BaseException:
            _close_together(crew, assembly.abandon)
            raise
    crew.timeout = meeting["timeout"]
    return machine, [{name: Cut(*cut) for name, cut in cuts.items()} for _, cuts in loaded]


def _options(config: EngineConfig) -> Any:
    def plain(value: Any) -> Any:
        return value.item() if hasattr(value, "item") else dict(value)

    named = {"model": str(config.model), "device": str(config.device), "dtype": config.dtype_name}
    try:
        return json.loads(json.dumps(vars(config) | named, default=plain))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"hf_overrides must hold only JSON values to reach the other ranks: {error}") from None


def _close_together(crew: Crew, own: Callable[[], None]) -> None:
    """`own` runs even if the workers are gone, and must be safe to repeat."""
    try:
        crew.together(own, "close")
    except EngineStateError:
        own()
