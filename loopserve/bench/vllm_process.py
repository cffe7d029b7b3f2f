"""Starts `vllm_child.py` in another process, reads its results, and ends it with everything that it has started."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from loopserve.errors import ConfigError, LoopserveError

SILENCE_SECONDS = 1800.0
_EXIT_SECONDS = 30.0
_LOG_CHARACTERS = 8000  # vLLM's engine logs the cause first, and its front end then adds a long traceback

# vLLM sends no usage statistics, downloads nothing, and reaches its own processes over loopback.
_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class VllmError(LoopserveError):
    """vLLM has failed, or has not done what was asked."""


def require_vllm(python: str) -> None:
    probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "probe.py")  # as a file, so that it does not find a vllm in the working directory
        script.write_text(probe)
        try:
            done = subprocess.run([python, script], stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            raise ConfigError(f"--vllm-python must be a Python interpreter: {python}: {error.strerror}") from None
    if done.returncode:
        raise ConfigError(
            f"the vllm suite needs vLLM, and {python} has none. vLLM pins its own torch, so install vllm==0.26.0, "
            "its last release with Ouro, in another environment, and pass that one's python as --vllm-python"
        )


class VllmProcess:
    """The child imports vLLM at once, and takes the device at `begin`. Its files go into a new folder in `home`."""

    def __init__(self, python: str, home: Path, job: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        folder = Path(tempfile.mkdtemp(dir=home))
        self._results, self._log, self._taken = folder / "results.jsonl", folder / "log", 0
        self._results.touch()
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        # Python puts a script's folder on the import path, where this package's modules could hide others.
        script = shutil.copy(Path(__file__).with_name("vllm_child.py"), folder)
        environment = {**os.environ, **_OFFLINE, "VLLM_RPC_BASE_PATH": str(home), "PYTHONUNBUFFERED": "1", **variables}
        with self._log.open("wb") as log:
            command = [python, script, folder / "job.json", self._results]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
        self._root = psutil.Process(self._process.pid)
        self._family = {self._root}

    def begin(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `result` reports a process that has died
            os.write(self._process.stdin.fileno(), b"\n")

    def result(self) -> Any:
        """Waits for the next result."""
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            self._note_descendants()
            status = self._process.poll()
            lines = self._results.read_bytes().split(b"\n")[:-1]
            if len(lines) > self._taken:
                self._taken += 1
                return json.loads(lines[self._taken - 1])
            if status is not None:
                raise VllmError(f"vLLM ended with status {status}")
            if time.monotonic() > deadline:
                raise VllmError(f"vLLM gave no result for {SILENCE_SECONDS:g} s")
            time.sleep(0.1)

    def log_tail(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")[-_LOG_CHARACTERS:].strip()

    def close(self) -> None:
        """Returns when the processes are gone, since only then is their device memory free."""
        self._note_descendants()
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_holds_memory, self._family)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _note_descendants(self) -> None:
        """Remembers vLLM's engine process, which cannot be found once its parent has died."""
        with suppress(psutil.NoSuchProcess):
            self._family.update(self._root.children(recursive=True))


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.NoSuchProcess:
        return False
