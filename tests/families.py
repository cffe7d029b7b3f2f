"""A tiny random checkpoint of each family, with the demo's byte tokenizer."""

import json
import shutil

import torch
from safetensors.torch import save_file

from loopserve.layers.loader import WeightLoader
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models import model_from_config
from tests.checkpoints import DEMO, write_tiny_llama

SIZES = {
    "vocab_size": 264,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
GRANITE = SIZES | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "num_local_experts": 0,
    "shared_intermediate_size": 160,
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.8,
}
SLIDING, FULL = "sliding_attention", "full_attention"
DORY = SIZES | {
    "num_hidden_layers": 5,
    "n_input_layers": 1,
    "n_output_layers": 1,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 12,
    "ngpt_alpha_init": 0.4,
}
HRM_TEXT = SIZES | {"num_hidden_layers": 1, "L_cycles": 2, "embedding_scale": 7.0}
INKLING = SIZES | {
    "vocab_size": 272,
    "unpadded_vocab_size": 264,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid"],
    "n_layers_per_attn_res_block": 1,
    "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 2, "gate_rank": 6, "is_varloop": True},
    **{f"swa_{name}": SIZES[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")},
    "sliding_window_size": 12,
    "d_rel": 5,
    "rel_extent": 20,
    "log_scaling_n_floor": 16,
    "qk_l2_clip_threshold": 4.5,
    "rel_l2_clip_threshold": 2.0,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "route_scale": 2.0,
    "final_logit_softcapping": 5.0,
}
CONFIGS = {
    "dory": DORY | {"model_type": "dory"},
    "hrm_text": HRM_TEXT | {"model_type": "hrm_text"},
    "inkling": INKLING | {"model_type": "inkling2_loop_text"},
    "qwen2": SIZES | {"model_type": "qwen2"},
    "qwen3": SIZES | {"model_type": "qwen3"},
    "looped_qwen3": SIZES | {"model_type": "looped_qwen3", "loop_layers": [0, 1], "num_loops": 3, "loop_step": 0.5},
    "nanbeige": SIZES | {"model_type": "nanbeige", "num_loops": 2},
    "granite": GRANITE | {"model_type": "granitemoehybrid"},
    "huginn": {
        "model_type": "huginn_raven",
        "vocab_size": 264,
        "n_embd": 96,
        "n_heads": 4,
        "intermediate_size": 160,
        "n_layers_in_prelude": 1,
        "n_layers_in_recurrent_block": 1,
        "n_layers_in_coda": 1,
        "mean_recurrence": 4,
        "block_size": 1024,
        "eos_token_id": 256,
    },
}
FAMILIES = ["ouro", "llama", *CONFIGS]
MIXED_EXITS = {"huginn": 0.9}
"""Thresholds at which tokens exit at several depths, where the checkpoint's own does not give that."""


def weight_targets(config):
    model_from_config(config).build(weights := WeightMap(on_meta, torch.float32))
    return weights.targets


def write_family(family, folder, **changes):
    if family == "ouro":
        return DEMO
    if family == "llama":
        return write_tiny_llama(folder)
    config = CONFIGS[family] | changes
    save_file(dict(WeightLoader(weight_targets(config), {}).random(torch.device("cpu"))), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, folder)
    return folder


def announce(folder, entry_points):
    """The metadata of an installed package with these families. `folder` must then be on the import path."""
    (info := folder / "families-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: families\nVersion: 1\n")
    lines = [f"{name} = {target}\n" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("".join(["[loopserve.models]\n", *lines]))
