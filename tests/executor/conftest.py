"""Starting a worker takes seconds, so tests share them. Each engine still has its own groups and memory."""

import pytest
import torch

from loopserve import LLM
from loopserve.executor import launch
from loopserve.worker import worker
from tests.executor.worker import platform_of

SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 56, "dtype": "float32", "kv_cache_memory_bytes": 2**22}


@pytest.fixture(scope="session")
def groups():
    """From a number of ranks to workers that outlive an engine."""
    made = {}

    def get(ranks):
        if ranks not in made or made[ranks].failure:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(launch, "WORKER_MODULE", "tests.executor.worker")
                made[ranks] = launch.spawn(ranks)
            made[ranks].shutdown = lambda: None
        return made[ranks]

    yield get
    for group in made.values():
        del group.shutdown
        group.shutdown()


@pytest.fixture
def make_group(groups, monkeypatch):
    """An `LLM` on `layout`, which is (tensor, pipeline). `device` may name a test platform, or one for each rank."""

    def make(layout, model="demo", device="cpu", **options):
        ranks = layout[0] * layout[1]
        if device == "cuda" and torch.cuda.device_count() < ranks:
            pytest.skip(f"needs {ranks} GPUs")
        group, kinds = groups(ranks), [device] * ranks if isinstance(device, str) else device
        group.timeout = 120
        group.call(lambda: None, "use", kinds)
        sizes = {"tensor_parallel_size": layout[0], "pipeline_parallel_size": layout[1]}
        with monkeypatch.context() as patch:
            patch.setattr(launch, "spawn", lambda _: group)
            patch.setattr(worker, "choose_platform", platform_of(kinds[0]))
            return LLM(model, device=device if "cuda" in kinds[0] else "cpu", **sizes | SMALL | options)

    return make
