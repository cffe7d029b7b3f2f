"""Real replicas in this process, without Ray, so that a test decides when each one fails."""

import pickle
from concurrent.futures import Future

from loopserve.replicas.replica import Replica


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


class InProcessActor:
    def __init__(self):
        self.replica = Replica()
        self.killed = False
        self.hung = False
        self.before = lambda method, *arguments: None
        """Sees each call first. If it raises, the replica has died."""
        self.results = []

    @property
    def engine(self):
        return self.replica._engine

    def call(self, method, *arguments):
        future = Future()
        try:
            if self.killed:
                raise RuntimeError("killed")
            self.before(method, *arguments)
            if not self.hung:
                answer = round_trip(getattr(self.replica, method)(*round_trip(arguments)))
                self.results += answer.results if method == "work" else []
                future.set_result(answer)
        except Exception as error:
            self.killed = True
            future.set_exception(error)
        return future

    def kill(self):
        self.killed = True

    def die_in(self, name, when=lambda: True):
        def before(method, *_):
            if method == name and when():
                raise RuntimeError(f"died in {name}")

        self.before = before


class InProcessCluster:
    device = "cpu"

    def __init__(self, actors):
        self.actors, self.closed = actors, False

    def share(self, value):
        return round_trip(value)

    def close(self):
        self.closed = True
