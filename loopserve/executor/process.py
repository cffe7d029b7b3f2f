"""The process of a rank other than 0. It answers calls for as long as rank 0 lives, and exits when that goes."""

import os
import shutil
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from operator import attrgetter
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

from loopserve.config import EngineConfig
from loopserve.errors import LinkError, LoopserveError
from loopserve.executor.channel import TICK, Channel
from loopserve.executor.group import BLAME_SECONDS

if TYPE_CHECKING:
    from loopserve.worker.worker import Worker


class WorkerHost:
    """Holds one `Worker` at a time, from `open` to `close`. Any other call goes to that worker.

    PyTorch is imported late. That takes seconds, in which rank 0 may die, so the process must be listening first.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.worker: Worker | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        if hasattr(self, method) or self.worker is None:
            return getattr(self, method)(*arguments)
        with self.worker.platform.active():
            return attrgetter(method)(self.worker)(*arguments)

    def open(self, options: dict[str, Any], devices: list[str]) -> None:
        import torch

        from loopserve.worker.worker import Worker

        self.worker = Worker(EngineConfig(**options), devices[self.rank], self.rank)
        if self.worker.platform.device.type == "cuda":
            torch.cuda.set_device(self.worker.platform.device)  # or the first GPU would get a context too

    def connect(self, rendezvous_info: dict[str, Any]) -> None:
        from loopserve.executor.rendezvous import connect

        assert self.worker is not None
        try:
            connect(self.worker, rendezvous_info)
        except Exception as error:  # fatal, since the others would wait for this rank and never read an answer
            raise LinkError(f"it could not connect ({error})") from error

    def close(self) -> None:
        worker, self.worker = self.worker, None
        if worker is not None:
            with worker.platform.active():
                worker.close()


def serve(rank: int, channel: Channel, folder: str | None = None) -> NoReturn:
    """`folder` is removed if rank 0 goes without doing so."""
    calls: SimpleQueue[list[Any]] = SimpleQueue()

    def listen() -> None:  # always reading, so that rank 0 never blocks in a send while this rank waits for rank 0
        try:
            while True:
                call, payload = channel.receive()
                calls.put([*call, payload] if payload else call)
        finally:
            if folder is not None:
                shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)

    sys.stdout.flush()
    threading.Thread(target=listen, name="calls", daemon=True).start()
    try:
        host = WorkerHost(rank)
        while True:
            if (call := calls.get())[0] == TICK:
                host.call(*call)
            else:
                channel.send(_answer(host, call))
    except BaseException as error:
        if isinstance(error, LinkError):
            time.sleep(BLAME_SECONDS)
        traceback.print_exc()
        with suppress(OSError):
            channel.send({"fatal": repr(error)})
        time.sleep(BLAME_SECONDS)  # an exit would break the links, and look like the cause
        os._exit(1)


def _answer(host: WorkerHost, call: list[Any]) -> dict[str, Any]:
    try:
        return {"result": host.call(*call)}
    except LoopserveError as error:
        return {"error": type(error).__name__, "message": str(error)}
    except LinkError:
        raise
    except Exception as error:
        traceback.print_exc()
        return {"error": "", "message": repr(error)}


def main() -> NoReturn:
    rank, descriptor, parent = map(int, sys.argv[1:4])
    channel = Channel(socket.socket(fileno=descriptor))

    def watch_parent() -> None:  # a process that rank 0 has forked would keep the socket open
        while os.getppid() == parent:
            time.sleep(0.5)
        channel.hang_up()

    threading.Thread(target=watch_parent, name="parent", daemon=True).start()
    serve(rank, channel, sys.argv[4])


if __name__ == "__main__":
    main()
