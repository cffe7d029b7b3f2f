"""Runs Math-Verify in a process of its own, which starts on first use and serves every later answer.

Math-Verify's time limit is an alarm, which works only on the main thread and cannot end a call to C, such as the
power in `9^9^9^9`. A process can be ended anywhere.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple, cast

from loopserve.errors import LoopserveError
from loopserve.evaluation.math_text import prepare

MAX_SECONDS = 5.0  # of CPU time for one answer, which depends little on the machine's load


class Verdict(NamedTuple):
    extracted: str | None
    """The answer that was found in the reply."""
    correct: bool
    timed_out: bool = False


@lru_cache(maxsize=4096)  # the settings of a sweep often give the same reply
def compare_math(reply: str, references: tuple[str, ...]) -> Verdict:
    """Whether the reply's final answer equals one of the references. Any thread may call this."""
    return _worker.compare(prepare(reply), list(map(prepare, references)))


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def compare(self, reply: str, references: list[str]) -> Verdict:
        with self._lock:
            process = self._running()
            requests, results = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            try:
                with suppress(BrokenPipeError):  # the exit status then tells why
                    requests.write(json.dumps([reply, references, MAX_SECONDS]).encode() + b"\n")
                    requests.flush()
                if line := results.readline():
                    return Verdict(*json.loads(line))
                if process.wait() in (-signal.SIGPROF, -signal.SIGSEGV):  # out of time, or of stack
                    return Verdict(None, False, timed_out=True)
                raise LoopserveError(f"the process that runs Math-Verify ended with status {process.returncode}")
            except BaseException:
                self.stop()  # or the next answer would get this one's result
                raise

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("math_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONHASHSEED": "0"},
                start_new_session=True,  # Ctrl-C is for the caller, who may want to finish grading
            )
        return self._process


_worker = _Worker()
atexit.register(_worker.stop)
