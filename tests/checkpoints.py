"""Checkpoints for the tests, and what they are expected to give."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

import loopserve
from loopserve import SamplingParams

DEMO = Path(loopserve.__file__).parent / "demo"
FIXTURES = Path(__file__).parent / "fixtures"
OURO_RANDOM = FIXTURES / "ouro-random"
MODELS = {"ouro-sums": DEMO, "ouro-random": OURO_RANDOM}


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def prompts_and_params(cases):
    prompts = [{"prompt_token_ids": case["prompt_token_ids"]} for case in cases]
    return prompts, [SamplingParams(**case["params"]) for case in cases]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


def write_numbering_tokenizer(folder, vocab):
    """Each token's text is its id and a comma."""
    tokenizer = Tokenizer(models.WordLevel({f"{token},": token for token in range(vocab)}, unk_token="0,"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_tiny_llama(folder, seed=0, **changes):
    """Random weights, grouped queries, heads of 24 and the demo's byte tokenizer."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 264,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": 256,
        "eos_token_id": 256,
        "tie_word_embeddings": False,
    } | changes
    shapes = {"model.embed_tokens": (264, 96), "model.norm": (96,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (264, 96)
    layer = {
        "input_layernorm": (96,),
        "post_attention_layernorm": (96,),
        "self_attn.q_proj": (96, 96),
        "self_attn.k_proj": (48, 96),
        "self_attn.v_proj": (48, 96),
        "self_attn.o_proj": (96, 96),
        "mlp.gate_proj": (160, 96),
        "mlp.up_proj": (160, 96),
        "mlp.down_proj": (96, 160),
    }
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(seed)
    noise = {name: torch.randn(shape, generator=generator) * 0.2 for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file({f"{name}.weight": x + (x.ndim == 1) for name, x in noise.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, folder)
    return folder
