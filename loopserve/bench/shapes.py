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

SHAPES = {"ouro-1.4b": OURO_1_4B, "ouro-small": OURO_SMALL}
