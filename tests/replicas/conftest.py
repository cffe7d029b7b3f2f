import os
from importlib.util import find_spec

import pytest

from loopserve import ReplicatedLLM
from loopserve.replicas import engine, replica
from tests.conftest import SMALL
from tests.replicas.doubles import InProcessActor, InProcessCluster


@pytest.fixture
def make_replicated(monkeypatch):
    """Makes a `ReplicatedLLM` and its actors, in this process. Each round is one step."""
    monkeypatch.setattr(replica, "ROUND_SECONDS", 0)
    made = []

    def make(count=2, model="demo", each=(), **options):
        """`each` has the options of single replicas."""
        actors = [InProcessActor() for _ in range(count)]
        for actor, changes in zip(actors, each, strict=False):
            actor.replica.load = lambda common, load=actor.replica.load, changes=changes: load(common | changes)
        monkeypatch.setattr(engine, "_open_cluster", lambda *_: InProcessCluster(actors))
        made.append(ReplicatedLLM(model, replicas=count, **SMALL | options))
        return made[-1], actors

    yield make
    for llm in made:
        llm.close()


@pytest.fixture(scope="module")
def needs_ray():
    if find_spec("ray") is None and not os.environ.get("CI"):
        pytest.skip("needs the extra 'ray'")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "for-these-tests-only")  # or Ray writes one into the home folder
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
