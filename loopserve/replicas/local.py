"""Starts and stops a private Ray on this machine."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

from loopserve.errors import ConfigError
from loopserve.replicas import head

_STOP_SECONDS = 20


class LocalRay:
    """Ray runs in its own process session, so a signal to the caller's process group does not stop it early."""

    def __init__(self, threads: int) -> None:
        """`threads` is each worker's share of the cores."""
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": search_path}
        environment.pop("TORCHELASTIC_RUN_ID", None)  # the caller may be a rank of torchrun's, but no replica is
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", head.__file__, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
            try:
                assert self._process.stdout is not None
                self.address: str = self._process.stdout.readline().decode().strip()
                if not self.address:
                    log.seek(0)
                    cause = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise ConfigError(f"a local Ray could not be started: {cause}")
            except BaseException:
                self.stop()
                raise

    @property
    def is_running(self) -> bool:
        """The process is not reaped until `stop`, so until then its id, which names the session, is not reused."""
        with suppress(psutil.Error):
            return (
                self._process.returncode is None and psutil.Process(self._process.pid).status() != psutil.STATUS_ZOMBIE
            )
        return False

    def stop(self) -> None:
        """Stop Ray, and any processes that it has orphaned by crashing."""
        process, descendants = self._process, []
        for other in psutil.process_iter() if process.returncode is None else ():
            with suppress(OSError):
                if os.getsid(other.pid) == process.pid:
                    descendants.append(other)
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            process.kill()
            head.kill(descendants)
            process.communicate()
