"""Calls the replicas, collects their answers, and drops those that die or hang."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from loopserve.errors import EngineStateError

if TYPE_CHECKING:
    from loopserve.replicas.cluster import Actor

_WAIT_SECONDS = 0.05

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class ReplicaHandle:
    index: int
    actor: "Actor"
    calls: deque[Future[Any]] = field(default_factory=deque)
    """The unanswered calls, oldest first."""
    silent_since: float = 0.0

    def call(self, method: str, *arguments: object) -> None:
        if not self.calls:
            self.silent_since = time.monotonic()
        self.calls.append(self.actor.call(method, *arguments))


class ReplicaGroup:
    def __init__(self, actors: Sequence["Actor"], timeout: float) -> None:
        self.members = [ReplicaHandle(index, actor) for index, actor in enumerate(actors)]
        self.last_loss = ""
        self._timeout = timeout

    def answers(self) -> list[tuple[ReplicaHandle, Any]]:
        """Waits briefly, and returns what has come. A replica that has died, failed or hung leaves the group."""
        wait([member.calls[0] for member in self.members if member.calls], _WAIT_SECONDS, FIRST_COMPLETED)
        answers = []
        for member in list(self.members):
            if not member.calls:
                continue
            if member.calls[0].done():
                call, member.silent_since = member.calls.popleft(), time.monotonic()
                if (error := call.exception()) is None:
                    answers.append((member, call.result()))
                else:
                    self.drop(member, describe(error))
            elif time.monotonic() - member.silent_since > self._timeout:
                self.drop(member, f"it gave no answer for {self._timeout:g} s")
        return answers

    def ask(
        self, method: str, *arguments: object, members: Iterable[ReplicaHandle] | None = None
    ) -> dict[ReplicaHandle, Any]:
        """Calls them all at once, and returns the answers of those that survive. Earlier answers are thrown away."""
        asked = list(self.members if members is None else members)
        for member in asked:
            member.call(method, *arguments)
        latest: dict[ReplicaHandle, Any] = {}
        while any(member.calls for member in self.members):
            latest.update(self.answers())
        return {member: latest[member] for member in asked if member in self.members}

    def drop(self, member: ReplicaHandle, cause: str) -> None:
        """Remove a replica permanently, since one that has missed a call may hold other weights than the rest."""
        self.members.remove(member)
        member.actor.kill()
        self.last_loss = f"replica {member.index} was lost: {cause}"
        if self.members:
            _log.warning("Going on with %d, as %s", len(self.members), self.last_loss)

    def require_members(self) -> None:
        if not self.members:
            raise EngineStateError(f"no replica is left. Last of all, {self.last_loss}")


def describe(error: BaseException) -> str:
    """Shorten an error to one line, since Ray adds a traceback or a long account of the actor's death."""
    if isinstance(cause := getattr(error, "cause", None), BaseException):
        return repr(cause)
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
