"""HRM-Text against transformers, and what its two-way prompt allows."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from loopserve import CheckpointError, InvalidRequestError, SamplingParams
from loopserve.bench.shapes import SHAPES
from loopserve.layers.kv_cache import KVCache
from loopserve.models import model_from_config
from tests.checkpoints import edit_config
from tests.driving import assert_same
from tests.families import HRM_TEXT, weight_targets
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as, saved_by_transformers

WHOLE = {"max_num_batched_tokens": 310}


def random_hrm(folder, **changes):
    config = {name: value for name, value in HRM_TEXT.items() if name != "num_key_value_heads"}
    return saved_by_transformers(folder, "hrm_text", **config | changes)


def assert_as(oracle, outputs, loops=2):
    for output in outputs:

        def forward(ids, length=len(output.prompt_token_ids)):  # noqa: B008
            return oracle(ids, token_type_ids=(torch.arange(ids.shape[1]) < length).long()[None]).logits

        assert_greedy_as(forward, [output], loops)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 2}, {"prefix_lm": False, "H_cycles": 3, "L_cycles": 1}], ids=str
)
def test_a_random_checkpoint_matches_transformers(make_llm, device, tmp_path, changes):
    oracle = random_hrm(tmp_path, **changes)
    outputs = make_llm(tmp_path, device, **WHOLE if oracle.config.prefix_lm else {}).generate(PROMPTS, GREEDY)
    assert_as(oracle, outputs, oracle.config.H_cycles)


def test_both_layouts_load_and_update(make_llm, tmp_path):
    oracle = random_hrm(stacked := tmp_path / "published")
    edit_config(stacked, num_hidden_layers=1, num_layers_per_stack=None)
    oracle.save_pretrained(apart := tmp_path / "apart", save_original_format=False)
    tensors = load_file(stacked / "model.safetensors")
    name = "model.H_module.layers.0.attn.gqkv_proj.weight"
    assert name in tensors and name not in load_file(apart / "model.safetensors")
    assert_as(oracle, make_llm(apart).generate(PROMPTS[1:2], GREEDY))
    llm = make_llm(stacked, "simulated")
    for weights in (oracle, tensors, stacked):
        assert_as(oracle, llm.generate(PROMPTS[1:2], GREEDY))
        llm.engine.suspend("recompute", weights="discard")
        llm.engine.update_weights(weights)
        llm.engine.resume()
    assert_as(oracle, llm.generate(PROMPTS[1:2], GREEDY))
    for wrong in (tensors[name][1:], tensors[name][0, 0]):
        with pytest.raises(CheckpointError, match="has shape"):
            llm.engine.update_weights({name: wrong})


def test_the_published_shape():
    config = SHAPES["hrm-text-1b"]
    shape = model_from_config(config).shape
    assert sum(target.view.numel() for target in weight_targets(config).values()) == pytest.approx(1.18e9, rel=0.003)
    assert shape.num_loops * KVCache(shape, torch.bfloat16).record_bytes == 768 * 1024


def test_only_equal_prompts_share_kv_even_if_part_of_it_was_evicted(make_llm, tmp_path):
    oracle, text = random_hrm(tmp_path), list(b"a prompt that others begin with")
    llm = make_llm(tmp_path, max_num_batched_tokens=40)
    outputs = llm.generate([text, [*text, 5], text, text[:-1]], GREEDY)
    cache = llm.engine.scheduler.kv.prefix_cache
    cache.clear()
    llm.generate([text], GREEDY)
    cache.evict(cache.output_records + 2 * 10)
    outputs += llm.generate([text], GREEDY)
    assert [output.num_cached_tokens for output in outputs] == [0, 0, len(text) - 1, 0, len(text) - 10]
    assert_as(oracle, outputs)


def test_a_completion_is_scored_and_an_output_is_carried_on(make_llm, checkpoints):
    llm, prompt = make_llm(checkpoints("hrm_text")), PROMPTS[1]
    (whole,), (first,) = (llm.generate([prompt], replace(GREEDY, max_tokens=count)) for count in (16, 6))
    assert_same(llm.score([prompt], [whole.outputs[0].token_ids], GREEDY)[0], whole)
    for cached in (len(prompt) + 4, 0):
        (rest,) = llm.generate(first.continuation([]), replace(GREEDY, max_tokens=10))
        assert (rest.num_cached_tokens, rest.outputs[0].token_ids) == (cached, whole.outputs[0].token_ids[6:])
        assert rest.outputs[0].token_logprobs == pytest.approx(whole.outputs[0].token_logprobs[6:], abs=1e-4)
        llm.engine.reset_prefix_cache()


def test_what_a_two_way_prompt_makes_meaningless_is_refused(make_llm, checkpoints):
    from loopserve.training import TrainableModel

    llm = make_llm(checkpoints("hrm_text"))
    (first,) = llm.generate(PROMPTS[1:2], GREEDY)
    for prompt, params, cause in (
        ("text", SamplingParams(prompt_logprobs=0), "prompt_logprobs.*both ways"),
        (first.continuation([5]), GREEDY, "prompt_exit_depths.*both ways"),
        ({"prompt_token_ids": [5] * 97}, GREEDY, "97 tokens.*both ways.*max_num_batched_tokens from 96"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            llm.generate(prompt, params)
    with pytest.raises(CheckpointError, match="cannot be trained"):
        TrainableModel.from_pretrained(checkpoints("hrm_text"))


def test_by_default_the_longest_prompt_fits_a_tick(make_llm, checkpoints):
    options = {"max_num_batched_tokens": None, "hf_overrides": {"max_position_embeddings": 4096}}
    assert make_llm(checkpoints("hrm_text"), **options).engine.info.capacity.prefill_rows == 4096
