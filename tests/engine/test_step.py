"""The tick and the queue of ticks, seen through the engine's counters."""

import gc
import signal
import threading
import weakref

import pytest
import torch

from loopserve import EngineStateError, SamplingParams
from loopserve.engine.request import Request
from loopserve.ops import reference
from loopserve.scheduler import prefill
from tests.doubles import SimulatedGpu
from tests.driving import assert_same, finish, write_unchecked

SUM, WORKING = "96+149-30=", "245-30=215"
GREEDY = SamplingParams(temperature=0)
ENDLESS = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)


def test_a_token_costs_only_the_loops_that_it_ran(make_llm, device):
    llm = make_llm(device=device)
    (sample,) = llm.generate(SUM, GREEDY)[0].outputs
    assert (sample.text, sample.finish_reason, sample.token_ids[-1]) == (WORKING, "stop", 256)
    assert len(set(sample.exit_depths)) > 1
    llm.engine._wait_for_ticks()  # ticks that ran ahead of the EOS computed nothing
    wanted = [len(SUM) + sum(depth >= loop for depth in sample.exit_depths[1:]) for loop in (1, 2, 3, 4)]
    assert list(llm.engine.stats().rows_per_depth) == wanted


def test_the_device_stops_at_the_length_limit_and_at_a_stop_token(make_llm, device):
    llm = make_llm(device=device, enable_prefix_caching=False)
    settings = [{"max_tokens": 3}, {"stop_token_ids": [ord("-")]}, {"max_tokens": 1}]
    outputs = llm.generate([SUM] * 3, [SamplingParams(temperature=0, **change) for change in settings])
    samples = [output.outputs[0] for output in outputs]
    assert [(s.text, len(s.token_ids), s.finish_reason, s.stop_reason) for s in samples] == [
        ("245", 3, "length", None),
        ("245", 4, "stop", ord("-")),
        ("2", 1, "length", None),
    ]
    llm.engine._wait_for_ticks()
    assert llm.engine.stats().rows_per_depth[0] == 3 * len(SUM) + 2 + 3


def test_sequences_at_different_depths_share_a_tick(make_llm):
    engine = make_llm().engine
    for name, depth in (("a", 1), ("b", 4)):
        engine.add_request(name, SUM, SamplingParams(max_tokens=9, ignore_eos=True, exit_trace=[depth] * 9))
    for _ in range(4 + 3):
        engine.step()
    assert engine.worker.runner.state.report.loops[:2].tolist() == [1, 3]


def test_the_host_never_waits_for_the_tick_that_it_has_just_launched(make_llm):
    card = SimulatedGpu()
    engine = make_llm(device=card).engine
    engine.add_request("a", SUM, ENDLESS)
    for _ in range(10):
        engine.step()
        assert sum(map(callable, card.queued)) == card.run_ahead - 1


def test_all_graphs_exist_before_the_first_request(make_llm, device):
    llm = make_llm(device=device)
    ready = llm.engine.stats()
    assert ready.ticks == ready.records_peak == 0
    assert ready.graph_captures == (0 if device == "cpu" else len(llm.engine.worker.runner.buckets.all))
    llm.generate([f"{n}+{n * 7}-1=" for n in range(1, 70)], GREEDY)
    stats = llm.engine.stats()
    assert stats.graph_captures == ready.graph_captures
    assert stats.eager_ticks == (stats.ticks if device == "cpu" else 0)


def test_a_long_prompt_does_not_starve_decoding(make_llm, device):
    engine = make_llm(device=device, max_num_batched_tokens=8).engine
    engine.add_request("short", "1+2=", SamplingParams(max_tokens=200, ignore_eos=True, exit_trace=[2] * 200))
    engine.add_request("long", [ord("1")] * 160, SamplingParams(max_tokens=1))
    latest, steps = {}, 0
    while "long" not in latest:
        latest |= {output.request_id: output.outputs[0] for output in engine.step()}
        steps += 1
    assert steps >= 4 * 160 / 8
    assert len(latest["short"].token_ids) >= (steps - 4) // 2


def test_prompt_rows_that_nothing_reads_stop_at_the_last_layers_kv(make_llm, device, model, monkeypatch):
    engine = make_llm(model, device, max_num_batched_tokens=160, async_scheduling=False).engine
    state, shape = engine.worker.runner.state, engine.info.shape
    counts = state.stage_counts if shape.has_coda else state.counts

    def run():
        engine.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, ignore_eos=True)
        engine.add_request("long", [7 * position % 60 for position in range(150)], params)
        outputs, skipped = [], 0
        while engine.has_unfinished_requests():
            outputs += engine.step()
            skipped += int(counts.computed - counts.read)
        return outputs[-1], skipped

    output, skipped = run()
    assert skipped == (0 if shape.mamba.layers else 150 - prefill.PROMPT_TILE)
    monkeypatch.setattr(prefill, "PROMPT_TILE", 150)  # so that all rows stay with the last one
    whole, skipped = run()
    assert skipped == 0
    assert_same(output, whole, device)


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 5, 12])
def test_an_id_can_be_reused_at_once_after_an_abort(make_llm, device, steps):
    llm = make_llm(device=device, max_num_seqs=2)
    wanted, engine = llm.generate("7+8=", GREEDY)[0], llm.engine
    engine.add_request("a", SUM, SamplingParams(n=3, max_tokens=50, ignore_eos=True))
    for _ in range(steps):
        engine.step()
    last = engine.abort_request("a")
    assert last.finished
    assert [sample.finish_reason for sample in last.outputs] == ["abort"] * 3
    stats = engine.stats()
    assert (stats.slots_used, stats.waiting, stats.records_free + stats.records_cached) == (0, 0, stats.records_total)
    assert not engine.has_unfinished_requests()
    assert engine.abort_request("a") is None

    engine.add_request("a", "7+8=", GREEDY)
    assert_same(finish(engine)["a"], wanted, device)


def test_outputs_are_snapshots_whose_new_output_adds_up(make_llm, device):
    engine = make_llm(device=device).engine
    engine.add_request("a", "483-12+443-7+75=", SamplingParams(temperature=0, stop=["4-7+7", "never"]))
    seen = []
    while engine.has_unfinished_requests():
        seen += engine.step()
    samples = [output.outputs[0] for output in seen]
    assert [output.finished for output in seen] == [False] * (len(seen) - 1) + [True]
    assert (samples[-1].text, samples[-1].stop_reason) == ("471+443-7+75=91", "4-7+7")
    for count, sample in enumerate(samples, 1):
        assert sample.text == "".join(earlier.new_text for earlier in samples[:count])
        assert sample.token_ids == [token for earlier in samples[:count] for token in earlier.new_token_ids]
        assert len(sample.exit_depths) == len(sample.token_logprobs) == len(sample.token_ids)


def test_generate_leaves_other_requests_outputs_for_step(make_llm):
    llm = make_llm()
    llm.engine.add_request("0", "1+1=", GREEDY)
    assert llm.generate(SUM, GREEDY)[0].outputs[0].text == WORKING
    assert llm.engine.has_unfinished_requests()
    assert finish(llm.engine)["0"].outputs[0].text == "2"


def test_ctrl_c_inside_a_tick_leaves_a_working_engine(make_llm, monkeypatch):
    assert threading.current_thread() is threading.main_thread()
    llm, decide_exits = make_llm(), reference.decide_exits
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                reference, "decide_exits", lambda *args: (signal.raise_signal(signal.SIGINT), decide_exits(*args))
            )
            llm.generate([SUM, "1+2="], ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert llm.engine.stats().slots_used == 0
    assert llm.generate(SUM, GREEDY)[0].outputs[0].text == WORKING


def test_a_failed_tick_takes_the_engine_out_of_service(make_llm, monkeypatch):
    llm = make_llm()
    monkeypatch.setattr(reference, "decide_exits", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate(SUM)
    with pytest.raises(EngineStateError, match="has failed"):
        llm.engine.step()


def test_logits_that_are_not_finite_end_that_sample_alone(make_llm, device):
    llm = make_llm(device=device)
    embedding = llm.engine.worker.spec.embedding.clone()
    embedding[ord("x")] = torch.nan
    write_unchecked(llm.engine, "model.embed_tokens.weight", embedding)
    broken, fine = (output.outputs[0] for output in llm.generate(["x+1=", SUM], GREEDY))
    assert (broken.finish_reason, broken.token_ids) == ("error", [])
    assert "not finite" in broken.stop_reason
    assert fine.text == WORKING


def test_the_callers_torch_modes_do_not_reach_the_engine(make_llm):
    wanted = make_llm().generate(SUM, GREEDY)[0]
    with torch.inference_mode():
        llm = make_llm()
    with torch.autocast("cpu", torch.bfloat16):
        assert llm.generate(SUM, GREEDY)[0].outputs == wanted.outputs


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(make_llm, device, dtype):
    llm = make_llm(device=device, dtype=dtype)
    assert llm.engine.stats().record_bytes == 1024
    assert llm.chat([{"role": "user", "content": "96 + 149 - 30"}], GREEDY)[0].outputs[0].text == WORKING


def test_leaving_the_context_releases_everything(make_llm):
    card = SimulatedGpu()
    with make_llm(device=card) as llm:
        llm.engine.add_request("a", SUM, ENDLESS)
        llm.engine.step()
    assert card.used == 0
    assert llm.engine.worker.runner.graphs.pool is None
    assert not llm.engine.has_unfinished_requests()
    llm.close()
    for call in (llm.engine.step, llm.engine.resume, llm.engine.suspend, lambda: llm.generate(SUM)):
        with pytest.raises(EngineStateError, match="closed"):
            call()


def test_a_finished_request_is_freed_without_a_garbage_collection(make_llm):
    engine = make_llm(device="simulated").engine
    engine.add_request("a", SUM, GREEDY)
    request = weakref.ref(engine._requests["a"])
    data = weakref.ref(request().samples[0].data)
    gc.disable()
    try:
        finish(engine)
        assert engine.scheduler.in_flight, "ticks that were planned for it must still be queued"
        assert (request(), data()) == (None, None)
    finally:
        gc.enable()


def test_ctrl_c_while_outputs_are_built_loses_no_request(make_llm, monkeypatch):
    engine, report, calls = make_llm().engine, Request.report, []

    def interrupted_once(request):
        calls.append(request)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return report(request)

    monkeypatch.setattr(Request, "report", interrupted_once)
    for name in "ab":
        engine.add_request(name, "1+1=", SamplingParams(max_tokens=1))
    with pytest.raises(KeyboardInterrupt):
        finish(engine)
    assert finish(engine).keys() == {"a", "b"}


def test_a_release_that_fails_part_way_takes_the_engine_out_of_service(make_llm):
    engine = make_llm(device="simulated").engine
    engine.worker.regions.work.release = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.suspend()
    with pytest.raises(EngineStateError, match="has failed"):
        engine.step()
    del engine.worker.regions.work.release
