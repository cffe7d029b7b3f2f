"""This process's connection to Ray. There can be only one, so its users are counted."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import ray

from loopserve.errors import ConfigError
from loopserve.replicas import ray_internals
from loopserve.replicas.local import LocalRay
from loopserve.settings.checks import Checker

_REACH_SECONDS = 5


class _RayConnection:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._cleanup = ExitStack()
        """Undoes what was done here. It is empty if the caller made the connection."""
        self._address: str | None = None
        self._local: LocalRay | None = None

    def is_up(self) -> bool:
        """Check this first: a call to a Ray that is down waits for a minute, or starts a new one with defaults."""
        return ray.is_initialized() and (self._local is None or self._local.is_running)

    @contextmanager
    def held(self, address: str | None, threads: int) -> Iterator[None]:
        """Joins the present connection, or the Ray at `address`, or a new local Ray."""
        with self._lock:
            if not ray.is_initialized():
                self._open(address, threads)
            elif address not in (None, "auto", self._address, present := ray.get_runtime_context().gcs_address):
                raise ConfigError(f"this process is connected to the Ray at {present}, so it cannot use {address}")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._address = self._local = None
                    self._cleanup.close()

    def _open(self, address: str | None, threads: int) -> None:
        with ExitStack() as undo:
            if address is None:
                local = LocalRay(threads)
                undo.callback(local.stop)
            elif address != "auto":
                _require_reachable(address)
            undo.enter_context(ray_internals.without_worker_logs())
            undo.callback(ray.shutdown)
            _join(address or local.address, is_local=address is None)
            self._address, self._local = address, local if address is None else None
            self._cleanup.push(undo.pop_all())


def _require_reachable(address: str) -> None:
    """Fail fast on a bad address, which Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise Checker(ConfigError).refuse("the Ray address", 'the HOST:PORT of a head node, or "auto"', address)
    try:
        socket.create_connection((host, port), _REACH_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"no Ray answers at {address}: {error}") from error


def _join(address: str, is_local: bool) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with ray_internals.joining(is_local):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise ConfigError(f"cannot join the Ray at {address}: {error}") from error
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


_connection = _RayConnection()
connected, is_up = _connection.held, _connection.is_up
