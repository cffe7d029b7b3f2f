"""The families that transformers can check."""

import pytest

from loopserve import CheckpointError, SamplingParams
from loopserve.models import model_from_config
from tests.checkpoints import edit_config
from tests.families import CONFIGS, FULL, GRANITE, SIZES, SLIDING
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as, saved_by_transformers

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
CASES = {
    "llama 3": ("llama", SIZES | {"rope_parameters": LLAMA_3}),
    "mistral": ("mistral", SIZES | {"sliding_window": None, "attention_bias": True}),
    "mistral with a window": ("mistral", SIZES | {"sliding_window": 9}),
    "qwen2 with a window": (
        "qwen2",
        SIZES | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3 with a window of one": (
        "qwen3",
        SIZES | {"use_sliding_window": True, "sliding_window": 1, "layer_types": [SLIDING, FULL]},
    ),
    "qwen2": ("qwen2", SIZES | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", SIZES),
    "qwen3 with biases": ("qwen3", SIZES | {"attention_bias": True}),
    "llama with biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "qwen3 with wide heads": ("qwen3", SIZES | {"head_dim": 32}),
    "granite": ("granitemoehybrid", GRANITE | {"tie_word_embeddings": True}),
    "granite with rope": (
        "granitemoehybrid",
        GRANITE
        | {
            "position_embedding_type": "rope",
            "mamba_d_conv": 3,
            "mamba_conv_bias": False,
            "time_step_limit": (0.3, 1.2),
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_random_checkpoint_matches_transformers(make_llm, device, tmp_path, case):
    model_type, config = CASES[case]
    oracle = saved_by_transformers(tmp_path, model_type, **config)
    assert_greedy_as(lambda ids: oracle(ids).logits, make_llm(tmp_path, device).generate(PROMPTS, GREEDY))


def test_granite_with_groups_matches_transformers(make_llm, tmp_path):
    oracle = saved_by_transformers(tmp_path, "granitemoehybrid", **GRANITE, mamba_n_groups=2)
    assert_greedy_as(lambda ids: oracle(ids).logits, make_llm(tmp_path).generate(PROMPTS, GREEDY))


def test_both_spellings_of_llama_3s_rope_agree():
    old = {"rope_theta": 500.0, "rope_scaling": {name: LLAMA_3[name] for name in LLAMA_3 if name != "rope_theta"}}
    first, second, plain = (
        model_from_config(SIZES | {"model_type": "llama"} | rope).rope.frequencies(32)
        for rope in (old, {"rope_parameters": LLAMA_3}, {"rope_theta": 500.0})
    )
    assert first.tolist() == second.tolist() != plain.tolist()


@pytest.mark.parametrize(
    ("changes", "loops"),
    [({"num_loops": 2}, 2), ({"num_loops": 2, "loop_loss_weights": [0.3, 0.3], "skip_loop_final_norm": True}, 3)],
)
def test_nanbeige_is_llama_called_once_per_loop(make_llm, device, tmp_path, changes, loops):
    llama = saved_by_transformers(tmp_path, "llama", **SIZES | {"head_dim": 32})
    before_norm = []
    llama.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0]))

    def forward(ids):
        state = llama.model.embed_tokens(ids)
        for _ in range(loops):
            normed = llama.model(inputs_embeds=state, use_cache=False).last_hidden_state
            state = before_norm[-1] if changes.get("skip_loop_final_norm") else normed
        return llama.lm_head(normed)

    edit_config(tmp_path, **changes)
    llm = make_llm(tmp_path, device, hf_overrides={"model_type": "nanbeige"})
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    assert_greedy_as(forward, llm.generate(PROMPTS, params), loops)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("granite", {"num_local_experts": 64}, "mixture of experts"),
        ("granite", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granite", {"mamba_d_head": 7}, "mamba_d_head"),
        ("granite", {"mamba_n_groups": 3}, "does not divide"),
        ("granite", {"layer_types": ["mamba"]}, "lists 1 of 3 layers"),
        ("granite", {"time_step_limit": [0, "x"]}, "time_step_limit"),
        ("huginn", {"injection_type": "add"}, "injection_type"),
        ("huginn", {"num_key_value_heads": 2}, "fewer KV heads"),
        ("huginn", {"init_scale": -1}, "init_scale"),
        ("nanbeige", {"enable_double_loop_split": True}, "enable_double_loop_split"),
        ("nanbeige", {"loop_share_kv": True}, "loop_share_kv"),
        ("nanbeige", {"enable_depth_attention": True}, "enable_depth_attention"),
        ("nanbeige", {"enable_hyper_connection": True}, "enable_hyper_connection"),
        ("nanbeige", {"emb_neighbor_num": 4}, "emb_neighbor_num"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "needs a sliding window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 0, "max_window_layers": 0}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "layer_types": ["sliding_attention"]}, "lists 1 of 2 layers"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "last_loop.*depend on the batch"),
        ("dory", {"recurrent_kv_cache_mode": "shared"}, "recurrent_kv_cache_mode"),
        ("dory", {"mlp_bias": True}, "mlp_bias"),
        ("dory", {"n_recurrent_layers": 2}, "add up to num_hidden_layers"),
        ("dory", {"n_output_layers": 4}, "at least one layer"),
        ("dory", {"layer_types": ["mamba"] * 5}, "layer_types"),
        ("hrm_text", {"attention_bias": True}, "attention_bias"),
        ("hrm_text", {"L_cycles": 10**6}, "L_cycles"),
        ("nanbeige", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_scaling": {"rope_type": "llama3"}}, "factor"),
    ],
)
def test_variants_that_are_not_built_are_refused(family, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        model_from_config(CONFIGS[family] | changes)
