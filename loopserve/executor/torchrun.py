"""Finds the other ranks among the processes that torchrun has started. They serve one engine after another."""

import hmac
import json
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import NoReturn

import psutil
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from loopserve.errors import ConfigError, EngineStateError
from loopserve.executor.channel import Channel
from loopserve.executor.crew import Crew, Member

JOIN_SECONDS = 600
_GREETING_SECONDS = 5

_employed = threading.Lock()


def world_size() -> int:
    """1 outside torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def on_one_machine() -> bool:
    return os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]


@cache
def store() -> Store:
    shared, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    return PrefixStore(f"loopserve/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)


def own_address() -> str:
    """The address by which the other ranks reach this one."""
    if on_one_machine():
        return "127.0.0.1"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # sends nothing: it only asks for a route
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        return str(probe.getsockname()[0])


@contextmanager
def workers(ranks: int) -> Iterator[Crew]:
    """Yields on rank 0. Any other process becomes a worker, and exits when rank 0 does."""
    if ranks != world_size():
        raise ConfigError(
            f"torchrun has started {world_size()} processes, and tensor_parallel_size times pipeline_parallel_size "
            f"is {ranks}"
        )
    if rank := int(os.environ["RANK"]):
        _follow(rank)
    if not _employed.acquire(blocking=False):
        raise EngineStateError("torchrun's processes serve one LLM at a time: close the earlier one first")
    try:
        yield _gather()
    finally:
        _employed.release()


@cache
def _gather() -> Crew:
    members: dict[int, Member] = {}
    token, deadline = secrets.token_hex(16), time.monotonic() + JOIN_SECONDS
    with socket.create_server((own_address(), 0)) as listener:
        store().set("rank 0", json.dumps([*listener.getsockname(), token]))
        while missing := set(range(1, world_size())).difference(members):
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                channel = Channel(listener.accept()[0])
            except TimeoutError:
                raise EngineStateError(f"rank {min(missing)} did not make its LLM within {JOIN_SECONDS} s") from None
            channel.connection.settimeout(_GREETING_SECONDS)
            with suppress(OSError):
                if hmac.compare_digest(channel.read(len(token)), token.encode()):
                    (rank, local_rank, pid), _ = channel.receive()
                    _tune(channel.connection)
                    members[rank] = Member(rank, channel, local_rank, psutil.Process(pid) if on_one_machine() else None)
                    continue
            channel.connection.close()
    return Crew([members[rank] for rank in sorted(members)], {}, lambda: None)


def _follow(rank: int) -> NoReturn:
    from loopserve.executor.worker import work

    host, port, token = json.loads(store().get("rank 0"))
    channel = Channel(socket.create_connection((host, port)))
    _tune(channel.connection)
    channel.connection.sendall(token.encode())
    channel.send([rank, int(os.environ["LOCAL_RANK"]), os.getpid()])
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):  # torchrun sends them to all, and rank 0 may want to drain
            signal.signal(number, signal.SIG_IGN)
    work(rank, channel)


def _tune(connection: socket.socket) -> None:
    """Orders go out at once, and a machine that has vanished is given up after about a minute."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
