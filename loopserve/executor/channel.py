"""Messages between rank 0 and a worker: a JSON value and some raw bytes, over a stream socket."""

import json
import socket
import struct
from contextlib import suppress
from typing import Any, TypeAlias

Bytes: TypeAlias = bytes | bytearray | memoryview

TICK = "tick"
"""The one order that gets no answer."""

_SIZES = struct.Struct("<IQ")
_ONE_WRITE = 2**16  # a smaller payload is joined to its header, and saves a system call


class Channel:
    """One thread may send while another receives. Both raise OSError once either end has hung up."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, value: object, payload: Bytes = b"") -> None:
        text, data = json.dumps(value).encode(), memoryview(payload)
        header = _SIZES.pack(len(text), data.nbytes) + text
        for part in (header + data.tobytes(),) if data.nbytes < _ONE_WRITE else (header, data):
            self.connection.sendall(part)

    def receive(self) -> tuple[Any, bytearray]:
        text, payload = _SIZES.unpack(self.read(_SIZES.size))
        return json.loads(self.read(text)), self.read(payload)

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.connection.recv_into(rest)):
                raise ConnectionError("the other end has hung up")
            rest = rest[count:]
        return data

    def hang_up(self) -> None:
        """Wakes whoever waits on either end, even if a forked process holds a copy of the socket."""
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
