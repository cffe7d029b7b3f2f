"""A request gives one result whatever else the engine does, and the audit notices when its state is wrong."""

import pytest

from loopserve import SamplingParams
from tests.driving import assert_same, finish

ALONE = {"max_num_seqs": 1, "enforce_eager": True, "async_scheduling": False, "enable_prefix_caching": False}
TRACE = [4, 1, 4, 2, 1, 3]


def params(**changes):
    return SamplingParams(**{"temperature": 1.5, "seed": 3, "max_tokens": 6, "ignore_eos": True} | changes)


def rows_of(output):
    """The positions that ran loop 1, 2, 3 and 4."""
    loops = [4] * len(output.prompt_token_ids) + output.outputs[0].exit_depths[1:]
    return [sum(count > depth for count in loops) for depth in range(4)]


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_layout": "copy"}, {"max_num_batched_tokens": 5, "command_route": "copy"}],
    ids=["alias", "copy", "chunked"],
)
def test_staggered_arrivals_give_the_same_results_from_the_same_rows(make_llm, device, options):
    prompts = ["12+34=", "96+149-30=", "512-87+260-5=", "7+8="]
    settings = [params(temperature=0), params(), params(exit_delay=1), params(exit_trace=TRACE)]
    wanted = make_llm(device=device, **ALONE).generate(prompts, settings)
    engine = make_llm(device=device, **options).engine
    for prompt, setting in zip(prompts, settings, strict=True):
        engine.add_request(prompt, prompt, setting)
        assert not any(output.finished for output in engine.step())
    found = finish(engine)
    for prompt, reference in zip(prompts, wanted, strict=True):
        assert_same(found[prompt], reference, device)
    stats = engine.stats()
    assert list(stats.rows_per_depth) == [sum(rows) for rows in zip(*map(rows_of, wanted), strict=True)]
    assert stats.ticks == (stats.eager_ticks if device == "cpu" else stats.graph_replays)


@pytest.mark.gpu
def test_a_prompt_in_one_large_tick_gives_the_bits_of_small_chunks(make_llm, tiny_llama):
    """Only above 256 rows does the GEMM that ends a branch add it to the residual stream."""
    prompt, setting = [7 * position % 60 for position in range(400)], params(logprobs=3)
    small, large = (
        make_llm(tiny_llama, "cuda", dtype="bfloat16", max_num_batched_tokens=rows, **ALONE) for rows in (96, 400)
    )
    assert large.engine.worker.spec.has_plain_residual
    assert_same(*(llm.generate(prompt, setting)[0] for llm in (small, large)), "cuda")


def test_a_reused_id_and_slot_get_nothing_from_the_ticks_still_queued(make_llm, device):
    (wanted,) = make_llm(device=device, **ALONE).generate("512-87=", params())
    engine = make_llm(device=device, max_num_seqs=1).engine
    engine.add_request("id", "12+34=", params(max_tokens=50, max_loops=1))
    engine.step()
    assert bool(engine.scheduler.in_flight) == (device != "cpu")
    assert len(engine.abort_request("id").outputs[0].token_ids) == 1
    engine.add_request("id", "512-87=", params())
    assert_same(finish(engine)["id"], wanted, device)


def test_a_text_stop_cuts_off_what_ran_ahead(make_llm, device):
    llm = make_llm(device=device)
    stopping = params(temperature=0, max_tokens=30, max_loops=1)
    whole = llm.generate("96+149-30=", stopping)[0].outputs[0]
    stopping.stop = whole.text[2]
    cut = whole.text.index(stopping.stop)
    sample = llm.generate("96+149-30=", stopping)[0].outputs[0]
    assert (sample.text, sample.token_ids) == (whole.text[:cut], whole.token_ids[: cut + 1])
    stats = llm.engine.stats()
    assert (stats.slots_used, stats.records_total - stats.records_free) == (0, 10)


def test_an_abort_stays_an_abort_when_an_unfinished_character_looks_like_a_stop_string(make_llm):
    engine = make_llm().engine
    engine.add_request("id", "1+2=", params(stop="\ufffd", logit_bias={0xE2: 100}))
    while not engine.step():
        pass
    (sample,) = engine.abort_request("id").outputs
    assert (sample.token_ids, sample.finish_reason, sample.stop_reason) == ([0xE2], "abort", None)


@pytest.fixture
def decoding(make_llm, device):
    """An engine in mid-output, just audited. Tests break it, and mend it for the audit at their end."""
    engine = make_llm(device=device).engine
    engine.add_request("id", "12+34=", params(max_tokens=30))
    for _ in range(12):
        engine.step()
    engine.audit()
    return engine


def test_the_audit_notices_a_leaked_record(decoding):
    pool = decoding.scheduler.kv.pool
    leaked = pool.allocate(1)
    with pytest.raises(AssertionError, match=rf"lost, or in two places: \[{leaked[0]}\]"):
        decoding.audit()
    pool.free(leaked)


def test_the_audit_notices_a_record_that_is_both_free_and_owned(decoding):
    scheduler = decoding.scheduler
    scheduler.kv.pool.free(scheduler.kv.decoded.of(0)[:1])
    with pytest.raises(AssertionError, match="in two places"):
        decoding.audit()
    scheduler.kv.pool.ids.num_free -= 1


def test_the_audit_notices_a_lost_slot_and_a_wrong_reference_count(decoding):
    scheduler = decoding.scheduler
    slot = scheduler.free_slots.pop()
    with pytest.raises(AssertionError, match="a slot is lost"):
        decoding.audit()
    scheduler.free_slots.append(slot)
    scheduler.kv.allocations[0].prefix.ref_count += 1
    with pytest.raises(AssertionError, match="reference count"):
        decoding.audit()
    scheduler.kv.allocations[0].prefix.ref_count -= 1


@pytest.mark.parametrize("position", [0, 6], ids=["prompt", "output"])
def test_the_audit_notices_a_changed_record_and_a_changed_page_table(decoding, position):
    state = decoding.worker.runner.state
    with decoding.worker.platform.active():
        record = int(state.page_table[0, 0, position])
        state.pool[record, -1, 1, -1, -1].neg_()
        with pytest.raises(AssertionError, match=rf"written records have changed: \[{record}\]"):
            decoding.audit()
        state.pool[record, -1, 1, -1, -1].neg_()

        state.page_table[0, 0, position] += 1
        with pytest.raises(AssertionError, match="slot 0's page table"):
            decoding.audit()
        state.page_table[0, 0, position] -= 1
