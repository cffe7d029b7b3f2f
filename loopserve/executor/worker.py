"""A worker's process. It follows orders for as long as rank 0 lives, whatever it is in the middle of."""

import os
import shutil
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from loopserve.errors import LoopserveError
from loopserve.executor.channel import TICK, Channel
from loopserve.executor.crew import BLAME_SECONDS, LinkError


def work(rank: int, channel: Channel, folder: str | None = None) -> NoReturn:
    """`folder` is removed if rank 0 goes without doing so."""
    orders: SimpleQueue[tuple[Any, bytearray]] = SimpleQueue()

    def listen() -> None:  # always reading, so that rank 0 never waits to post while this rank waits for rank 0
        try:
            while True:
                orders.put(channel.receive())
        finally:
            if folder is not None:
                shutil.rmtree(folder, ignore_errors=True)
            os._exit(0)

    sys.stdout.flush()
    threading.Thread(target=listen, name="orders", daemon=True).start()
    try:
        from loopserve.executor.follower import Follower  # takes seconds, in which rank 0 may die

        follower = Follower(rank)
        while True:
            (order, *arguments), payload = orders.get()
            if order == TICK:
                follower.obey(order, arguments, payload)
            else:
                channel.send(_answer(follower, order, arguments, payload))
    except BaseException as error:
        if isinstance(error, LinkError):
            time.sleep(BLAME_SECONDS)
        traceback.print_exc()
        with suppress(OSError):
            channel.send({"fatal": repr(error)})
        time.sleep(BLAME_SECONDS)  # an exit would break the links, and look like the cause
        os._exit(1)


def _answer(follower: Any, order: str, arguments: list[Any], payload: bytearray) -> dict[str, Any]:
    try:
        return {"result": follower.obey(order, arguments, payload)}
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
    channel.connection.settimeout(None)

    def watch_parent() -> None:  # a process that rank 0 has forked would keep the socket open
        while os.getppid() == parent:
            time.sleep(0.5)
        channel.hang_up()

    threading.Thread(target=watch_parent, name="parent", daemon=True).start()
    work(rank, channel, sys.argv[4])


if __name__ == "__main__":
    main()
