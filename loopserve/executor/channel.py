"""Messages between rank 0 and another rank: a JSON value and some raw bytes. Nothing is pickled."""

import json
import os
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

TICK = "runner.follow"
"""The one call that gets no answer."""


class Channel:
    """One thread may send while another receives. Both raise OSError once either end has hung up."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        self._socket, self._connection = connected, Connection(os.dup(connected.fileno()))

    def send(self, value: object, payload: bytes | memoryview = b"") -> None:
        self._connection.send_bytes(json.dumps(value).encode())
        self._connection.send_bytes(memoryview(payload).cast("B"))

    def receive(self) -> tuple[Any, bytes]:
        try:
            return json.loads(self._connection.recv_bytes()), self._connection.recv_bytes()
        except EOFError:
            raise ConnectionError("the other end has hung up") from None

    def hang_up(self) -> None:
        """Wakes whoever waits on either end, even if a forked process holds a copy of the socket."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        """The socket is closed only here, when no other thread can still be using it."""
        self._socket.close()
