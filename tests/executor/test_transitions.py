"""Suspend, resume and weight updates, with the state asserted on every rank."""

import pytest
from safetensors.torch import load_file, save_file

from loopserve import CheckpointError, ConfigError, DeviceMemoryError, EngineStateError
from tests.checkpoints import DEMO
from tests.driving import assert_same, finish
from tests.executor.ranks import LAYOUTS, PP2, PROMPT, TP2, TP2_PP2, endless, fail_once, on_all, on_ranks, start

AWAKE, GONE = [True] * 3, [False] * 3
FEW_BUCKETS = {"max_num_seqs": 2, "max_num_batched_tokens": 14}


@pytest.fixture
def wanted(make_llm):
    return make_llm().generate(PROMPT, endless())[0]


@pytest.fixture
def new_weights(tmp_path):
    """A folder that loads as a checkpoint too."""
    tensors = {name: tensor.float() * 1.1 for name, tensor in load_file(DEMO / "model.safetensors").items()}
    save_file(tensors, tmp_path / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((DEMO / name).read_bytes())
    return tmp_path, tensors


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_mode_in_mid_prompt_and_in_mid_token(make_group, wanted, layout):
    engine = make_group(layout, device="simulated", **FEW_BUCKETS).engine
    captures = on_ranks(engine, "captures")
    engine.add_request("a", PROMPT, endless())
    for steps in (1, 12):
        for mode, resident in (("persist", AWAKE), ("offload", GONE), ("recompute", GONE)):
            start(engine, steps if mode == "persist" else 1)
            before = on_ranks(engine, "offloaded_bytes")
            engine.suspend(mode)
            stats = engine.stats()
            in_use = stats.records_total - stats.records_free
            assert (in_use > 0, stats.slots_used) == ((False, 0) if mode == "recompute" else (True, 1))
            saved = in_use * stats.record_bytes * (mode == "offload")
            assert on_ranks(engine, "offloaded_bytes") == [count + saved for count in before]
            assert (on_all(engine, "resident"), on_all(engine, "has_graphs")) == (resident, True)
            assert sorted(engine.suspend_manager.asleep) == (
                ["kv_cache"] if mode == "persist" else ["kv_cache", "weights"]
            )
            engine.resume(["weights"])
            assert on_all(engine, "resident") == [True, *resident[1:]]
            engine.resume()
            assert (on_all(engine, "resident"), sorted(engine.suspend_manager.asleep)) == (AWAKE, [])
    assert_same(finish(engine)["a"], wanted)
    assert (on_ranks(engine, "captures"), on_all(engine, "eager_ticks")) == (captures, 0)
    assert (engine.stats().guesses_made > 0) == (layout == TP2)


def test_a_pipeline_refuses_speculation(make_group):
    with pytest.raises(ConfigError, match="speculation does not run in a pipeline"):
        make_group(PP2, speculate=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_graphs_are_deleted_and_captured_together(make_group, wanted, layout):
    engine = make_group(layout, device="simulated", **FEW_BUCKETS).engine
    once = on_ranks(engine, "captures")
    start(engine, a=endless())
    engine.suspend("persist")
    assert on_all(engine, "has_graphs")
    engine.resume()

    engine.suspend("recompute", keep_graphs=False)
    assert not on_all(engine, "has_graphs")
    engine.resume()
    assert on_ranks(engine, "captures") == [2 * count for count in once]

    start(engine, 3)
    engine.suspend("offload", keep_graphs=False)
    engine.add_request("b", "1+2=", endless(2))
    engine.resume()
    replays = on_all(engine, "replays")
    while not (done := [output for output in engine.step() if output.finished]):
        assert (engine.stats().slots_used, engine.stats().waiting) == (1, 1)
    assert_same(done[0], wanted)
    assert (on_all(engine, "has_graphs"), on_all(engine, "replays")) == (False, replays)
    eager = on_all(engine, "eager_ticks")
    assert list(finish(engine)) == ["b"]
    assert on_all(engine, "eager_ticks") == eager > 0
    assert on_ranks(engine, "captures") == [3 * count for count in once]


def test_one_rank_that_cannot_keep_its_addresses_deletes_all_graphs(make_group):
    engine = make_group(TP2, device=["simulated", "unstable"], **FEW_BUCKETS).engine
    engine.suspend("recompute")
    assert not on_all(engine, "has_graphs")


def test_a_step_that_fails_on_one_rank_is_rolled_back_on_all(make_group, wanted):
    engine = make_group(TP2_PP2, device="simulated", **FEW_BUCKETS).engine
    start(engine, a=endless())
    fail_once(engine, 3, "platform.host_buffer")
    with pytest.raises(DeviceMemoryError, match="rank 3: on purpose"):
        engine.suspend("offload", keep_graphs=False)
    state = [on_all(engine, name) for name in ("resident", "has_graphs", "offloaded_bytes")]
    assert (engine.is_suspended, engine.suspend_manager.asleep, state) == (False, set(), [AWAKE, True, 0])

    start(engine, 3)
    engine.suspend("offload")
    fail_once(engine, 2, "regions.work.restore")
    with pytest.raises(DeviceMemoryError, match=r"rank 2: .* still suspended"):
        engine.resume()
    assert (on_all(engine, "resident"), sorted(engine.suspend_manager.asleep)) == (GONE, ["kv_cache", "weights"])
    engine.resume()

    start(engine, 3)
    engine.suspend("recompute", keep_graphs=False)
    fail_once(engine, 1, "platform.capture")
    with pytest.raises(DeviceMemoryError, match="rank 1: on purpose"):
        engine.resume()
    assert not on_all(engine, "has_graphs")
    assert_same(finish(engine)["a"], wanted)
    assert (on_all(engine, "has_graphs"), on_all(engine, "eager_ticks")) == (True, 0)


def test_a_start_that_fails_on_one_rank_names_it_and_frees_the_workers(make_group, groups):
    groups(2).timeout = 120
    groups(2).call(lambda: None, "fail_once", 1, "load_weights", "DeviceMemoryError")
    with pytest.raises(DeviceMemoryError, match="rank 1: on purpose"):
        make_group(TP2)
    assert groups(2).failure is None
    assert len(make_group(TP2).generate(PROMPT, endless(2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize("form", ["mapping", "stream", "folder"])
def test_new_weights_reach_every_rank(make_group, make_llm, new_weights, form):
    folder, tensors = new_weights
    llm = make_group(TP2_PP2, device="simulated", **FEW_BUCKETS)
    llm.generate(PROMPT, endless(1))
    llm.engine.suspend("recompute", weights="discard")
    assert (on_all(llm.engine, "resident"), on_all(llm.engine, "saved_weights")) == (GONE, 0)
    llm.engine.update_weights({"mapping": tensors, "stream": iter(tensors.items()), "folder": folder}[form])
    assert on_all(llm.engine, "resident") == [True, False, False]
    llm.engine.resume()
    assert_same(llm.generate(PROMPT, endless(3))[0], make_llm(folder).generate(PROMPT, endless(3))[0])
    assert llm.engine.stats().weight_version == 1


def test_an_update_that_one_rank_cannot_take_changes_none(make_group, make_llm, wanted, new_weights):
    folder, tensors = new_weights
    llm = make_group(TP2_PP2)
    engine, old = llm.engine, on_ranks(llm.engine, "weights")
    with pytest.raises(CheckpointError, match="shape"):
        engine.update_weights(tensors | {"model.layers.1.mlp.up_proj.weight": tensors["model.norm.weight"]})
    fail_once(engine, 3, "stage_weight")
    with pytest.raises(DeviceMemoryError, match="rank 3: on purpose"):
        engine.update_weights(tensors)
    assert (on_ranks(engine, "weights"), engine.stats().weight_version) == (old, 0)
    assert on_ranks(engine, "staged")[1:] == [0] * 3
    assert_same(llm.generate(PROMPT, endless())[0], wanted)

    def breaking():
        yield from list(tensors.items())[:8]
        raise OSError("the trainer has gone")

    with pytest.raises(OSError, match="trainer"):
        engine.update_weights(breaking())
    with pytest.raises(EngineStateError, match="incomplete"):
        llm.generate(PROMPT)
    engine.update_weights(list(tensors.items())[8:])
    assert all(now != before for now, before in zip(on_ranks(engine, "weights"), old, strict=True))
    assert_same(llm.generate(PROMPT, endless(3))[0], make_llm(folder).generate(PROMPT, endless(3))[0])
