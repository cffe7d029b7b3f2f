"""What a sliding window frees, and that results do not depend on it."""

import pytest

from loopserve import InvalidRequestError, SamplingParams
from loopserve.layers.kv_cache import page_layers, places_in_record, with_window
from loopserve.planning.shapes import ModelShape
from tests.driving import assert_same, finish

MISTRAL = {"hf_overrides": {"model_type": "mistral", "sliding_window": 12}}
TEXT = list(b"the quick brown fox jumps over the lazy dog. " * 4)


def endless(tokens, **settings):
    return SamplingParams(seed=1, max_tokens=tokens, ignore_eos=True, **settings)


@pytest.mark.parametrize(
    ("layers", "sliding", "sizes"),
    [(20, 15, (5, 1, 3)), (32, 32, (32, 0, 1)), (28, 7, (7, 3, 1)), (62, 52, (13, 1, 4))],
)
def test_each_layer_has_its_own_place_in_a_page_of_its_kind(layers, sliding, sizes):
    widths = dict.fromkeys(
        ("vocab_size", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim"), 2
    )
    shape = with_window(ModelShape(num_layers=layers, max_positions=9, num_loops=1, **widths), 4, sliding)
    size, slides = page_layers(shape), [(layer * sliding) % layers < sliding for layer in range(layers)]
    places = places_in_record(shape, slides)
    assert (size, shape.sliding.full_pages, shape.sliding.sliding_pages) == sizes
    assert len(set(places)) == layers and max(places) < size * shape.sliding.pages
    assert [place // size >= shape.sliding.full_pages for place in places] == slides


@pytest.mark.parametrize(("family", "options", "growth"), [("llama", MISTRAL, 0), ("dory", {}, 3 / 3)])
def test_a_long_outputs_memory_follows_the_layers_without_a_window(make_llm, model, options, growth):
    """Dory's three records for a position each keep one page of three. 96 is a multiple of the step of trimming."""
    engine = make_llm(model, **options).engine
    engine.add_request("a", TEXT[:5], endless(150))
    held = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            held[len(output.outputs[0].token_ids)] = engine.stats().records_total - engine.stats().records_free
    assert held[136] - held[40] == 96 * growth


@pytest.mark.parametrize("caching", [True, False])
def test_a_sequence_longer_than_the_pool_is_rebuilt_within_it(make_llm, gpu_name, tiny_llama, caching):
    (wanted,) = make_llm(tiny_llama, gpu_name, **MISTRAL).generate([TEXT], endless(60))
    options = {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": 19 * 768, "enable_prefix_caching": caching}
    engine = make_llm(tiny_llama, gpu_name, **MISTRAL, **options).engine
    assert (engine.stats().records_total, engine.max_model_len) == (19, 1024)
    engine.add_request("a", TEXT, endless(60))
    for mode, steps in (("offload", 10), ("offload", 30), ("recompute", 20)):
        for _ in range(steps):
            engine.step()
        assert engine.stats().slots_used == 1
        engine.suspend(mode)
        engine.resume()
    assert_same(finish(engine)["a"], wanted, gpu_name)
    assert engine.stats().records_cached == 0


def test_a_sequence_that_outgrows_the_pool_gives_up_its_cached_prompt(make_llm, checkpoints):
    engine = make_llm(checkpoints("dory"), kv_cache_memory_bytes=198 * 1152, max_num_batched_tokens=8).engine
    assert (engine.stats().records_total, engine.max_model_len) == (200, 159)
    (output,) = engine.generate([TEXT[:30]], [endless(None, temperature=0)])
    assert (len(output.outputs[0].token_ids), engine.stats().preemptions) == (159 - 30, 1)
    assert (
        output.outputs[0].token_ids
        == make_llm(checkpoints("dory")).generate([TEXT[:30]], endless(129, temperature=0))[0].outputs[0].token_ids
    )
    with pytest.raises(InvalidRequestError, match="room for 159"):
        engine.check_request(TEXT[:30], endless(130))


def test_a_cached_prompt_keeps_its_pages_through_an_idle_offload(make_llm, gpu_name, checkpoints):
    llm, branch = make_llm(checkpoints("dory"), gpu_name), [*TEXT[:50], 7]
    (wanted,) = llm.generate([branch], endless(4))
    llm.engine.reset_prefix_cache()
    llm.generate([TEXT], endless(30))
    llm.engine.suspend("offload")
    llm.engine.resume()
    (output,) = llm.generate([branch], endless(4))
    assert output.num_cached_tokens == 50
    assert_same(output, wanted, gpu_name)
