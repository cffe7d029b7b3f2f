"""Suspend and resume, asserted on graphs, records and memory as well as on results."""

import gc
import random
import weakref
from dataclasses import replace

import pytest
import torch

from loopserve import ConfigError, DeviceMemoryError, EngineStateError, SamplingParams
from tests.doubles import SimulatedGpu
from tests.driving import assert_same, finish
from tests.families import FAMILIES, MIXED_EXITS, write_family

MODES = ["persist", "offload", "recompute"]
PROMPT = "how many loops?!"  # no sum, so that the demo is unsure and its log-probabilities show any change
POOL = {"kv_cache_memory_bytes": 2**22}
any_family = pytest.mark.parametrize("family", ["ouro", "granite"])  # for rules that no model's structure touches


@pytest.fixture(params=[name for name in FAMILIES if name not in ("qwen2", "qwen3")])  # a Qwen is a Llama
def family(request):
    return request.param


def endless(tokens=24, **changes):
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "seed": 1} | changes)


def records_per_position(engine):
    return engine.info.shape.records_per_token


def started(engine, steps=9, **requests):
    for name, params in requests.items():
        engine.add_request(name, PROMPT, params)
    for _ in range(steps):
        engine.step()
    return engine


def watch_captures(engine):
    """Notes the engine's stats at each capture."""
    seen, capture = [], engine.worker.runner.capture
    engine.worker.runner.capture = lambda: (seen.append(engine.stats()), capture())
    return seen


@pytest.mark.parametrize(("stable", "keep_graphs"), [(True, False), (False, True)])
@any_family
def test_deleted_graphs_are_rebuilt_between_retained_and_waiting_work(make_llm, make_gpu, model, stable, keep_graphs):
    engine = started(make_llm(model, make_gpu(stable), **POOL).engine, a=endless())
    captures = watch_captures(engine)
    engine.add_request("b", "1+2=", endless(4))
    engine.suspend("offload", keep_graphs=keep_graphs)
    engine.resume()
    resumed = engine.stats()
    while not any(output.finished for output in engine.step()):
        assert (engine.stats().slots_used, engine.stats().waiting) == (1, 1)
    drained = engine.stats()
    assert not captures
    assert drained.graph_replays == resumed.graph_replays
    assert drained.eager_ticks > 0

    assert list(finish(engine)) == ["b"]
    assert [(stats.slots_used, stats.waiting) for stats in captures] == [(0, 1)]
    assert engine.stats().eager_ticks == drained.eager_ticks
    assert engine.stats().graph_captures == 2 * resumed.graph_captures


def test_a_pending_rebuild_outlasts_suspends_and_waits_for_preempted_requests(
    make_llm, make_gpu, family, model, tmp_path
):
    probe = make_llm(model).engine
    pool = probe.stats().record_bytes * records_per_position(probe) * 150
    model = write_family(family, tmp_path, sliding_window=99) if probe.info.shape.sliding.window else model
    engine = make_llm(model, make_gpu(), kv_cache_memory_bytes=pool).engine
    started(engine, **dict.fromkeys("ab", endless(100, min_loops=probe.num_loops)))
    while not engine.stats().preemptions:
        assert engine.has_unfinished_requests()
        engine.step()
    captures = watch_captures(engine)
    engine.suspend("offload", keep_graphs=False)
    engine.add_request("c", "1+2=", endless(2))
    engine.resume()
    for mode in ("persist", "offload"):
        engine.suspend(mode)
        engine.resume()
    assert engine.worker.runner.graphs.missing
    assert list(finish(engine)) == ["a", "b", "c"]
    assert [(stats.slots_used, stats.waiting) for stats in captures] == [(0, 1)]


@any_family
def test_deleted_graphs_are_gone_and_their_pool_is_made_anew(make_llm, make_gpu, model):
    engine = started(make_llm(model, make_gpu(), **POOL).engine, a=endless())
    graphs, buckets, captures = engine.worker.runner.graphs, engine.worker.runner.buckets.all, watch_captures(engine)
    pool, old = graphs.pool, [weakref.ref(graphs.select(bucket)) for bucket in buckets]
    engine.suspend("recompute", keep_graphs=False)
    gc.collect()
    assert [graphs.select(bucket) for bucket in buckets] == [graph() for graph in old] == [None] * len(buckets)
    assert graphs.pool is None

    engine.resume()
    assert [(stats.slots_used, stats.waiting, stats.records_free) for stats in captures] == [
        (0, 1, engine.stats().records_total)
    ]
    assert graphs.pool not in (None, pool)
    assert len(finish(engine)["a"].outputs[0].token_ids) == 24
    assert engine.stats().eager_ticks == 0


@pytest.mark.parametrize(
    ("stable", "mode", "options", "kept"),
    [
        *((True, mode, {}, True) for mode in MODES),
        (True, "persist", {"weights": "offload"}, True),
        (True, "persist", {"keep_graphs": False}, False),
        (False, "persist", {}, True),
        (False, "persist", {"weights": "offload"}, False),
        (False, "recompute", {"weights": "keep"}, False),
    ],
)
@any_family
def test_when_graphs_are_kept(make_llm, make_gpu, model, stable, mode, options, kept):
    engine = started(make_llm(model, make_gpu(stable), **POOL).engine, a=endless())
    captures = watch_captures(engine)
    engine.suspend(mode, **options)
    assert engine.worker.runner.graphs.missing != kept
    engine.resume()
    finish(engine)
    engine.step()
    assert len(captures) == (not kept)
    assert (engine.stats().eager_ticks > 0) == (mode == "persist" and not kept)


def test_capture_needs_an_empty_context_and_changes_nothing(make_llm, make_gpu, family, model, gpu_name):
    llm = make_llm(model, make_gpu(), **POOL)
    engine = started(llm.engine, a=endless())
    with pytest.raises(EngineStateError, match="while a request is live"):
        engine._capture()
    wanted = finish(engine)["a"]
    engine._wait_for_ticks()
    engine.audit()
    before, seeds = engine.stats(), torch.get_rng_state()
    engine._capture()
    engine.audit()
    assert (before.records_cached > 0) == (family != "granite")
    assert engine.stats() == replace(before, graph_captures=2 * before.graph_captures)
    assert torch.equal(torch.get_rng_state(), seeds)
    again = llm.generate(PROMPT, endless())[0]
    assert again.num_cached_tokens == (len(PROMPT) - 1) * (family != "granite")
    assert_same(again, wanted, gpu_name)


def test_host_memory_is_never_backed_up(make_llm, model):
    llm = make_llm(model)
    wanted = llm.generate(PROMPT, endless())[0]
    engine = started(llm.engine, a=endless())
    before = engine.stats()
    engine.suspend("offload", weights="offload", prefix_cache_bytes=0)
    assert engine.stats() == before
    assert engine.worker.offloader.host_kv.written_bytes == engine.worker.offloader.host_weights.written_bytes == 0
    engine.resume()
    assert_same(finish(engine)["a"], wanted)


@pytest.mark.parametrize(
    ("mode", "weights", "resident"),
    [
        ("persist", "keep", [True, True, True]),
        ("persist", "offload", [False, True, True]),
        ("offload", "keep", [True, False, False]),
        ("recompute", "offload", [False, False, False]),
        ("recompute", "discard", [False, False, False]),
    ],
)
def test_only_what_leaves_and_is_needed_again_is_saved(make_llm, make_gpu, model, mode, weights, resident):
    engine = started(make_llm(model, make_gpu(), **POOL).engine, a=endless())
    engine.suspend(mode, weights=weights)
    stats, regions, offloader = engine.stats(), engine.worker.regions, engine.worker.offloader
    assert [region.resident for region in regions] == resident
    assert offloader.host_weights.written_bytes == regions.weights.data.numel() * (weights == "offload")
    in_use = stats.records_total - stats.records_free
    assert (in_use > 0) == (mode != "recompute")
    assert stats.offloaded_bytes == in_use * stats.record_bytes * (mode == "offload")
    assert (offloader.host_kv.written_bytes > 0) == (mode == "offload")


def test_host_buffers_are_reused(make_llm):
    card = SimulatedGpu()
    engine = started(make_llm(device=card, **POOL).engine, a=endless())
    counts = []
    for _ in range(3):
        engine.suspend("offload")
        engine.resume()
        counts.append(card.host_buffers)
    assert counts == [2 + 2 + 2] * 3  # for masks, for commands and reports, and for the offloaded KV and weights


@pytest.mark.parametrize(
    ("mode", "room", "hits"),
    [
        ("persist", 0, [15, 15]),
        ("offload", 32, [15, 15]),
        ("offload", 16, [0, 15]),
        ("offload", 0, [0, 0]),
        ("recompute", 32, [0, 0]),
    ],
)
def test_which_prefixes_survive(make_llm, make_gpu, family, model, gpu_name, mode, room, hits):
    llm, prompts = make_llm(model, make_gpu(), **POOL), [PROMPT, "9" + PROMPT[1:]]
    wanted = [llm.generate(prompt, endless(6))[0] for prompt in prompts]
    llm.engine._wait_for_ticks()
    before = llm.engine.stats()
    llm.engine.suspend(mode, prefix_cache_bytes=room * records_per_position(llm.engine) * before.record_bytes)
    llm.engine.resume()
    memory = {name: getattr(before, name) for name in ("records_free", "records_cached", "offloaded_bytes")}
    assert replace(llm.engine.stats(), **memory) == before
    outputs = llm.generate(prompts, endless(6))
    assert [output.num_cached_tokens for output in outputs] == ([0, 0] if family == "granite" else hits)
    for output, reference in zip(outputs, wanted, strict=True):
        assert_same(output, reference, gpu_name)


@pytest.mark.parametrize(("stable", "kv_layout"), [(True, "alias"), (False, "alias"), (True, "copy")])
def test_suspended_at_random_steps_results_do_not_change(
    make_llm, make_gpu, family, model, gpu_name, stable, kv_layout
):
    dice = random.Random(f"{stable} {kv_layout}")
    shared = "".join(dice.choices("0123456789+", k=270 if gpu_name == "cuda" else 70))  # kernels split rows past 256
    prompts = [
        shared[: dice.choice([0, 12, 12, 270])] + f"{dice.randrange(999)}+{dice.randrange(999)}=" for _ in range(9)
    ]
    is_causal = family != "hrm_text"
    params = [
        endless(
            dice.randrange(1, 30),
            seed=index,
            n=1 + index % 2,
            temperature=index % 3,
            exit_delay=index % 2,
            exit_threshold=MIXED_EXITS.get(family),
            top_p=0.9,
            prompt_logprobs=1 if index == 2 and is_causal else None,
        )
        for index in range(9)
    ]
    options = {"dtype": "bfloat16" if gpu_name == "cuda" else "float32", **POOL}
    chunk = 50 if is_causal else len(shared) + 10
    wanted = make_llm(model, make_gpu(), max_num_batched_tokens=max(chunk, 96), **options).generate(prompts, params)
    engine = make_llm(
        model, make_gpu(stable), max_num_seqs=5, max_num_batched_tokens=chunk, kv_layout=kv_layout, **options
    ).engine

    pending, results, texts, suspends = list(range(9)), {}, {}, []
    while pending or engine.has_unfinished_requests():
        mode = MODES[len(suspends) % 3]
        engine.suspend(mode, weights=dice.choice(["keep", "offload"]), keep_graphs=dice.random() < 0.8)
        suspends.append(mode)
        engine.audit()
        engine.abort_request("doomed")
        engine.add_request("doomed", shared[:30], endless(200))
        if pending:
            engine.add_request(str(pending[0]), prompts[pending[0]], params[pending.pop(0)])
        else:
            engine.abort_request("doomed")
        engine.resume()
        for _ in range(dice.randrange(3 if pending else 14)):
            for output in engine.step():
                texts[output.request_id] = texts.get(output.request_id, "") + output.outputs[0].new_text
                results[output.request_id] = output
        if not pending:
            engine.abort_request("doomed")

    assert len(suspends) >= 12
    for index, reference in enumerate(wanted):
        assert_same(results[str(index)], reference, gpu_name)
        assert texts[str(index)] == reference.outputs[0].text
    scores = [
        [entry.logprob for at in (output.prompt_logprobs[1:] if is_causal else ()) for entry in at.values()]
        for output in (results["2"], wanted[2])
    ]
    assert scores[0] == pytest.approx(scores[1], rel=0, abs=0 if gpu_name == "cuda" else 1e-4)


@any_family
def test_results_that_a_suspend_drains_come_from_a_later_step(make_llm, make_gpu, model):
    engine = make_llm(model, make_gpu(), **POOL).engine
    engine.add_request("a", PROMPT, endless(2, exit_trace=[1, 1]))
    while not engine.step():
        pass
    engine.suspend("recompute")
    assert engine.stats().waiting == 0
    assert engine.has_unfinished_requests()
    engine.resume()
    (output,) = engine.step()
    assert output.finished
    assert not engine.has_unfinished_requests()


@any_family
def test_every_call_in_every_state_is_a_transition_a_no_op_or_a_clear_error(make_llm, make_gpu, model):
    llm = make_llm(model, make_gpu(), **POOL)
    engine = started(llm.engine, a=endless())
    engine.resume()
    for wrong in ({"mode": "sleep"}, {"weights": "drop"}, {"keep_graphs": 1}, {"prefix_cache_bytes": -1}):
        with pytest.raises(ConfigError, match=next(iter(wrong))):
            engine.suspend(**wrong)
    assert not engine.is_suspended

    engine.suspend("offload")
    before = engine.stats()
    engine.suspend("offload")
    with pytest.raises(EngineStateError, match="already suspended"):
        engine.suspend("recompute")
    with pytest.raises(ConfigError, match="tag"):
        engine.resume(["kv"])
    engine.resume(["weights"])
    engine.resume(["weights"])
    assert [region.resident for region in engine.worker.regions] == [True, False, False]
    for call in (engine.step, lambda: llm.generate(PROMPT)):
        with pytest.raises(EngineStateError, match="suspended"):
            call()
    assert engine.stats() == before
    engine.resume(["kv_cache"])
    engine.resume()
    assert list(finish(engine)) == ["a"]

    started(engine, b=endless()).suspend("offload")
    llm.close()
    assert not any(region.resident for region in engine.worker.regions)
    assert engine.worker.offloader.host_kv.held_bytes == engine.worker.offloader.host_weights.held_bytes == 0


def assert_resume_fails_cleanly_then_works(llm, take_memory, return_memory, gpu_name):
    wanted = llm.generate(PROMPT, endless())[0]
    engine = started(llm.engine, a=endless())
    engine.suspend("offload")
    before = engine.stats()
    take_memory()
    for _ in range(2):
        with pytest.raises(DeviceMemoryError, match="still suspended"):
            engine.resume()
        assert engine.is_suspended
        assert not any(region.resident for region in engine.worker.regions)
        assert engine.stats() == before
    return_memory()
    engine.resume()
    assert_same(finish(engine)["a"], wanted, gpu_name)


@any_family
def test_a_resume_that_finds_the_memory_taken_can_be_tried_again(make_llm, model):
    card = SimulatedGpu()
    llm = make_llm(model, card, **POOL)
    needed = card.used
    assert_resume_fails_cleanly_then_works(
        llm, lambda: setattr(card, "size", needed - 1), lambda: setattr(card, "size", needed), "simulated"
    )


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("gpu_name", ["cuda"])
@pytest.mark.parametrize("stable", [True, False])
@pytest.mark.parametrize("family", ["ouro", "llama", "granite"])
def test_a_resume_on_a_full_card_can_be_tried_again(make_llm, make_gpu, model, stable, gpu_name):
    """The trainer's tensors are only dropped, so they stay in PyTorch's cache until the resume empties it."""
    llm, trainer = make_llm(model, make_gpu(stable), kv_cache_memory_bytes=2**31), []

    def fill():
        trainer.append(torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda"))

    assert_resume_fails_cleanly_then_works(llm, fill, trainer.clear, gpu_name)


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("gpu_name", ["cuda"])
@pytest.mark.parametrize("stable", [True, False])
def test_the_driver_gets_the_memory_back(make_llm, make_gpu, stable, gpu_name):
    llm = make_llm(device=make_gpu(stable), kv_cache_memory_bytes=2**31)
    llm.generate(PROMPT, endless())
    awake, asleep = torch.cuda.mem_get_info()[0], []
    for _ in range(4):
        llm.engine.suspend("recompute", keep_graphs=False)
        asleep.append(torch.cuda.mem_get_info()[0])
        llm.engine.resume()
    llm.close()
    assert min(asleep) >= awake + 2**31
    assert asleep[-1] >= asleep[1]
    assert torch.cuda.mem_get_info()[0] >= asleep[-1]
