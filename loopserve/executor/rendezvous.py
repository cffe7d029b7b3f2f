"""How ranks find each other: through a file if rank 0 has spawned them, and otherwise through torchrun's store."""

import os
import socket
from collections.abc import Mapping
from datetime import timedelta
from functools import cache
from typing import Any

from torch import distributed

from loopserve.worker.communicator import Rendezvous
from loopserve.worker.worker import Worker

JOIN_SECONDS = 600


def torchrun_size() -> int:
    """The number of processes that torchrun has started, or 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def torchrun_is_local() -> bool:
    return os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]


@cache
def torchrun_store() -> "distributed.Store":
    shared, _, _ = next(distributed.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    return distributed.PrefixStore(f"loopserve/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)


def torchrun_address() -> str:
    """The address by which the other ranks reach this one."""
    if torchrun_is_local():
        return "127.0.0.1"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # sends nothing: it only asks for a route
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        return str(probe.getsockname()[0])


def connect(worker: Worker, rendezvous_info: Mapping[str, Any]) -> None:
    """`rendezvous_info` has the `folder` of spawned ranks, a `name` that no earlier engine had, and a `timeout`."""
    if rendezvous_info["folder"] is None:
        store, address = torchrun_store(), torchrun_address()
    else:
        store, address = distributed.FileStore(f"{rendezvous_info['folder']}/store", -1), "127.0.0.1"
    prefixed = distributed.PrefixStore(str(rendezvous_info["name"]), store)
    worker.connect(Rendezvous(prefixed, address, timedelta(seconds=rendezvous_info["timeout"])))
