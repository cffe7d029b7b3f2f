"""The program that runs a local Ray. It prints the address, and ends with its parent or on SIGTERM.

It is a separate process, so that the settings which it changes in Ray do not affect the user's code.
"""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite the name, on any system: listen on loopback, and do not find an address by connecting to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, each worker would install the project again
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def main(parent: int) -> None:
    os.environ.update(ENVIRONMENT)
    import ray

    from loopserve.replicas.ray_internals import starting_offline

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with starting_offline():
            # On finding a TPU, Ray would ask Google's metadata server about it.
            context = ray.init("local", include_dashboard=False, log_to_driver=False, resources={"TPU": 0})
        print(context.address_info["gcs_address"], flush=True)
        while os.getppid() == parent:
            time.sleep(0.1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        descendants = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:
            kill(descendants)


def kill(processes: list[psutil.Process]) -> None:
    """Returns when they are dead, or after ten seconds. Nobody may be there to reap an orphan, so a zombie counts."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


if __name__ == "__main__":
    main(int(sys.argv[1]))
