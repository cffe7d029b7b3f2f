"""Tensors between ranks: NCCL between GPUs, and gloo between CPUs or between ranks that share a GPU.

The process groups are private, so `torch.distributed`'s default group stays the caller's.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, distributed

from loopserve.errors import LinkError
from loopserve.planning.shapes import Shard

ABORT_SECONDS = 10
FOREVER = timedelta(days=365)
"""A stage may wait for as long as the caller does not step. Rank 0 alone keeps the time."""

_NCCL_WITHOUT_WATCHDOG = {  # which would end rank 0's whole process instead of failing its requests
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class Rendezvous(NamedTuple):
    """How this rank finds the others."""

    store: "distributed.Store"
    address: str
    """Where this rank listens."""
    timeout: timedelta


class Link:
    """A process group. Its collectives take flat tensors, and are ordered on the current stream."""

    def __init__(self, group: Any, nccl: bool) -> None:
        self.group, self._nccl = group, nccl
        self.muted = False
        _all_links.add(self)

    def broadcast(self, data: Tensor) -> None:
        """From the group's first rank."""
        self._move(data, lambda wire: self.group.broadcast([wire]))

    def all_gather(self, terms: Tensor, term: Tensor) -> None:
        """Every rank gets every rank's tensor, in rank order."""
        # The public `allgather` stages the result and copies it out rank by rank. The public function that does not
        # takes only groups that are registered with the default group.
        self._move(terms, lambda wire: self.group._allgather_base(wire, term.to(wire.device)))  # noqa: SLF001

    def _move(self, data: Tensor, start: Callable[[Tensor], Any]) -> None:
        if self.muted:
            return
        wire = data if self._nccl else data.cpu()  # gloo lacks operations on a GPU's tensors
        try:
            start(wire).wait()
        except RuntimeError as error:
            raise LinkError(f"a link between ranks broke ({error})") from error
        if wire is not data:
            data.copy_(wire)


_all_links: WeakSet[Link] = WeakSet()


def _keep_groups_forever() -> None:
    """In a forked child, a group's destructor would wait for threads that only the parent has."""
    for link in _all_links:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(link.group))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_groups_forever)


class Links(NamedTuple):
    peers: Link | None = None
    """The tensor-parallel ranks of this stage."""
    previous: Link | None = None
    """From the stage before. For rank 0 that is the last stage."""
    next: Link | None = None


class Communicator:
    """One rank's process groups. A send between stages is a broadcast in a group of two."""

    def __init__(self, shard: Shard, device: torch.device, nccl: bool, rendezvous: Rendezvous) -> None:
        """All ranks connect at once, inside `Platform.active`."""
        self.nccl, is_local = nccl, rendezvous.address == "127.0.0.1"
        self._links: dict[str, Link] = {}
        self._aborts: list[threading.Thread] = []
        interface = _interface_of(rendezvous.address)
        if nccl:
            variables = _NCCL_WITHOUT_WATCHDOG | ({"NCCL_SOCKET_IFNAME": interface} if is_local else {})
        else:
            variables = {"GLOO_SOCKET_IFNAME": interface}
        with _environment(variables):
            for role, ranks in sorted(_groups(shard).items(), key=lambda entry: entry[1]):  # one order on all ranks
                place = distributed.PrefixStore(str(ranks), rendezvous.store), ranks.index(shard.rank), len(ranks)
                kind: Any = distributed.ProcessGroupNCCL if nccl else distributed.ProcessGroupGloo
                try:
                    group = kind(*place, FOREVER if nccl else rendezvous.timeout)
                except RuntimeError as error:
                    raise LinkError(f"ranks {ranks} could not connect ({error})") from error
                # Rank 0 ends a wait by killing the other ranks. It cannot kill those on another machine.
                if not nccl and (is_local or not shard.is_driver):
                    group.set_timeout(FOREVER)
                self._links[role] = Link(group, nccl)
                self._links[role].broadcast(torch.zeros(4, device=device))  # NCCL connects at first use
        self.links = Links(**self._links)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Nothing is sent or received in here."""
        for link in self._links.values():
            link.muted = True
        try:
            yield
        finally:
            for link in self._links.values():
                link.muted = False

    def abort(self) -> None:
        """End NCCL's kernels, from any thread. NCCL itself then waits for the graphs that use it to be deleted."""
        if self.nccl and not self._aborts:
            threads = [threading.Thread(target=link.group.abort, daemon=True) for link in self._links.values()]
            for thread in threads:
                thread.start()
            self._aborts = threads

    def close(self) -> None:
        """After the graphs have been deleted."""
        self.abort()
        for thread in self._aborts:
            thread.join(ABORT_SECONDS)
        for link in self._links.values():
            link.group = None
        self._links = {}


def _groups(shard: Shard) -> dict[str, tuple[int, ...]]:
    """The ranks of each field of `Links` that this rank has."""
    (rank, tp_size, pp_size), groups = shard, dict[str, tuple[int, ...]]()
    if tp_size > 1 or pp_size == 1:
        groups["peers"] = tuple(range(shard.pp_rank * tp_size, (shard.pp_rank + 1) * tp_size))
    if shard.pp_rank > 0 or (shard.is_driver and pp_size > 1):
        groups["previous"] = (rank - tp_size) % (tp_size * pp_size), rank
    if shard.pp_rank + 1 < pp_size or (pp_size > 1 and shard.tp_rank == 0):
        groups["next"] = rank, (rank + tp_size) % (tp_size * pp_size)
    return groups


def _interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise LinkError(f"no network interface has the address {address}")


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
