"""Runs `loopserve serve` in another process, which is reached only through its socket."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loopserve.bench import http_client
from loopserve.bench.setup import Setup, child_environment
from loopserve.bench.workloads import WARM_UP
from loopserve.errors import LoopserveError
from loopserve.system.sockets import allow_many_sockets


@contextmanager
def server(setup: Setup, model: Path | str) -> Iterator[int]:
    """A warm server in place of the shared engine. Yields its port."""
    setup.release()
    allow_many_sockets()
    calls = [http_client.completion([request], stream=True) for request in WARM_UP.requests(setup.outline().shape)]
    with (
        tempfile.TemporaryDirectory() as folder,
        _serve({**setup.options, "model": model}, Path(folder, "log")) as port,
    ):
        http_client.run(port, calls, WARM_UP.running)
        yield port


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, Mapping) else value}"


@contextmanager
def _serve(options: Mapping[str, Any], log: Path) -> Iterator[int]:
    """Runs `loopserve serve` with these options, and yields its port."""
    command = [sys.executable, "-m", "loopserve", "serve", "--port=0", "--enable-control", *_flags(options)]
    environment = child_environment()
    with log.open("wb") as sink, subprocess.Popen(command, stdout=sink, stderr=sink, env=environment) as process:
        try:
            while not (ready := re.search(r" at http://127\.0\.0\.1:(\d+)\n", log.read_text(errors="replace"))):
                if process.poll() is not None:
                    raise LoopserveError(f"the server did not start: {log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.05)
            yield int(ready[1])
        finally:
            process.terminate()
