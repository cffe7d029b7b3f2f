"""Suspend, resume and weight updates: the replicas that serve always hold the same weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, ConfigError, DeviceMemoryError, EngineStateError, SamplingParams
from loopserve.config import EngineConfig
from loopserve.replicas.messages import deserialize, serialize
from tests.checkpoints import DEMO
from tests.driving import assert_same, finish
from tests.packed import widened, write_packed

PROMPTS = ["12+34=", "96+149-30="]
GREEDY = SamplingParams(temperature=0, max_tokens=4)
WEIGHTS = load_file(DEMO / "model.safetensors")
CHANGE = {"lm_head.weight": WEIGHTS["lm_head.weight"].roll(1, 0)}


@pytest.fixture
def assert_serves(make_llm):
    def check(llm, change, version):
        alone = make_llm()
        if change:
            alone.engine.update_weights(change)
        for output, wanted in zip(llm.generate(PROMPTS, GREEDY), alone.generate(PROMPTS, GREEDY), strict=True):
            assert_same(output, wanted)
            assert [span["version"] for span in output.outputs[0].weight_versions] == [version]

    return check


def suspended(actors):
    return [actor.engine.is_suspended for actor in actors]


def lacks_memory(*_, **__):
    raise DeviceMemoryError("out of memory")


@pytest.mark.parametrize("mode", ["persist", "offload", "recompute"])
def test_every_replica_suspends_and_resumes(make_replicated, assert_serves, mode):
    llm, actors = make_replicated()
    llm.suspend(mode, weights="offload", keep_graphs=False)
    assert [actor.engine.suspend_manager.suspension for actor in actors] == [(mode, "offload", False)] * 2
    with pytest.raises(EngineStateError, match="suspended"):
        llm.generate(PROMPTS)
    with pytest.raises(EngineStateError, match="already suspended"):
        llm.suspend(mode, weights="keep")
    llm.resume(["weights"])
    assert llm.is_suspended and suspended(actors) == [True, True]
    llm.resume()
    assert not llm.is_suspended
    assert_serves(llm, None, 0)
    assert all(stats.records_cached for stats in llm.stats())
    llm.reset_prefix_cache()
    assert not any(stats.records_cached for stats in llm.stats())


def test_a_refused_suspend_is_undone_everywhere(make_replicated, monkeypatch):
    llm, actors = make_replicated()
    with pytest.raises(ConfigError, match="mode must be"):
        llm.suspend("nap")
    monkeypatch.setattr(actors[1].engine, "suspend", lacks_memory)
    with pytest.raises(DeviceMemoryError):
        llm.suspend()
    assert suspended(actors) == [False, False]


def test_a_replica_that_cannot_wake_holds_back_the_update_for_all(make_replicated, assert_serves, monkeypatch):
    llm, actors = make_replicated()
    llm.suspend()
    with monkeypatch.context() as patch:
        patch.setattr(actors[1].engine.suspend_manager, "resume", lacks_memory)
        for call in (lambda: llm.update_weights(CHANGE), llm.resume):
            with pytest.raises(DeviceMemoryError):
                call()
    assert suspended(actors) == [False, True]
    with pytest.raises(EngineStateError, match="suspended"):
        llm.generate(PROMPTS)
    llm.resume()
    assert [stats.weight_version for stats in llm.stats()] == [0, 0]
    assert_serves(llm, None, 0)


def through_one_buffer(weights):
    buffer = torch.empty(max(tensor.numel() for tensor in weights.values()))
    for name, tensor in weights.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("form", ["mapping", "stream", "folder"])
def test_a_training_step(make_replicated, assert_serves, tmp_path, form):
    llm, actors = make_replicated()
    new = WEIGHTS | CHANGE
    save_file(new, tmp_path / "model.safetensors")
    llm.suspend("recompute", weights="discard")
    llm.update_weights({"mapping": new, "stream": through_one_buffer(new), "folder": tmp_path}[form])
    assert suspended(actors) == [True, True]
    llm.resume()
    assert_serves(llm, CHANGE, 1)
    assert all(actor.results for actor in actors)


@pytest.mark.parametrize("holds_packed", [True, False])
def test_a_packed_checkpoint_reaches_the_replicas(make_replicated, make_llm, tmp_path, holds_packed):
    old, new = write_packed(tmp_path / "old", "mixed"), write_packed(tmp_path / "new", "mixed", seed=1)
    llm, _ = make_replicated(1, old if holds_packed else widened(old))
    llm.update_weights(new)
    params = SamplingParams(max_tokens=3, seed=0)
    assert_same(llm.generate("hello", params)[0], make_llm(new).generate("hello", params)[0])


def test_a_bad_update_writes_nothing(make_replicated, assert_serves, tmp_path):
    llm, actors = make_replicated()
    llm.suspend()
    good = next(iter(CHANGE.items()))
    for source, message in [
        (iter([good, ("nothing", torch.ones(1))]), "no part of the model"),
        (iter([good, ("model.norm.weight", torch.ones(0))]), "has shape"),
        (iter([good, ("model.norm.weight", torch.ones(1, device="meta"))]), "meta device"),
        (iter([good, ("model.norm.weight", torch.ones(1).to_sparse())]), "sparse"),
        (iter([good, "model.norm.weight"]), "a name and a tensor"),
        ({}, "no weights"),
        (tmp_path / "absent", "not a folder"),
        (5, "the weights must be"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            llm.update_weights(source)
    assert [actor.engine.suspend_manager.asleep for actor in actors] == [{"weights", "kv_cache"}] * 2
    llm.resume()
    assert [stats.weight_version for stats in llm.stats()] == [0, 0]
    assert_serves(llm, None, 0)


@pytest.mark.parametrize("method", ["status", "suspend", "update_weights", "resume"])
def test_the_others_go_on_wherever_one_is_lost(make_replicated, assert_serves, method):
    llm, actors = make_replicated()
    actors[0].die_in(method)
    llm.suspend()
    llm.update_weights(CHANGE)
    llm.resume()
    assert_serves(llm, CHANGE, 1)
    assert len(llm.stats()) == 1


def test_a_replica_that_alone_refuses_an_update_is_dropped(make_replicated, assert_serves, monkeypatch):
    llm, actors = make_replicated()
    monkeypatch.setattr(actors[0].engine, "update_weights", lacks_memory)
    llm.update_weights(CHANGE)
    assert actors[0].killed
    assert_serves(llm, CHANGE, 1)


def test_a_failed_engine_is_dropped(make_replicated, assert_serves):
    llm, actors = make_replicated()
    actors[0].engine._out_of_service = "the engine has failed"
    assert_serves(llm, None, 0)
    assert actors[0].killed


@pytest.mark.parametrize(
    "tensor",
    [torch.tensor(2.0), torch.rand(3, 4).bfloat16().T, torch.rand(8)[::8], torch.nn.Parameter(torch.rand(2).double())],
)
def test_a_serialized_tensor_keeps_dtype_shape_and_values(tensor):
    _, copy = deserialize(next(serialize({"name": tensor}, EngineConfig(), None)))
    assert copy.dtype == tensor.dtype and torch.equal(copy, tensor)


def test_requests_wait_through_a_suspend_and_control_waits_for_started_ones(make_replicated):
    llm, actors = make_replicated()
    engine = llm.engine
    llm.suspend()
    engine.add_request("a", "1+1=", SamplingParams(max_tokens=20, ignore_eos=True))
    with pytest.raises(EngineStateError, match="suspended"):
        engine.step()
    llm.resume()
    for _ in range(3):
        engine.step()
    assert (engine.is_suspended, engine.weights_complete, engine.stats().slots_used) == (False, True, 1)
    with pytest.raises(EngineStateError, match="unfinished requests"):
        llm.suspend()
    assert len(finish(engine)["a"].outputs[0].token_ids) == 20
    assert not any(actor.killed for actor in actors)
