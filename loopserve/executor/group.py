"""Rank 0's calls to the other ranks, their answers, and the watchdog for a rank that has died or hangs."""

import logging
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import psutil

from loopserve import errors
from loopserve.errors import EngineStateError, LinkError, LoopserveError
from loopserve.executor.channel import Channel

POLL_SECONDS = 0.1
BLAME_SECONDS = 1.0
"""A broken link is only a symptom. Its cause, such as a dead rank, gets this long to be noticed and named."""
EXIT_SECONDS = 10

_log = logging.getLogger(__name__)


@dataclass
class RemoteWorker:
    rank: int
    channel: Channel
    local_rank: int
    process: subprocess.Popen[bytes] | psutil.Process | None  # None if the rank is on another machine
    answers: SimpleQueue[dict[str, Any]] = field(default_factory=SimpleQueue)


@dataclass
class _Deadline:
    what: str
    limit: float
    seconds: float = 0


class WorkerGroup:
    """A failure is final. It ends every worker, which wakes rank 0 from whatever it waits for."""

    def __init__(self, remotes: Sequence[RemoteWorker], folder: str | None = None) -> None:
        """`folder` is where spawned ranks find each other. It is removed at the end."""
        self.remotes, self.folder = remotes, folder
        self.timeout: float = 60
        self.on_failure: Callable[[], None] = lambda: None
        self.failure: str | None = None
        self._deadline: _Deadline | None = None
        self._ending, self._ended = threading.Lock(), threading.Event()
        for remote in remotes:
            threading.Thread(target=self._listen, args=(remote,), name=f"rank {remote.rank}", daemon=True).start()
        threading.Thread(target=self._watch, name="rank watch", daemon=True).start()

    @property
    def on_one_machine(self) -> bool:
        return all(remote.process is not None for remote in self.remotes)

    def post(self, method: str, *arguments: object, payloads: Mapping[int, memoryview] | None = None) -> None:
        """Send a call and do not wait, inside `deadline`. A rank's entry of `payloads` becomes its last argument."""
        for remote in self.remotes:
            try:
                remote.channel.send([method, *arguments], (payloads or {}).get(remote.rank, b""))
            except OSError as error:
                raise LinkError(f"rank {remote.rank} cannot be reached ({error})") from error

    def call(
        self,
        local_call: Callable[[], Any],
        method: str,
        *arguments: object,
        payloads: Mapping[int, memoryview] | None = None,
    ) -> list[Any]:
        """Run `local_call` here while the other ranks run `method`, and return what each rank gave.

        If any of them raises, so does this, once all have finished. The workers' time counts from
        the end of `local_call`.
        """
        with self.deadline(f"a rank did not take the call of {method}"):
            self.post(method, *arguments, payloads=payloads)
        results, raised = [], []
        with self.fatal_errors():
            try:
                results.append(local_call())
            except Exception as error:
                raised.append(error)
            for remote in self.remotes:
                with self.deadline(f"rank {remote.rank} did not answer the call of {method}"):
                    answer = remote.answers.get()
                results.append(answer.get("result"))
                if "error" in answer:
                    raised.append(_relayed(remote.rank, answer["error"], answer["message"]))
        if raised:
            raise raised[0]
        return results

    def watched(self, blocking: Callable[[], Any], what: str) -> Any:
        """Wait for a call that the end of the workers would not wake. After a failure its thread is left behind."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(blocking())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="rank link", daemon=True).start()
        with self.deadline(what):
            while not wait([outcome], POLL_SECONDS).done:
                self.check()
            return outcome.result()

    @contextmanager
    def deadline(self, what: str) -> Iterator[None]:
        """Stop all ranks if the block raises, or if it outlasts the timeout, in which case `what` is the cause."""
        outer, self._deadline = self._deadline, _Deadline(what, self.timeout)
        try:
            with self.fatal_errors():
                yield
        finally:
            self._deadline = outer

    @contextmanager
    def fatal_errors(self) -> Iterator[None]:
        """After an error in here the ranks may disagree, so it ends them all."""
        self.check()
        try:
            yield
        except BaseException as error:
            if isinstance(error, LinkError):
                self._ended.wait(BLAME_SECONDS)
            self.fail(str(error) if isinstance(error, LoopserveError | LinkError) else f"rank 0 raised {error!r}")
            if isinstance(error, Exception):
                raise EngineStateError(self.failure) from error
            raise
        self.check()

    def check(self) -> None:
        if self.failure is not None:
            self._ended.wait()
            raise EngineStateError(self.failure)

    def fail(self, cause: str) -> None:
        with self._ending:
            if not self._ended.is_set():
                self.failure = f"the engine has failed, because {cause}: close it and make a new one"
                _log.error("All ranks are being stopped, because %s", cause)
                self.on_failure()
                self._end()

    def shutdown(self) -> None:
        """End the workers, and wait until they are gone."""
        with self._ending:
            if not self._ended.is_set():
                self._end()

    def _end(self) -> None:
        try:
            for remote in self.remotes:
                if remote.process is not None:
                    with suppress(psutil.Error):
                        remote.process.kill()
                remote.channel.hang_up()
                remote.answers.put({})
            for remote in self.remotes:
                _exit_status(remote, EXIT_SECONDS)
            if self.folder is not None:
                shutil.rmtree(self.folder, ignore_errors=True)
        finally:
            self._ended.set()

    def _listen(self, remote: RemoteWorker) -> None:
        try:
            while "fatal" not in (answer := remote.channel.receive()[0]):
                remote.answers.put(answer)
            self.fail(f"rank {remote.rank} raised {answer['fatal']}")
        except OSError:
            status = None if self._ending.locked() else _exit_status(remote, BLAME_SECONDS / 2)
            self.fail(f"rank {remote.rank} has died{_describe(status)}")

    def _watch(self) -> None:
        """Adds up its sleeps instead of reading a clock, so that a stop of this whole process is not a timeout."""
        while not self._ended.wait(POLL_SECONDS):
            if (current := self._deadline) is not None:
                current.seconds += POLL_SECONDS
                if current.seconds > current.limit:
                    self.fail(f"{current.what} within {current.limit:g} s (see rank_timeout)")


def _exit_status(remote: RemoteWorker, seconds: float) -> int | None:
    """Return None unless this process is the rank's parent, since only a parent can learn the status."""
    if isinstance(remote.process, subprocess.Popen):
        with suppress(subprocess.TimeoutExpired):
            return remote.process.wait(seconds)
    return None


def _describe(status: int | None) -> str:
    if status is None:
        return ""
    return f" (signal {-status}, {signal.strsignal(-status)})" if status < 0 else f" (exit status {status})"


def _relayed(rank: int, kind: str, message: str) -> LoopserveError:
    known: type[LoopserveError] = getattr(errors, kind, EngineStateError)
    return known(f"rank {rank}: {message}")
