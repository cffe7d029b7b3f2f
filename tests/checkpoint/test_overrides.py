"""Each entry of `hf_overrides` changes the model or is refused."""

import json

import pytest

from loopserve import CheckpointError
from loopserve.checkpoint.overrides import with_overrides
from loopserve.models import model_from_config
from tests.checkpoints import DEMO
from tests.families import CONFIGS, SIZES

OURO = json.loads((DEMO / "config.json").read_text())
LLAMA = SIZES | {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
DORY = CONFIGS["dory"] | {
    "rope_parameters": {"full_attention": {"rope_theta": 9}, "sliding_attention": {"rope_theta": 8}}
}
LINEAR = {"rope_type": "linear", "factor": 2}


def built(config, **overrides):
    return model_from_config(with_overrides(config, overrides))


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        (OURO, {"total_ut_step": 2}, "sets total_ut_step, .* is total_ut_steps"),
        (OURO, {"rope_scalling": None}, "is rope_scaling"),
        (OURO, {"eos_token": 2}, "is eos_token_id"),
        (OURO, {"sliding_window": 8}, "sets sliding_window"),  # it is switched off
        (OURO, {"architectures": ["Other"]}, "sets architectures"),
        (OURO, {"rope_scaling": {"rope_type": "yarn", "factor": 2, "betafast": 8}}, "is rope_scaling.beta_fast"),
        (OURO, {"rope_scaling": {"factor": 2}}, "sets rope_scaling.factor"),  # without a type there is no scaling
        (OURO | {"rope_scaling": LINEAR}, {"rope_parameters": LINEAR}, "sets rope_parameters"),
        (OURO, {"attention_dropout": 0.1}, "sets attention_dropout"),
        (LLAMA, {"total_ut_steps": 2}, "this llama model does not read"),
        (CONFIGS["qwen2"], {"attention_bias": False}, "sets attention_bias"),
        (CONFIGS["qwen3"], {"mlp_bias": True}, "sets mlp_bias"),
        (CONFIGS["nanbeige"] | {"loop_loss_weights": [1]}, {"num_loops": 3}, "has no option num_loops"),
        (CONFIGS["huginn"], {"rope_theta": 1e4}, "is rope_base"),
        (CONFIGS["huginn"], {"init_values": {"stdev": 1}}, "is init_values.std"),
        (CONFIGS["huginn"] | {"padded_vocab_size": 264}, {"vocab_size": 300}, "sets vocab_size"),
        (CONFIGS["granite"], {"intermediate_size": 8}, "is shared_intermediate_size"),
        (CONFIGS["hrm_text"], {"initializer_range": 0.1}, "sets initializer_range"),
        (CONFIGS["hrm_text"], {"num_key_value_heads": 1}, "sets num_key_value_heads"),
        (DORY, {"rope_theta": 1e4}, "is rope_parameters.sliding_attention.rope_theta"),
        (DORY, {"rope_scaling": LINEAR}, "needs a rope_theta for each"),
    ],
)
def test_an_entry_that_would_have_no_effect_is_refused(config, overrides, cause):
    with pytest.raises(CheckpointError, match=cause):
        built(config, **overrides)


@pytest.mark.parametrize("config", [OURO, LLAMA, *CONFIGS.values()], ids=lambda config: config["model_type"])
def test_entries_that_change_nothing_and_those_of_the_engine_are_accepted(config):
    overrides = config | {"use_cache": False, "eos_token_id": 3, "dtype": "float16", "attention_dropout": 0}
    assert built(config, **overrides).shape == built(config).shape


def test_ropes_base_and_the_dtype_are_set_under_either_spelling():
    assert built(LLAMA, rope_theta=7.0).rope.theta == 7
    for name in ("rope_scaling", "rope_parameters"):
        rope = built(LLAMA, **{name: LINEAR}).rope
        assert (rope.theta, rope.scaling.factor) == (5e5, 2)
    assert built(LLAMA, rope_scaling={"rope_type": "dynamic", "factor": 2, "rope_theta": 7}).rope.theta == 7
    assert with_overrides({"dtype": "bfloat16"}, {"torch_dtype": "float16"})["dtype"] == "float16"
    assert LLAMA["rope_parameters"]["rope_theta"] == 5e5


def test_a_window_that_is_off_may_be_removed():
    assert built(qwen := CONFIGS["qwen2"] | {"sliding_window": 8}, sliding_window=None).shape == built(qwen).shape
