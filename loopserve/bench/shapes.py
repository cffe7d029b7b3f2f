"""Configs of the shapes that are measured, for use with random weights."""

from typing import Any

OURO_1_4B: dict[str, Any] = {
    "model_type": "ouro",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "total_ut_steps": 4,
    "early_exit_threshold": 1.0,
    "eos_token_id": 0,
    "torch_dtype": "bfloat16",
}

OURO_SMALL: dict[str, Any] = OURO_1_4B | {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}

HUGINN_0125: dict[str, Any] = {
    "model_type": "huginn_raven",
    "vocab_size": 65536,
    "n_embd": 5280,
    "n_heads": 55,
    "intermediate_size": 17920,
    "n_layers_in_prelude": 2,
    "n_layers_in_recurrent_block": 4,
    "n_layers_in_coda": 2,
    "mean_recurrence": 32,
}


def _decoder(kind: str, vocab: int, width: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }


GRANITE_H_350M = _decoder("granitemoehybrid", 100352, 768, 2048, 32, 12, 4) | {
    "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
    "num_local_experts": 0,
    "shared_intermediate_size": 2048,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "attention_multiplier": 1 / 64,
}

DORY_4B = _decoder("dory", 131072, 2560, 7168, 36, 16, 4) | {
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": False,
}
HRM_TEXT_1B = _decoder("hrm_text", 65536, 1536, 4096, 16, 12, 12) | {
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
INKLING_2_MINI: dict[str, Any] = {  # the family's defaults are this model's sizes
    "model_type": "inkling2_loop_text",
    "max_position_embeddings": 32768,
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.attn.*"]},
}

SHAPES = {
    "ouro-1.4b": OURO_1_4B,
    "ouro-small": OURO_SMALL,
    "dory-4b": DORY_4B,
    "dory-4b-nvfp4": DORY_4B | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
    "hrm-text-1b": HRM_TEXT_1B,
    "inkling-2-mini": INKLING_2_MINI,
    "huginn-0125": HUGINN_0125,
    "nanbeige-4.2-3b": _decoder("nanbeige", 166144, 3072, 10752, 22, 48, 8) | {"head_dim": 128, "num_loops": 2},
    "llama-3.2-1b": _decoder("llama", 128256, 2048, 8192, 16, 32, 8),
    "qwen2.5-1.5b": _decoder("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "qwen3-1.7b": _decoder("qwen3", 151936, 2048, 6144, 28, 16, 8),
    "qwen3-8b": _decoder("qwen3", 151936, 4096, 12288, 36, 32, 8)
    | {"head_dim": 128, "tie_word_embeddings": False, "architectures": ["Qwen3ForCausalLM"]},
    "granite-4.0-h-350m": GRANITE_H_350M,
}
