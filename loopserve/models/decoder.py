"""A stack of pre-norm attention and SwiGLU layers with Llama's tensor names, run once per loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from loopserve.checks import Checker
from loopserve.config import ModelShape
from loopserve.errors import CheckpointError
from loopserve.models.base import Allocate, Model, Target
from loopserve.ops import Ops
from loopserve.ops.state import Batch

MAX_HEAD_DIM = 256
MAX_LOOPS = 256

check = Checker(CheckpointError)

# Options that change the forward pass, each with the values that leave it as it is built here.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
}


def size(config: Mapping[str, Any], name: str, default: int | None = None, most: int = 2**24) -> int:
    value = config.get(name)
    return check.integer(f"{name} in config.json", default if value is None else value, 1, most)


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    for name, neutral in _NEUTRAL.items():
        if config.get(name) is not None and config[name] not in neutral:
            raise CheckpointError(f"{name}={config[name]!r} in config.json is not supported")
    for kind in check.items("layer_types in config.json", config.get("layer_types") or ()):
        if kind != "full_attention":
            raise CheckpointError(f"the layer type {kind!r} in config.json is not supported")


def _rope_theta(config: Mapping[str, Any]) -> float:
    theta = config.get("rope_theta", 10000.0)
    for name in ("rope_scaling", "rope_parameters"):
        rope = config.get(name) or {}
        if not isinstance(rope, Mapping):
            raise check.refuse(f"{name} in config.json", "an object", rope)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind != "default" or rope.get("partial_rotary_factor", 1) != 1:
            raise CheckpointError(f"{name}={dict(rope)!r} in config.json is not supported: only plain RoPE is")
        theta = rope.get("rope_theta", theta)
    return check.number("rope_theta in config.json", theta, 0, 1e30, above=True)


def _read_shape(config: Mapping[str, Any], loops: int) -> ModelShape:
    hidden, heads = size(config, "hidden_size", most=2**15), size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", heads)
    head_dim = size(config, "head_dim", hidden // heads, MAX_HEAD_DIM)
    if heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
    if head_dim % 2:
        raise CheckpointError(f"head_dim ({head_dim}) must be even for RoPE")
    return ModelShape(
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=size(config, "intermediate_size"),
        num_layers=size(config, "num_hidden_layers", most=1024),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=size(config, "max_position_embeddings", 2048),
        num_loops=loops,
    )


class Placer:
    """Allocates weights and notes the checkpoint name of each."""

    def __init__(self, allocate: Allocate, dtype: torch.dtype) -> None:
        self._allocate, self._dtype = allocate, dtype
        self.targets: dict[str, Target] = {}

    def fused(self, *shape: int) -> Tensor:
        return self._allocate(shape, self._dtype)

    def part(self, name: str, view: Tensor) -> None:
        self.targets[name] = Target(tuple(view.shape), view)

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._allocate(shape, dtype or self._dtype)
        self.part(name, tensor)
        return tensor

    def rotated(self, name: str, view: Tensor, head_dim: int) -> None:
        """Store channel i of each head next to channel i + head_dim / 2, which RoPE pairs it with.

        Q and K get the same order, so their products do not change.
        """
        self.targets[name] = Target(tuple(view.shape), view.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2))


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    attention_branch_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    mlp_branch_norm: Tensor | None


class Decoder(Model):
    branch_norms: ClassVar[bool] = False
    """Whether the outputs of attention and of the MLP are normed before they are added."""

    def __init__(self, config: Mapping[str, Any], loops: int = 1) -> None:
        _refuse_unsupported(config)
        self.shape = _read_shape(config, loops)
        self.exit_threshold = 1.0
        self.eps = check.number("rms_norm_eps in config.json", config.get("rms_norm_eps", 1e-6), 0, 1)
        self.theta = _rope_theta(config)
        self.tied = check.flag("tie_word_embeddings in config.json", config.get("tie_word_embeddings") or False)
        self.aliases = {"lm_head.weight": "model.embed_tokens.weight"} if self.tied else {}

    def place_weights(self, allocate: Allocate, dtype: torch.dtype) -> dict[str, Target]:
        placer = Placer(allocate, dtype)
        self._place(placer)
        return placer.targets

    def _place(self, placer: Placer) -> None:
        vocab, width = self.shape.vocab_size, self.shape.hidden_size
        self.embedding = placer.whole("model.embed_tokens.weight", vocab, width)
        self.layers = [self._place_layer(placer, f"model.layers.{index}.") for index in range(self.shape.num_layers)]
        self.norm = placer.whole("model.norm.weight", width)
        self.unembedding = self.embedding if self.tied else placer.whole("lm_head.weight", vocab, width)

    def _place_layer(self, placer: Placer, prefix: str) -> Layer:
        width, inner, head_dim = self.shape.hidden_size, self.shape.intermediate_size, self.shape.head_dim
        q, kv = self.shape.num_heads * head_dim, self.shape.num_kv_heads * head_dim
        qkv, gate_up = placer.fused(q + 2 * kv, width), placer.fused(2 * inner, width)
        placer.rotated(prefix + "self_attn.q_proj.weight", qkv[:q], head_dim)
        placer.rotated(prefix + "self_attn.k_proj.weight", qkv[q : q + kv], head_dim)
        placer.part(prefix + "self_attn.v_proj.weight", qkv[q + kv :])
        placer.part(prefix + "mlp.gate_proj.weight", gate_up[0::2])
        placer.part(prefix + "mlp.up_proj.weight", gate_up[1::2])

        def norm(name: str) -> Tensor:
            return placer.whole(f"{prefix}{name}.weight", width)

        return Layer(
            attention_norm=norm("input_layernorm"),
            qkv=qkv,
            output=placer.whole(prefix + "self_attn.o_proj.weight", width, q),
            attention_branch_norm=norm("input_layernorm_2") if self.branch_norms else None,
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=gate_up,
            down=placer.whole(prefix + "mlp.down_proj.weight", width, inner),
            mlp_branch_norm=norm("post_attention_layernorm_2") if self.branch_norms else None,
        )

    def frequencies(self) -> Tensor:
        exponents = torch.arange(0, self.shape.head_dim, 2, dtype=torch.float32, device="cpu") / self.shape.head_dim
        return torch.reciprocal(self.theta**exponents)

    def device_threshold(self, threshold: float) -> float:
        """A saturated gate reaches a probability of exactly 1, so 1 becomes a value that nothing reaches."""
        return threshold if threshold < 1 else 2.0

    def loop(self, ops: Ops, batch: Batch) -> None:
        rows = batch.counts.computed
        attention = ops.plan_attention(batch)
        ops.rotary(batch)
        ops.enter(batch, self.embedding, self.layers[0].attention_norm, self.eps)
        for index, layer in enumerate(self.layers):
            ops.project_qkv(batch, layer.qkv, index)
            ops.attend(batch, attention, index)
            ops.linear(batch, batch.attended, layer.output, batch.branch, rows)
            ops.add_norm(batch, layer.attention_branch_norm, layer.mlp_norm, self.eps, False)
            ops.swiglu(batch, layer.gate_up)
            ops.linear(batch, batch.inner, layer.down, batch.branch, rows)
            closing = layer is self.layers[-1]
            following = self.norm if closing else self.layers[index + 1].attention_norm
            ops.add_norm(batch, layer.mlp_branch_norm, following, self.eps, closing)

    def head(self, ops: Ops, batch: Batch) -> None:
        ops.gather_picks(batch)
        ops.linear(batch, batch.normed, self.unembedding, batch.logits, batch.report.picks)
