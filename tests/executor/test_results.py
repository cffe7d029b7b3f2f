"""Real processes over gloo give what one device gives, and each holds only its own part."""

from math import prod

import pytest
from safetensors import safe_open

from loopserve import ConfigError
from tests.checkpoints import DEMO, MODELS
from tests.driving import assert_same, finish, force_drafts
from tests.engine.test_inside_loops import mixed_requests
from tests.episodes import assert_same_turns, play
from tests.executor.ranks import (
    LAYOUTS,
    PP2,
    PROMPT,
    TP2,
    TP2_PP2,
    assert_matches_fixture,
    endless,
    on_all,
    on_ranks,
    start,
)
from tests.packed import write_packed


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fixtures_match(make_group, layout, name):
    llm = make_group(layout, MODELS[name], max_num_seqs=32, max_num_batched_tokens=224, kv_cache_memory_bytes=2**24)
    assert_matches_fixture(llm, name)
    assert on_all(llm.engine, "eager_ticks") == llm.engine.stats().ticks > 0


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "nanbeige"])
def test_each_family_shards(make_group, make_llm, model):
    prompts, params = [PROMPT, "1+2="], endless(5, n=2, logprobs=2, repetition_penalty=1.3)
    outputs = make_group(TP2_PP2, model).generate(prompts, params)
    for output, wanted in zip(outputs, make_llm(model).generate(prompts, params), strict=True):
        assert_same(output, wanted)


@pytest.mark.parametrize("layout", ["alias", "copy"])
@pytest.mark.parametrize("family", ["huginn", "dory", "hrm_text", "looped_qwen3"])
def test_models_with_several_stages_run_on_tensor_ranks(make_group, make_llm, model, layout):
    """With early exits, drafts, per-loop outputs, and an update that rebuilds what was generated."""
    single, llm = make_llm(model), make_group(TP2, model, kv_layout=layout, speculate=True)
    loops = single.engine.num_loops
    requests = [endless(14, n=2, exit_trace=[loops, 1, loops, 1, 1] * 3), endless(9, loop_logprobs=2), endless(20)]
    force_drafts(llm)
    start(llm.engine, 11, **{str(index): params for index, params in enumerate(requests)})
    llm.engine.update_weights(model)
    outputs = finish(llm.engine)
    for index, params in enumerate(requests):
        assert_same(outputs[str(index)], single.generate(PROMPT, params)[0])
    assert llm.engine.stats().guesses_made > 0


def test_a_damped_loop_over_all_layers_runs_in_a_pipeline(make_group, make_llm, tiny_llama):
    loops, params = {"loop_layers": (0, 2), "num_loops": 3, "loop_step": 0.5}, endless(5, exit_trace=[3, 1, 2, 3])
    (output,) = make_group(TP2_PP2, tiny_llama, **loops).generate(PROMPT, params)
    assert_same(output, make_llm(tiny_llama, **loops).generate(PROMPT, params)[0])


def test_all_ranks_change_their_loops(make_group, make_llm, tiny_llama):
    loops, llm = {"loop_layers": [1, 2], "num_loops": 3, "loop_step": 0.5}, make_group(TP2, tiny_llama)
    llm.engine.change_loops(loops)
    assert_same(llm.generate(PROMPT, endless(3))[0], make_llm(tiny_llama, **loops).generate(PROMPT, endless(3))[0])


def test_a_window_on_several_ranks(make_group, make_llm, checkpoints):
    """The first stage has no layer with the window, and the second no other."""
    options = {"hf_overrides": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}}
    (output,) = make_group(TP2_PP2, checkpoints("qwen2"), **options).generate(PROMPT, endless(24))
    assert_same(output, make_llm(checkpoints("qwen2"), **options).generate(PROMPT, endless(24))[0])


def test_an_episode_on_several_ranks_is_that_of_one_device(make_group, make_llm):
    llm, single = make_group(TP2_PP2), make_llm(enable_prefix_caching=False)
    turns, wanted = play(llm), play(single)
    assert [turn.num_cached_tokens for turn in turns] == [0, 10, 20]
    assert_same_turns(turns, wanted)
    llm.reset_prefix_cache()
    carried_on = turns[2].continuation(), endless(2, n=2)
    assert_same_turns(llm.generate(*carried_on), single.generate(*carried_on))


def test_biases_are_added_once_among_ranks(make_group, make_llm, tiny_llama):
    options = {"load_format": "dummy", "hf_overrides": {"attention_bias": True, "mlp_bias": True}}
    (output,) = make_group(TP2_PP2, tiny_llama, **options).generate(PROMPT, endless(5))
    assert_same(output, make_llm(tiny_llama, **options).generate(PROMPT, endless(5))[0])


def test_int8_has_one_result_on_several_ranks_and_through_an_update(make_group, make_llm):
    """A pipeline equals one device. Tensor ranks scale their own slices, so their result is their own."""
    formats, prompts, params = (
        {"kv_cache_dtype": "int8", "quantization": "int8"},
        [PROMPT, "1+2=", PROMPT[:9]],
        endless(6),
    )
    with make_group(PP2, **formats) as llm:
        for pair in zip(llm.generate(prompts, params), make_llm(**formats).generate(prompts, params), strict=True):
            assert_same(*pair)
    llm = make_group(TP2_PP2, **formats)
    alone = [llm.generate(prompt, params)[0] for prompt in prompts]
    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(DEMO)
    llm.engine.resume()
    for pair in zip(llm.generate(prompts, params), alone, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(("layout", "formats"), [(TP2_PP2, "mixed"), (TP2, "modelopt")])
def test_packed_weights_are_divided_among_ranks_and_updated(make_group, make_llm, tmp_path, layout, formats):
    old, new = write_packed(tmp_path / "old", formats), write_packed(tmp_path / "new", formats, seed=1)
    llm = make_group(layout, old)
    assert_same(llm.generate(PROMPT, endless(3))[0], make_llm(old).generate(PROMPT, endless(3))[0])
    llm.engine.suspend("recompute", weights="discard")
    llm.engine.update_weights(new)
    llm.engine.resume()
    assert_same(llm.generate(PROMPT, endless(3))[0], make_llm(new).generate(PROMPT, endless(3))[0])


def test_tensor_ranks_cannot_divide_a_group(make_group, tiny_llama):
    overrides = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}}
    with pytest.raises(ConfigError, match=r"80 inputs of .*down_proj.*multiples of 32"):
        make_group(TP2, tiny_llama, load_format="dummy", hf_overrides=overrides)


@pytest.mark.parametrize(("layout", "layers"), [((1, 4), [2, 1, 1, 1]), ((4, 1), [5] * 4)], ids=["pp4", "tp4"])
def test_four_stages_of_uneven_depth_and_four_tensor_ranks(make_group, make_llm, layout, layers):
    changes = {"num_hidden_layers": 5, "layer_types": None, "tie_word_embeddings": True}
    options = {"load_format": "dummy", "hf_overrides": changes, "kv_cache_memory_bytes": 2**22}
    prompts, params = [PROMPT[:length] for length in (16, 3, 9, 12, 5)], endless(3, exit_threshold=0.3)
    llm, single = make_group(layout, **options), make_llm(**options)
    for output, wanted in zip(llm.generate(prompts, params), single.generate(prompts, params), strict=True):
        assert_same(output, wanted)
    per_layer = single.engine.stats().record_bytes // 5 // layout[0]
    assert on_ranks(llm.engine, "record_bytes") == [count * per_layer for count in layers]
    assert on_all(llm.engine, "records") == 2**22 // (max(layers) * per_layer)


def test_each_rank_holds_only_its_own_weights_and_kv(make_group, make_llm):
    engine = make_group(TP2_PP2).engine
    with safe_open(DEMO / "model.safetensors", "numpy") as file:
        whole = {name: prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    for rank, tensors in enumerate(on_ranks(engine, "tensors")):
        own = {name for name in whole if f"layers.{rank // 2}." in name or (rank == 0 and "layers" not in name)}
        assert {name: prod(shape) for name, shape in tensors.items()} == {
            name: whole[name] // (2 if "_proj" in name else 1) for name in own
        }
    assert on_all(engine, "record_bytes") == make_llm().engine.stats().record_bytes // 4


@pytest.mark.parametrize(
    ("layout", "options"),
    [(PP2, {}), (TP2_PP2, {"kv_layout": "copy", "command_route": "copy"})],
    ids=["pp2", "tp2-pp2-copies"],
)
def test_a_crowded_engine_gives_each_request_its_own_result(make_group, make_llm, layout, options):
    """Chunked and shared prompts, scores, aborts, preemption and reuse of slots, with ticks queued."""
    prompts = [PROMPT[: 6 + 2 * (index % 3)] + str(index) for index in range(6)]
    params = [
        endless(4 + 2 * index, seed=index, exit_delay=index % 2, prompt_logprobs=0 if index == 2 else None)
        for index in range(6)
    ]
    single = make_llm()
    pool = 110 * single.engine.stats().record_bytes // prod(layout)
    engine = make_group(
        layout, device="simulated", max_num_seqs=4, max_num_batched_tokens=14, kv_cache_memory_bytes=pool, **options
    ).engine
    engine.add_request("doomed", PROMPT, endless())
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, params[index])
    for _ in range(3):
        assert not engine.step()
    engine.abort_request("doomed")
    results, wanted = finish(engine), single.generate(prompts, params)
    for index, reference in enumerate(wanted):
        assert_same(results[str(index)], reference)
    scores = [
        [entry.logprob for at in own.prompt_logprobs[1:] for entry in at.values()] for own in (results["2"], wanted[2])
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert min(engine.stats().preemptions, engine.stats().prefix_hit_tokens) > 0
    assert on_all(engine, "eager_ticks") == 0


def test_a_pipeline_has_a_batch_in_every_stage(make_group):
    """Rank 0 computes one half of the rows while the other half is away, and waits for that only afterwards."""
    engine = make_group(PP2).engine
    for name in "abcdef":
        engine.add_request(name, name, endless(20))
    for _ in range(12):
        engine.step()
    runner, run, seen = engine.worker.runner, engine.worker.runner.run, []

    def noting(key):
        if key in runner.buckets.all:
            seen.append([len(plan.decode_slots) for plan, _ in runner.unfinished])
        return run(key)

    runner.run = noting
    for _ in range(10):
        engine.step()
    assert seen == [[3]] * 10


def test_ranks_give_per_loop_outputs_rules_and_scores(make_group, make_llm):
    single = make_llm()
    prompts, params = zip(*mixed_requests(single, "ouro"), strict=True)
    prompts, params = [*prompts, PROMPT], [*params, endless(6, exit_rule="state_change", exit_threshold=0.6)]
    for pair in zip(make_group(TP2_PP2).generate(prompts, params), single.generate(prompts, params), strict=True):
        assert_same(*pair)


def test_a_new_prompt_leaves_the_exit_signal_of_one_that_is_still_in_the_pipeline(make_group, make_llm):
    prompts, options = ["123+456+78=", "1+2=", "12+7-3=", "7"], {"max_num_batched_tokens": 7}
    piped, single = make_group(PP2, **options), make_llm(**options)
    for loops in (1, 2):
        params = endless(2, loop_logprobs=0, exit_rule="state_change", max_loops=loops)
        for pair in zip(piped.generate(prompts, params), single.generate(prompts, params), strict=True):
            assert_same(*pair)
