"""Tensors between ranks: NCCL between GPUs, and gloo between CPUs or ranks that share a card.

The groups are private, so `torch.distributed`'s default group stays the caller's.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import FileStore, PrefixStore, Store

from loopserve.executor import torchrun
from loopserve.executor.crew import EXIT_SECONDS, LinkError
from loopserve.executor.layout import Place

FOREVER = timedelta(days=365)
"""A stage may wait for as long as the caller does not step. Rank 0 alone keeps the time."""

_NCCL_WITHOUT_WATCHDOG = {  # which would end rank 0's whole process instead of failing its requests
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


class Link:
    """A group of ranks. Its operations take flat tensors, and are ordered on the current stream."""

    def __init__(self, group: Any, nccl: bool) -> None:
        self.group, self._nccl = group, nccl
        self.muted = False
        _all_links.add(self)

    def broadcast(self, data: Tensor) -> None:
        """From the group's first rank."""
        self._move(data, lambda wire: self.group.broadcast([wire]))

    def gather(self, terms: Tensor, own: Tensor) -> None:
        """Every rank gets every rank's tensor, in rank order."""
        self._move(terms, lambda wire: self.group._allgather_base(wire, own.to(wire.device)))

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


class Links:
    """One rank's groups. A hand-over between stages is a broadcast in a group of two."""

    def __init__(self, place: Place, device: torch.device, nccl: bool, meeting: Mapping[str, Any]) -> None:
        """All ranks connect at once, inside `Platform.active`."""
        self.nccl = nccl
        spawned, timeout = "folder" in meeting, timedelta(seconds=meeting["timeout"])
        local = spawned or torchrun.on_one_machine()
        store = FileStore(f"{meeting['folder']}/store", -1) if spawned else torchrun.store()

        groups: dict[str, tuple[int, ...]] = {}
        if place.lanes > 1 or place.stages == 1:
            groups["peers"] = place.peers
        if place.previous is not None:
            groups["previous"] = place.previous, place.rank
        if place.following is not None:
            groups["following"] = place.rank, place.following
        self._links: dict[str, Link] = {}
        self._aborts: list[threading.Thread] = []
        loopback = {"NCCL_SOCKET_IFNAME": "lo"} if local else {}
        with _environment(_NCCL_WITHOUT_WATCHDOG | loopback if nccl else {}):
            for role, ranks in sorted(groups.items(), key=lambda entry: entry[1]):  # one order on all ranks
                own = PrefixStore(f"{meeting['name']} {ranks}", store)
                if nccl:
                    group = _nccl_group(own, ranks, place.rank)
                else:
                    group = _gloo_group(
                        own, ranks, place.rank, "127.0.0.1" if local else torchrun.own_address(), timeout
                    )
                    if local or place.rank:  # else rank 0 cannot free itself by ending the others
                        group._set_default_timeout(FOREVER)
                self._links[role] = Link(group, nccl)
                self._links[role].broadcast(torch.zeros(4, device=device))  # NCCL connects at first use
        self.peers, self.previous, self.following = map(self._links.get, ("peers", "previous", "following"))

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
            thread.join(EXIT_SECONDS)
        for link in self._links.values():
            link.group = None
        self._links = {}


def _nccl_group(store: Store, ranks: tuple[int, ...], rank: int) -> Any:
    options: Any = distributed.ProcessGroupNCCL.Options()
    options._timeout = FOREVER
    return distributed.ProcessGroupNCCL(store, ranks.index(rank), len(ranks), options)


def _gloo_group(store: Store, ranks: tuple[int, ...], rank: int, address: str, timeout: timedelta) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=address)], 1, timeout
    try:
        return gloo(store, ranks.index(rank), len(ranks), options)
    except RuntimeError as error:
        raise LinkError(f"ranks {ranks} could not connect ({error})") from error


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
