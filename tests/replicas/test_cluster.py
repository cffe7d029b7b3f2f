"""The Python API on a real Ray that was there before it."""

import json
import os
import signal
import socket
import threading
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from loopserve import ConfigError, EngineStateError, ReplicatedLLM, SamplingParams
from loopserve.replicas.local import LocalRay
from tests.checkpoints import DEMO
from tests.conftest import SMALL
from tests.driving import assert_same
from tests.replicas.processes import alive, family, titled, wait_until


@pytest.fixture(scope="module")
def head(needs_ray):
    """Its five GPUs exist only as Ray resources. It ends by crashing, which must leave nothing behind either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2, "GPU": 5}))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        local = LocalRay(threads=1)
    yield local
    everyone = family(local._process.pid)
    os.kill(local._process.pid, signal.SIGKILL)
    wait_until(lambda: not local.is_running)
    local.stop()
    assert everyone and not alive(everyone)


def test_rollouts_survive_a_killed_replica_and_the_cluster_survives_them(head, make_llm, monkeypatch):
    import ray

    prompts = [f"{number}+1=" for number in range(16)]
    params = SamplingParams(n=2, seed=3, temperature=2, max_tokens=8, ignore_eos=True)
    weights = {name: tensor.bfloat16() for name, tensor in load_file(DEMO / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["lm_head.weight"].roll(1, 0)
    alone = make_llm()
    alone.engine.update_weights(weights)
    wanted = alone.generate(prompts, params)

    monkeypatch.chdir(DEMO)
    with ReplicatedLLM(".", replicas=2, ray_address=head.address, device="cpu", **SMALL | {"max_num_seqs": 4}) as llm:
        first, second = titled(family(head._process.pid), "ray::Replica")
        llm.suspend("recompute", weights="discard")
        llm.update_weights(weights)
        assert llm.is_suspended
        llm.resume()
        assert [stats.weight_version for stats in llm.stats()] == [1, 1]

        dispatcher, killed = llm.engine._dispatcher, threading.Event()

        def advance(advance=dispatcher.advance):
            if (outputs := advance()) and not killed.is_set():
                assert all(load.requests for load in dispatcher._loads.values())
                first.kill()
                killed.set()
            return outputs

        monkeypatch.setattr(dispatcher, "advance", advance)
        for output, same in zip(llm.generate(prompts, params), wanted, strict=True):
            assert_same(output, same)
        assert [(stats.slots_used, stats.waiting) for stats in llm.stats()] == [(0, 0)]

        second.kill()
        with pytest.raises(EngineStateError, match="no replica is left"):
            llm.generate(prompts, params)
    assert not ray.is_initialized()
    assert titled(family(head._process.pid), "gcs_server")


def test_each_replica_reserves_a_gpu_for_each_rank(head, monkeypatch):
    import ray

    from loopserve.replicas import cluster
    from loopserve.replicas.connection import connected

    monkeypatch.setattr(cluster, "RESERVE_SECONDS", 1)
    config = SimpleNamespace(device="auto", tensor_parallel_size=2, pipeline_parallel_size=2)
    with connected(head.address, threads=1):
        with pytest.raises(ConfigError, match=r"8 GPUs are needed.*Ray has 5 in all"):
            cluster.Cluster(config, 2, None)
        with pytest.raises(ConfigError, match=r"3 CPUs are needed.*Ray has 2 in all"):
            ReplicatedLLM(replicas=3, device="cpu")
        with pytest.raises(ConfigError, match="is connected to the Ray at"):
            ReplicatedLLM(replicas=1, ray_address="127.0.0.1:1")

        taken = cluster.Cluster(config, 1, None)
        seen = taken.actors[0].call("__ray_call__", lambda _: os.environ["CUDA_VISIBLE_DEVICES"]).result(120)
        assert (taken.device, len(set(seen.split(",")))) == ("cuda", 4)
        with pytest.raises(ConfigError, match="other work holds them: 1 of Ray's 5 are free"):
            ReplicatedLLM(replicas=2)
        (process,) = titled(family(head._process.pid), "ray::Replica")
        taken.close()
        wait_until(lambda: ray.available_resources().get("GPU") == 5 and not alive([process]))
    assert not ray.is_initialized()


def test_bad_addresses_and_devices_are_refused_at_once(needs_ray):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        for options, message in [
            ({"ray_address": f"127.0.0.1:{port}"}, "no Ray answers"),
            ({"ray_address": f"ray://127.0.0.1:{port}"}, "HOST:PORT"),
            ({"ray_address": "127.0.0.1"}, "HOST:PORT"),
            ({"ray_address": ""}, "HOST:PORT"),
            ({"device": "cuda:1"}, "Ray picks"),
        ]:
            with pytest.raises(ConfigError, match=message):
                ReplicatedLLM(replicas=1, **options)
