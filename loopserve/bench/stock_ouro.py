"""Ouro at full depth, out of transformers' own classes, so that no code of a checkpoint's runs.

Gemma 2's layer has Ouro's four norms. It gets Llama's kind of norm, and loses its soft caps, sliding windows and scaled
embedding. The loops are unrolled into one stack whose layers share their weights. There is no gate.
"""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, Gemma2Config, Gemma2ForCausalLM
from transformers.models.gemma2.modeling_gemma2 import Gemma2DecoderLayer, Gemma2RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from loopserve.layers.weights import Target
from loopserve.models.ouro import Ouro

CACHE = "cache" if "cache" in signature(Gemma2DecoderLayer.forward).parameters else "past_key_values"
"""The name of that argument in this version of transformers."""

_NORMS = {  # Gemma 2's name, and Ouro's
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "input_layernorm_2",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "post_attention_layernorm_2",
}


def run_layer(layer: nn.Module, state: Tensor, **inputs: Any) -> Any:
    return layer(state, **inputs)


class UnrolledLayer(nn.Module):
    """A shared layer at one index of the unrolled stack.

    The layer sees a cache of only its own KV, so nothing in it depends on the index, and one compiled `run` serves
    the whole stack.
    """

    def __init__(self, layer: nn.Module, index: int, closing_norm: nn.Module | None) -> None:
        super().__init__()
        self.layer, self.index, self.closing_norm = layer, index, closing_norm
        self.run: Callable[..., Any] = run_layer

    def forward(self, state: Tensor, **inputs: Any) -> Any:
        inputs[CACHE] = Cache(layers=[inputs[CACHE].layers[self.index]])
        state = self.run(self.layer, state, **inputs)
        return state if self.closing_norm is None else self.closing_norm(state)


def _config(model: Ouro) -> Any:
    shape = model.shape
    depth = shape.num_loops * shape.num_layers
    return Gemma2Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=depth,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        query_pre_attn_scalar=shape.head_dim,
        hidden_activation="silu",
        max_position_embeddings=shape.max_positions,
        layer_types=["full_attention"] * depth,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        tie_word_embeddings=False,
        eos_token_id=None,
    )


def stock_ouro(model: Ouro, weights: Mapping[str, Target]) -> Any:
    """A `Gemma2ForCausalLM` with a copy of these weights, on their device. It never stops at EOS."""
    config, shape = _config(model), model.shape

    def filled(module: Any, name: str) -> Any:
        for own, _ in list(module.named_parameters()):
            target, (owner, _, leaf) = weights[f"{name}.{own}"], own.rpartition(".")
            copy = target.view.reshape(target.shape).clone(memory_format=torch.contiguous_format)
            setattr(module.get_submodule(owner), leaf, nn.Parameter(copy, requires_grad=False))
        return module

    def norm(name: str) -> Any:
        return filled(LlamaRMSNorm(shape.hidden_size, model.eps), name)

    def layer(name: str) -> Any:
        made = Gemma2DecoderLayer(config, 0)
        filled(made.self_attn, f"{name}.self_attn")
        filled(made.mlp, f"{name}.mlp")
        for theirs, ours in _NORMS.items():
            setattr(made, theirs, norm(f"{name}.{ours}"))
        return made

    with torch.device("meta"):
        whole = Gemma2ForCausalLM(config)
        layers = [layer(f"model.layers.{index}") for index in range(shape.num_layers)]
        whole.model.embed_tokens = filled(nn.Embedding(shape.vocab_size, shape.hidden_size), "model.embed_tokens")
        whole.model.norm = norm("model.norm")
        filled(whole.lm_head, "model.embed_tokens" if model.tied else "lm_head")
    # The public setting refuses SDPA for Gemma 2, whose soft caps are turned off here.
    whole.config._attn_implementation = "sdpa"  # noqa: SLF001
    loop_ends = range(len(layers) - 1, config.num_hidden_layers - 1, len(layers))  # the model itself norms the last
    whole.model.layers = nn.ModuleList(
        UnrolledLayer(shared, index, whole.model.norm if index in loop_ends else None)
        for index, shared in enumerate(layers * shape.num_loops)
    )
    whole.model.rotary_emb = Gemma2RotaryEmbedding(config)
    whole.model.rotary_emb.inv_freq = model.rope.frequencies(shape.head_dim)
    whole.model.rotary_emb.to(whole.model.norm.weight.device)
    return whole.eval()
