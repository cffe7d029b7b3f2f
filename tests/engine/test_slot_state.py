"""The state that a hybrid's Mamba layers keep in each slot."""

import pytest
import torch

from loopserve import DeviceMemoryError, SamplingParams
from tests.doubles import BUDGET, SimulatedGpu
from tests.driving import assert_same, finish

PARAMS = SamplingParams(max_tokens=10, ignore_eos=True, seed=1)
PROMPT = "a prompt of several chunks"


@pytest.fixture
def granite(checkpoints):
    return checkpoints("granite")


def state_of(engine):
    engine.worker.platform.synchronize()
    mamba = engine.worker.runner.state.mamba
    return (
        torch.cat([each.flatten(1) for each in (mamba.conv_states, mamba.ssm_states, mamba.recent)], 1)
        .view(torch.int32)
        .cpu()
    )


def test_a_reused_slot_starts_anew(make_llm, granite, device):
    (wanted,) = make_llm(granite, device).generate(PROMPT, PARAMS)
    llm = make_llm(granite, device, max_num_seqs=1)
    llm.generate("another", PARAMS)
    with llm.engine.worker.platform.active():
        llm.engine.worker.platform.synchronize()
        for buffer in llm.engine.worker.runner.state.mamba[1:3]:
            buffer.fill_(torch.nan)
    assert_same(llm.generate(PROMPT, PARAMS)[0], wanted, device)


def test_other_slots_padding_and_capture_leave_a_state_alone(make_llm, granite, make_gpu):
    engine = make_llm(granite, make_gpu()).engine
    engine.add_request("short", PROMPT, SamplingParams(max_tokens=2, ignore_eos=True))
    engine.add_request("long", PROMPT, SamplingParams(max_tokens=30, ignore_eos=True))
    while not any(output.finished for output in engine.step()):
        pass
    before = state_of(engine)
    finish(engine)
    engine._wait_for_ticks()
    after = state_of(engine)
    assert (before != after).any(1).nonzero().flatten().tolist() == [1]
    engine._capture()
    assert torch.equal(state_of(engine), after)


def test_offload_moves_the_states_in_use_and_no_others(make_llm, granite, make_gpu):
    engine = make_llm(granite, make_gpu()).engine
    engine.add_request("a", PROMPT, PARAMS)
    engine.step()
    engine._wait_for_ticks()
    before, saved = state_of(engine), []
    for name in ("b", None):
        earlier = engine.worker.offloader.host_kv.written_bytes - engine.stats().offloaded_bytes
        engine.suspend("offload")
        saved.append(engine.worker.offloader.host_kv.written_bytes - engine.stats().offloaded_bytes - earlier)
        engine.resume()
        if name:
            assert torch.equal(state_of(engine)[0], before[0])
            engine.add_request(name, "b", PARAMS)
            engine.step()
    assert 1 <= (saved[1] - saved[0]) / before[0].nbytes < 1.1


@pytest.mark.parametrize("chunk", [1, 7, 96])
def test_chunking_and_preemption_change_nothing(make_llm, granite, device, chunk):
    prompts, params = [PROMPT, PROMPT[::-1], "x"], SamplingParams(max_tokens=40, ignore_eos=True, seed=1, n=2)
    llm = make_llm(granite, device)
    wanted, pool = llm.generate(prompts, params), 110 * llm.engine.stats().record_bytes
    llm = make_llm(granite, device, max_num_batched_tokens=chunk, kv_cache_memory_bytes=pool)
    for output, reference in zip(llm.generate(prompts, params), wanted, strict=True):
        assert_same(output, reference, device)
    stats = llm.engine.stats()
    assert stats.preemptions
    assert (stats.prefix_hit_tokens, stats.records_cached) == (0, 0)


def test_slots_are_fewer_where_their_states_would_take_most_of_the_memory(make_llm, granite):
    wide = {"load_format": "dummy", "hf_overrides": {"mamba_d_state": 256}, "max_model_len": 8}
    with pytest.raises(DeviceMemoryError, match="lower max_num_seqs"):
        make_llm(granite, SimulatedGpu(), **wide, max_num_seqs=4096, max_num_batched_tokens=8)
    engine = make_llm(granite, SimulatedGpu(), **wide, max_num_seqs=None, max_num_batched_tokens=8).engine
    mamba = engine.worker.runner.state.mamba
    # The states may take half the budget. With the other buffers that is more than half, so the slots are halved.
    assert BUDGET // 4 - 2**20 < mamba.conv_states.nbytes + mamba.ssm_states.nbytes + mamba.recent.nbytes <= BUDGET // 4
    assert len(engine.scheduler.free_slots) == len(mamba.ssm_states)
