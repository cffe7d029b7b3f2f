"""Starts workers on this machine. Each gets one end of a socket pair, so nothing listens for them."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial

import torch

from loopserve.errors import ConfigError
from loopserve.executor.channel import Channel
from loopserve.executor.crew import Crew, Member

WORKER_MODULE = "loopserve.executor.worker"


def spawn(ranks: int) -> Crew:
    """The workers run a module of their own, and never import the caller's script."""
    folder = tempfile.mkdtemp(prefix="loopserve-")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
    }
    members: list[Member] = []
    make_crew = partial(Crew, members, {"folder": folder}, partial(shutil.rmtree, folder, ignore_errors=True))
    try:
        for rank in range(1, ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                ours.settimeout(None)
                process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        WORKER_MODULE,
                        *map(str, (rank, theirs.fileno(), os.getpid(), folder)),
                    ],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for rank 0 alone
                )
            members.append(Member(rank, Channel(ours), rank, process))
    except BaseException as error:
        make_crew().dismiss()
        if isinstance(error, OSError):
            raise ConfigError(f"the process of rank {len(members) + 1} could not be started: {error}") from error
        raise
    return make_crew()
