"""The other forms of configs and weights that transformers loads."""

import json

import pytest
import torch
from safetensors.torch import load_file

from loopserve import CheckpointError, SamplingParams
from loopserve.checkpoint import TensorFiles, read_config
from loopserve.models import model_from_config
from loopserve.models.loading import open_checkpoint
from loopserve.training import TrainableModel
from tests.checkpoints import DEMO, edit_config, edit_tensors, write_tiny_llama
from tests.families import CONFIGS, SIZES, write_family
from tests.models.oracles import GREEDY, assert_greedy_as

PROMPTS = [list(b"hello there, " * 4)]
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SHORT, LONG = [1 + pair / 4 for pair in range(12)], [2.0 + pair for pair in range(12)]
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": SHORT,
    "long_factor": LONG,
    "original_max_position_embeddings": 128,
}


def assert_as_transformers(make_llm, folder):
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    llm = make_llm(folder)
    assert_greedy_as(lambda ids: oracle(ids).logits, llm.generate(PROMPTS, GREEDY))
    return llm


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
        {"rope_scaling": YARN},
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8, "truncate": False}},
        {"rope_parameters": YARN | {"attention_factor": 0.8, "rope_theta": 300.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}, "original_max_position_embeddings": 64},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 50.0}},
        {"rope_scaling": LONGROPE},
        {"rope_scaling": LONGROPE | {"attention_factor": 0.8}},
        {"rope_scaling": LONGROPE | {"short_factor": LONG, "original_max_position_embeddings": 16, "factor": 3.0}},
        {"use_sliding_window": True},
    ],
    ids=str,
)
def test_a_llama_config(make_llm, tmp_path, changes):
    assert_as_transformers(make_llm, write_tiny_llama(tmp_path, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"sliding_window": 4}),
        ("qwen2", {"sliding_window": None, "max_window_layers": 0}),
        ("qwen3", {"sliding_window": 4, "max_window_layers": 0, "layer_types": ["full_attention"] * 2}),
        ("qwen3", {"sliding_window": 1024, "max_window_layers": 1}),
    ],
)
def test_a_window_that_hides_nothing(make_llm, tmp_path, family, changes):
    assert_as_transformers(make_llm, write_family(family, tmp_path, use_sliding_window=True, **changes))


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({}, 4096),
        ({"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 99}, 64),
        ({"sliding_window": 64, "layer_types": ["full_attention", "sliding_attention"]}, 64),
    ],
)
def test_mistrals_window_needs_no_switch(changes, window):
    config = SIZES | {"model_type": "mistral", "max_position_embeddings": 8192} | changes
    assert model_from_config(config).shape.sliding.window == window
    for hides_nothing in ({"max_position_embeddings": window}, {"layer_types": ["full_attention"] * 2}):
        assert model_from_config(config | hides_nothing).shape.sliding.window == 0


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_entries_that_are_left_out_have_transformers_values(family):
    from transformers import AutoConfig

    wanted, shape = (
        AutoConfig.for_model(family),
        model_from_config({"model_type": family, "sliding_window": None}).shape,
    )
    assert (shape.vocab_size, shape.intermediate_size, shape.num_kv_heads, shape.max_positions) == (
        wanted.vocab_size,
        wanted.intermediate_size,
        wanted.num_key_value_heads,
        wanted.max_position_embeddings,
    )


def test_longrope_ends_where_its_factors_would_change(tmp_path, caplog):
    config, _ = open_checkpoint(tmp_path, read_config(write_tiny_llama(tmp_path, rope_scaling=LONGROPE)))
    assert model_from_config(config).shape.max_positions == 128 and "after 128 positions" in caplog.text
    assert model_from_config(config | {"rope_scaling": LONGROPE | {"short_factor": LONG}}).shape.max_positions == 1024
    for bad in (LONG[1:], [0] * 12):
        with pytest.raises(CheckpointError, match="long_factor"):
            model_from_config(config | {"rope_scaling": LONGROPE | {"long_factor": bad}})


@pytest.mark.parametrize("changes", [{"is_causal": False}, {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}], ids=str)
def test_options_that_transformers_gives_every_family_are_refused(changes):
    with pytest.raises(CheckpointError, match=min(changes)):
        model_from_config(CONFIGS["qwen3"] | changes)


def test_yarn_lengthens_the_context():
    config = CONFIGS["qwen2"] | {"rope_scaling": YARN | {"original_max_position_embeddings": 1024}}
    assert model_from_config(config).shape.max_positions == 4096


@pytest.mark.parametrize(
    ("change", "stays_tied"),
    [
        (lambda tensors: tensors, False),
        (lambda tensors: tensors | {HEAD: tensors[EMBEDDING]}, True),
        (lambda tensors: {name: x for name, x in tensors.items() if name != EMBEDDING}, True),
        (lambda tensors: {name.removeprefix("model."): x for name, x in tensors.items() if name != HEAD}, True),
        (lambda tensors: {name.replace(HEAD, "model." + HEAD): x for name, x in tensors.items()}, False),
        (lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 96)}, False),
    ],
    ids=["own head", "equal head", "only a head", "bare model", "wrapped head", "value head"],
)
def test_tensors_beside_a_config_that_says_tied(make_llm, tmp_path, change, stays_tied):
    edit_config(write_tiny_llama(tmp_path), tie_word_embeddings=True)
    edit_tensors(tmp_path, change)
    assert assert_as_transformers(make_llm, tmp_path).engine.worker.model.tied == stays_tied


def test_comparing_a_tied_pair_reads_no_other_tensor(tmp_path, monkeypatch):
    edit_config(write_tiny_llama(tmp_path), tie_word_embeddings=True)
    read, names = TensorFiles.read, []

    def noted(files, *arguments):
        return (names.append(name) or (name, tensor) for name, tensor in read(files, *arguments))

    monkeypatch.setattr(TensorFiles, "read", noted)
    open_checkpoint(tmp_path, read_config(tmp_path))
    assert sorted(names) == [HEAD, EMBEDDING]


def test_training_keeps_a_head_of_its_own_too():
    loaded = TrainableModel.from_pretrained(hf_overrides={"tie_word_embeddings": True})
    assert torch.equal(loaded.state_dict()[HEAD], load_file(DEMO / "model.safetensors")[HEAD].float())


def test_the_config_may_name_the_weights_file(make_llm, tmp_path):
    folder = write_tiny_llama(tmp_path / "model", transformers_weights="tuned.safetensors")
    (write_tiny_llama(tmp_path / "other", seed=1) / "model.safetensors").rename(folder / "tuned.safetensors")
    assert_as_transformers(make_llm, folder)
    edit_config(folder, transformers_weights="../other/model.safetensors")
    with pytest.raises(CheckpointError, match="transformers_weights"):
        make_llm(folder)


def test_granite_has_two_names_for_its_layer_types(make_llm, tmp_path):
    kinds = CONFIGS["granite"]["layer_types"]
    config = {name: value for name, value in CONFIGS["granite"].items() if name != "layer_types"}
    (write_family("granite", tmp_path) / "config.json").write_text(json.dumps(config | {"layers_block_type": kinds}))
    assert_as_transformers(make_llm, tmp_path)


def test_huginns_config_yields_to_its_head_and_sets_its_embedding_scale(make_llm, tmp_path):
    folder = write_family("huginn", tmp_path, tie_embeddings=False)
    brief = SamplingParams(temperature=0, max_tokens=2, max_loops=2)

    def run(**overrides):
        return make_llm(folder, hf_overrides=overrides).generate([[1, 2]], brief)[0].outputs[0].token_logprobs

    assert run() == run(tie_embeddings=True, init_values={"embed_scale": 96**0.5})
    assert run() != run(init_values={"embed_scale": 1.0})


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_a_retrofit_is_refused_by_name(make_llm, tmp_path, kv_heads):
    edit_config(write_family("huginn", tmp_path), num_key_value_heads=kv_heads)
    edit_tensors(tmp_path, lambda old: {name: old[name] for name in old if "norm_3" not in name and "_4" not in name})
    with pytest.raises(CheckpointError, match=r"retrofitted.*Recurrent-Llama"):
        make_llm(tmp_path)
