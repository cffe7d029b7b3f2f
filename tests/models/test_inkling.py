"""Inkling against transformers, and its convolutions' history under chunks, the prefix cache and drafts."""

import json
from dataclasses import replace
from math import prod

import pytest
import torch
from safetensors.torch import save_file

from loopserve import CheckpointError, ConfigError, InvalidRequestError, SamplingParams
from loopserve.bench.shapes import SHAPES
from loopserve.bench.workloads import WARM_UP
from loopserve.layers.kv_cache import KVCache
from loopserve.models import model_from_config
from loopserve.training import TrainableModel
from tests.checkpoints import edit_config
from tests.driving import assert_same, force_drafts
from tests.families import CONFIGS, INKLING, weight_targets
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as

TEXT = [(7 * at * at + 3 * at) % 251 for at in range(120)]
SHORT = replace(GREEDY, max_tokens=3)
ALONE = {"enable_prefix_caching": False, "speculate": False}


def layout(kinds, block, start, end, passes=3):
    """In `kinds`, S stands for a layer with the window and F for one without."""
    return {
        "num_hidden_layers": len(kinds),
        "layer_types": [{"S": "hybrid_sliding", "F": "hybrid"}[kind] for kind in kinds],
        "n_layers_per_attn_res_block": block,
        "loop_config": INKLING["loop_config"] | {"core_start": start, "core_end": end, "num_passes": passes},
    }


def random_inkling(with_vision=False, **changes):
    """Every scale, query, tap and gate is random, and the clips and caps all take effect."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("transformers.models.inkling2_loop")
    torch.manual_seed(0)
    text = INKLING | {"mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5, "log_scaling_alpha": 0.4} | changes
    if with_vision:
        vision = {"text_hidden_size": 96, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Inkling2LoopConfig(text_config=text, vision_config=vision | {"projection_hidden_dim": 8})
        model = transformers.Inkling2LoopForConditionalGeneration(config)
    else:
        model = transformers.Inkling2LoopForCausalLM(transformers.Inkling2LoopTextConfig(**text))
    with torch.no_grad():
        for name, weight in model.float().eval().state_dict().items():
            if name.endswith(("norm.weight", ".scale")):
                weight.uniform_(0.5, 1.5)
            else:
                is_matrix = not name.endswith(("query", "static_weight", "bias.proj"))
                weight.normal_(0, weight.shape[-1] ** -0.5 if is_matrix else 0.7)
    return model


@pytest.mark.parametrize(
    "changes",
    [
        layout("SFSFSFSF", 2, 2, 6),
        layout("FSSFSSF", 2, 4, 6) | {"sconv_kernel_size": 3, "rel_extent": 5},
        layout("SSFS", 1, 1, 4, passes=2),
        layout("FFFFF", 1, 1, 2, passes=2) | {"sconv_kernel_size": 2},
    ],
    ids=["as published", "two blocks in the prelude", "no coda", "three blocks in the coda"],
)
def test_each_layout_matches_transformers(make_llm, tmp_path, changes):
    oracle = random_inkling(**changes)
    oracle.save_pretrained(tmp_path)
    outputs = make_llm(tmp_path).generate(PROMPTS, replace(GREEDY, max_tokens=8))
    assert_greedy_as(lambda ids: oracle(ids).logits, outputs, changes["loop_config"]["num_passes"])


def test_each_number_of_loops_matches_transformers(make_llm, tmp_path):
    random_inkling().save_pretrained(tmp_path)
    llm = make_llm(tmp_path, loop_limit=4)
    for loops in (1, 4):
        oracle = random_inkling(loop_config=INKLING["loop_config"] | {"num_passes": loops})
        outputs = llm.generate([TEXT[:30]], replace(SHORT, max_loops=loops))
        assert_greedy_as(lambda ids, oracle=oracle: oracle(ids).logits, outputs, loops)


def test_the_vision_tower_and_the_drafter_are_left_out(make_llm, tmp_path, caplog):
    oracle = random_inkling(with_vision=True)
    oracle.save_pretrained(tmp_path, max_shard_size="1MB")
    save_file({"model.mtp.norm.weight": torch.ones(96)}, tmp_path / "mtp.safetensors")
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.mtp.norm.weight"] = "mtp.safetensors"
    path.write_text(json.dumps(index))
    edit_config(tmp_path, text_config=INKLING | {"mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5})
    llm = make_llm(tmp_path, hf_overrides={"log_scaling_alpha": 0.4})
    assert "not loaded: model.mtp.norm.weight, model.visual" in caplog.text
    assert_greedy_as(lambda ids: oracle(ids).logits, llm.generate([TEXT[:30]], SHORT), 2)


def with_adapter(model, folder, **settings):
    """The model under a random adapter, which is saved in `folder / "adapter"`."""
    peft = pytest.importorskip("peft")
    model.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, init_lora_weights=False, **settings))
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return adapted.eval()


@pytest.mark.parametrize("with_vision", [False, True])
def test_an_adapter_from_transformers_module_matches_peft(make_llm, tmp_path, with_vision):
    patterns = {"rank_pattern": {"q_proj.linear": 3}, "alpha_pattern": {"down_proj": 5}, "use_dora": with_vision}
    oracle = with_adapter(random_inkling(with_vision), tmp_path, target_modules="all-linear", **patterns)
    updated = make_llm(tmp_path / "base")
    updated.engine.update_weights(tmp_path / "adapter")
    for llm in (make_llm(tmp_path / "adapter"), updated):
        assert_greedy_as(lambda ids: oracle(input_ids=ids).logits, llm.generate([TEXT[:30]], SHORT), 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["sink_proj", "embed_tokens"]},
        {"target_modules": ["sink_proj", "lm_head"]},
        {"target_modules": ["sink_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_an_adapter_on_other_parts_of_transformers_module_is_refused(make_llm, tmp_path, settings):
    with_adapter(random_inkling(), tmp_path, **settings)
    with pytest.raises(CheckpointError, match=r"(embed_tokens|lm_head)\.weight is a name in transformers' Inkling"):
        make_llm(tmp_path / "adapter")


def test_a_prompt_cut_at_every_position_matches_transformers(make_llm, tmp_path):
    """Each prompt is cut where its cached part ends, and where its chunks do."""
    oracle = random_inkling()
    oracle.save_pretrained(tmp_path)
    llm = make_llm(tmp_path, "simulated", max_num_batched_tokens=37)
    llm.generate([TEXT], SHORT)
    outputs = llm.generate([[*TEXT[:cut], 255] for cut in range(1, 60)], replace(SHORT, max_tokens=2))
    assert [output.num_cached_tokens for output in outputs] == list(range(1, 60))
    assert_greedy_as(lambda ids: oracle(ids).logits, outputs, 2)


def test_the_published_shape():
    config = SHAPES["inkling-2-mini"]
    shape = model_from_config(config).shape
    assert sum(prod(target.shape) for target in weight_targets(config).values()) == pytest.approx(26.07e9, rel=0.001)
    assert shape.records_per_token * KVCache(shape, torch.bfloat16).record_bytes == 192 * 1024
    assert (shape.vocab_size, shape.has_fixed_loops, shape.rerun_positions(shape.num_loops)) == (200058, True, 288)


@pytest.mark.parametrize("chunk", range(1, 10))
def test_chunks_shorter_and_longer_than_the_history_change_nothing(make_llm, checkpoints, gpu_name, chunk):
    whole, cut = (make_llm(checkpoints("inkling"), gpu_name, max_num_batched_tokens=n, **ALONE) for n in (96, chunk))
    assert_same(*(llm.generate([TEXT[:19]], SHORT)[0] for llm in (cut, whole)), gpu_name)


def test_a_cached_prefix_runs_only_as_far_back_as_the_convolutions_reach(make_llm, checkpoints, gpu_name):
    llm, params = make_llm(checkpoints("inkling"), gpu_name), replace(SHORT, prompt_logprobs=1)
    llm.generate([TEXT[:100]], params)
    with llm.engine.worker.platform.active():
        llm.engine.worker.runner.state.conv.entries.fill_(torch.nan)
    before = llm.engine.stats().rows_per_depth[0]
    (output,) = llm.generate([TEXT], params)
    reach = 2 * 3 * (2 + 2 * 2)  # two convolutions in each of six layer visits
    assert output.num_cached_tokens == 99
    assert llm.engine.stats().rows_per_depth[0] - before == reach + 21 + 2
    assert_same(output, make_llm(checkpoints("inkling"), gpu_name, **ALONE).generate([TEXT], params)[0], gpu_name)


def test_a_continuation_finds_its_earlier_turn(make_llm, checkpoints, gpu_name):
    llm = make_llm(checkpoints("inkling"), gpu_name)
    (first,) = llm.generate([TEXT[:50]], replace(GREEDY, max_tokens=8))
    sample = first.outputs[0]
    prompt = {
        "prompt_token_ids": TEXT[:50] + sample.token_ids + TEXT[:5],
        "prompt_exit_depths": [0] * 50 + sample.exit_depths + [0] * 5,
    }
    (output,) = llm.generate(prompt, SHORT)
    assert output.num_cached_tokens == 57
    assert_same(output, make_llm(checkpoints("inkling"), gpu_name, **ALONE).generate(prompt, SHORT)[0], gpu_name)


@pytest.mark.parametrize("block", [2, None], ids=["in pairs", "in every way"])
def test_drafts_change_nothing(make_llm, checkpoints, gpu_name, block):
    few_tokens = {"max_tokens": 40, "allowed_token_ids": [5, 6]}
    params = [replace(GREEDY, **few_tokens), SamplingParams(seed=3, **few_tokens)]
    prompts = [[5, 6, 6, 5, 5] * 5, [5] * 20]
    plain = make_llm(checkpoints("inkling"), gpu_name, **ALONE)
    llm = make_llm(checkpoints("inkling"), gpu_name, speculate=True)
    force_drafts(llm, block, rows=16)
    for output, wanted in zip(llm.generate(prompts, params), plain.generate(prompts, params), strict=True):
        assert_same(output, wanted, gpu_name)
    stats = llm.engine.stats()
    assert 0 < stats.guesses_accepted < stats.guesses_made


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=["plain", "int8"])
def test_the_kernels_match_the_cpu(make_llm, checkpoints, options):
    llms = (make_llm(checkpoints("inkling"), each, **options) for each in ("cuda", "cpu"))
    for pair in zip(*(llm.generate(PROMPTS, GREEDY) for llm in llms), strict=True):
        assert_same(*pair)


def test_early_exit_is_refused_with_the_reason(make_llm, checkpoints):
    folder = checkpoints("inkling")
    llm, reason = make_llm(folder), "convolutions read the previous tokens at the same loop"
    for settings in ({"exit_rule": "entropy", "exit_threshold": 1}, {"exit_threshold": 0.5}, {"exit_trace": [2, 1]}):
        with pytest.raises(InvalidRequestError, match=reason):
            llm.generate([[1]], SamplingParams(**settings))
    with pytest.raises(InvalidRequestError, match=reason):
        llm.generate({"prompt_token_ids": [1, 2, 3, 4], "prompt_exit_depths": [0, 2, 1, 0]})
    with pytest.raises(ConfigError, match=reason):
        make_llm(folder, exit_rule="kl", exit_threshold=0.1)
    with pytest.raises(CheckpointError, match=reason):
        make_llm(folder, hf_overrides={"add_gate": True})


def test_the_benchmarks_mixed_exits_become_full_depth(make_llm, checkpoints):
    llm = make_llm(checkpoints("inkling"))
    prompts, params = zip(*WARM_UP.requests(llm.engine.info.shape), strict=True)
    assert {depth for output in llm.generate(prompts, params) for depth in output.outputs[0].exit_depths} == {2}


def test_other_loops_are_refused_unless_the_checkpoint_was_trained_for_them(make_llm, checkpoints):
    fixed = {"hf_overrides": {"loop_config": INKLING["loop_config"] | {"is_varloop": False}}}
    llm = make_llm(checkpoints("inkling"), **fixed)
    assert llm.generate([[1]], replace(SHORT, max_loops=2))[0].outputs[0].exit_depths == [2] * 3
    for loops in (1, 3):
        with pytest.raises(InvalidRequestError, match="trained for exactly 2 loops"):
            llm.generate([[1]], SamplingParams(max_loops=loops))
    for option in ({"max_loops": 1}, {"loop_limit": 3}):
        with pytest.raises(ConfigError, match="trained for exactly 2 loops"):
            make_llm(checkpoints("inkling"), **fixed, **option)


def test_what_else_is_refused(make_llm, checkpoints):
    folder = checkpoints("inkling")
    with pytest.raises(CheckpointError, match="Inkling models cannot be trained"):
        TrainableModel.from_pretrained(folder)
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(InvalidRequestError, match="image_url"):
        make_llm(folder).chat([{"role": "user", "content": [picture]}], chat_template="{{ messages }}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q_bias": True}, "q_bias"),
        ({"n_shared_experts": 1}, "n_shared_experts"),
        ({"swa_head_dim": 16}, "swa_head_dim in config.json must equal head_dim"),
        ({"local_layer_ids": [0]}, r"must agree with layer_types, which gives \[0, 1\]"),
        ({"layer_types": ["mamba"] * 4}, "layer_types"),
        ({"n_layers_per_attn_res_block": 2}, "whole blocks"),
        ({"unpadded_vocab_size": 300}, "unpadded_vocab_size"),
        ({"sconv_kernel_size": 1}, "at least 2 taps"),
        ({"sliding_window": None}, "sliding_window .* cannot be turned off"),
        ({"final_logit_softcapping": None}, "final_logit_softcapping .* cannot be turned off"),
        ({"text_config": 3}, "text_config"),
    ],
)
def test_a_config_that_is_not_honoured_is_refused(changes, message):
    with pytest.raises(CheckpointError, match=message):
        model_from_config(CONFIGS["inkling"] | changes)
