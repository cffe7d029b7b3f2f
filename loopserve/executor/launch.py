"""Gets the processes of the other ranks: it spawns them, or finds those that torchrun has started."""

import hmac
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NoReturn

import psutil
import torch

from loopserve.errors import ConfigError, EngineStateError
from loopserve.executor.channel import Channel
from loopserve.executor.group import RemoteWorker, WorkerGroup
from loopserve.executor.process import serve
from loopserve.executor.rendezvous import (
    JOIN_SECONDS,
    torchrun_address,
    torchrun_is_local,
    torchrun_size,
    torchrun_store,
)

WORKER_MODULE = "loopserve.executor.process"
_GREETING_SECONDS = 5

_torchrun_in_use = threading.Lock()


def spawn(ranks: int) -> WorkerGroup:
    """Each rank gets one end of a socket pair, so no port is opened. Ranks never import the caller's script."""
    folder = tempfile.mkdtemp(prefix="loopserve-")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
    }
    remotes: list[RemoteWorker] = []
    try:
        for rank in range(1, ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                arguments = map(str, (rank, theirs.fileno(), os.getpid(), folder))
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", WORKER_MODULE, *arguments],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for rank 0 alone
                )
            remotes.append(RemoteWorker(rank, Channel(ours), rank, process))
    except BaseException as error:
        WorkerGroup(remotes, folder).shutdown()
        if isinstance(error, OSError):
            raise ConfigError(f"the process of rank {len(remotes) + 1} could not be started: {error}") from error
        raise
    return WorkerGroup(remotes, folder)


@contextmanager
def under_torchrun(ranks: int) -> Iterator[WorkerGroup]:
    """Yields on rank 0. Any other process serves one engine after another, and exits when rank 0 does."""
    if ranks != torchrun_size():
        raise ConfigError(
            f"torchrun has started {torchrun_size()} processes, and tensor_parallel_size times pipeline_parallel_size "
            f"is {ranks}"
        )
    if rank := int(os.environ["RANK"]):
        _follow(rank)
    if not _torchrun_in_use.acquire(blocking=False):
        raise EngineStateError("torchrun's processes serve one LLM at a time: close the earlier one first")
    try:
        yield _gather()
    finally:
        _torchrun_in_use.release()


@cache
def _gather() -> WorkerGroup:
    remotes: dict[int, RemoteWorker] = {}
    token, deadline = secrets.token_hex(16), time.monotonic() + JOIN_SECONDS
    with socket.create_server((torchrun_address(), 0)) as listener:
        torchrun_store().set("rank 0", json.dumps([*listener.getsockname(), token]))
        while missing := set(range(1, torchrun_size())).difference(remotes):
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                connection = listener.accept()[0]
            except TimeoutError:
                raise EngineStateError(f"rank {min(missing)} did not make its LLM within {JOIN_SECONDS} s") from None
            connection.settimeout(_GREETING_SECONDS)
            with suppress(OSError):
                if hmac.compare_digest(connection.recv(len(token)), token.encode()):
                    channel = Channel(_tuned(connection))
                    (rank, local_rank, pid), _ = channel.receive()
                    process = psutil.Process(pid) if torchrun_is_local() else None
                    remotes[rank] = RemoteWorker(rank, channel, local_rank, process)
                    continue
            connection.close()
    return WorkerGroup([remotes[rank] for rank in sorted(remotes)])


def _follow(rank: int) -> NoReturn:
    host, port, token = json.loads(torchrun_store().get("rank 0"))
    connection = _tuned(socket.create_connection((host, port)))
    connection.sendall(token.encode())
    channel = Channel(connection)
    channel.send([rank, int(os.environ["LOCAL_RANK"]), os.getpid()])
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):  # torchrun sends them to all, and rank 0 may want to drain
            signal.signal(number, signal.SIG_IGN)
    serve(rank, channel)


def _tuned(connection: socket.socket) -> socket.socket:
    """Messages go out at once, and a machine that has vanished is given up after about a minute."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
