"""Rank 0's hold on the workers: orders, their answers, and the watch for a rank that has died or hangs."""

import logging
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import psutil

from loopserve import errors
from loopserve.errors import EngineStateError, LoopserveError
from loopserve.executor.channel import Bytes, Channel

POLL_SECONDS = 0.1
BLAME_SECONDS = 1.0
"""A broken link is the effect of something else, which gets this long to show."""
EXIT_SECONDS = 10

_log = logging.getLogger(__name__)


class LinkError(RuntimeError):
    """Another rank could not be reached."""


@dataclass
class Member:
    """A worker."""

    rank: int
    channel: Channel
    local_rank: int
    """Its number on its own machine."""
    process: subprocess.Popen[bytes] | psutil.Process | None
    """None on another machine."""
    answers: SimpleQueue[dict[str, Any]] = field(default_factory=SimpleQueue)


@dataclass
class _Wait:
    what: str
    limit: float
    seconds: float = 0


class Crew:
    """A failure is final. It ends every worker, which wakes rank 0 from whatever it waits for."""

    def __init__(self, members: Sequence[Member], meeting: dict[str, Any], on_end: Callable[[], None]) -> None:
        self.members, self._on_end = members, on_end
        self.meeting = meeting
        """Where the ranks find each other, for `Links`."""
        self.timeout: float = 60
        self.on_failure: Callable[[], None] = lambda: None
        self.failure: str | None = None
        self._wait: _Wait | None = None
        self._ending, self._ended = threading.Lock(), threading.Event()
        for member in members:
            threading.Thread(target=self._listen, args=(member,), name=f"rank {member.rank}", daemon=True).start()
        threading.Thread(target=self._watch, name="rank watch", daemon=True).start()

    @property
    def on_one_machine(self) -> bool:
        return all(member.process is not None for member in self.members)

    def post(self, order: str, *arguments: object, payload: Bytes | Callable[[int], Bytes] = b"") -> None:
        """Give every worker an order, inside `waiting`. `payload` may be a function of the rank."""
        for member in self.members:
            own = payload(member.rank) if callable(payload) else payload
            try:
                member.channel.send([order, *arguments], own)
            except OSError as error:
                raise LinkError(f"rank {member.rank} cannot be reached ({error})") from error

    def together(
        self,
        own: Callable[[], Any],
        order: str,
        *arguments: object,
        payload: Bytes | Callable[[int], Bytes] = b"",
    ) -> list[Any]:
        """Run `own` while the workers follow `order`, and return what each rank gave.

        If any of them raises, so does this, once all have finished. The workers' time counts from the end of `own`.
        """
        with self.waiting(f"a rank did not take the order to {order}"):
            self.post(order, *arguments, payload=payload)
        results, refusals = [], []
        with self.vital():
            try:
                results.append(own())
            except Exception as error:
                refusals.append(error)
            for member in self.members:
                with self.waiting(f"rank {member.rank} did not answer the order to {order}"):
                    answer = member.answers.get()
                results.append(answer.get("result"))
                if "error" in answer:
                    refusals.append(_relayed(member.rank, answer["error"], answer["message"]))
        if refusals:
            raise refusals[0]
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
        with self.waiting(what):
            while not wait([outcome], POLL_SECONDS).done:
                self.check()
            return outcome.result()

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """A vital block that may last as long as the timeout. `what` says what is wrong if it lasts longer."""
        outer, self._wait = self._wait, _Wait(what, self.timeout)
        try:
            with self.vital():
                yield
        finally:
            self._wait = outer

    @contextmanager
    def vital(self) -> Iterator[None]:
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

    def dismiss(self) -> None:
        """End the workers, and wait until they are gone."""
        with self._ending:
            if not self._ended.is_set():
                self._end()

    def _end(self) -> None:
        try:
            for member in self.members:
                if member.process is not None:
                    with suppress(psutil.Error):
                        member.process.kill()
                member.channel.hang_up()
                member.answers.put({})
            for member in self.members:
                _exit_status(member, EXIT_SECONDS)
            self._on_end()
        finally:
            self._ended.set()

    def _listen(self, member: Member) -> None:
        with member.channel.connection:
            try:
                while "fatal" not in (answer := member.channel.receive()[0]):
                    member.answers.put(answer)
                self.fail(f"rank {member.rank} raised {answer['fatal']}")
            except OSError:
                status = None if self._ending.locked() else _exit_status(member, BLAME_SECONDS / 2)
                self.fail(f"rank {member.rank} has died{_describe(status)}")

    def _watch(self) -> None:
        """Counts its own naps instead of reading a clock, so that time for which this process was stopped is free."""
        while not self._ended.wait(POLL_SECONDS):
            if (current := self._wait) is not None:
                current.seconds += POLL_SECONDS
                if current.seconds > current.limit:
                    self.fail(f"{current.what} within {current.limit:g} s (see rank_timeout)")


def _exit_status(member: Member, seconds: float) -> int | None:
    """Only a process's parent can learn it."""
    if isinstance(member.process, subprocess.Popen):
        with suppress(subprocess.TimeoutExpired):
            return member.process.wait(seconds)
    return None


def _describe(status: int | None) -> str:
    if status is None:
        return ""
    return f" (signal {-status}, {signal.strsignal(-status)})" if status < 0 else f" (exit status {status})"


def _relayed(rank: int, kind: str, message: str) -> LoopserveError:
    known: type[LoopserveError] = getattr(errors, kind, EngineStateError)
    return known(f"rank {rank}: {message}")
