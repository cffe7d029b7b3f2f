"""Ouro as ordinary PyTorch modules. It shares no arithmetic with the engine or `TrainableModel`, so it checks both.

Loop `d` of a position sees the KV that each earlier position had at loop `min(d, its depth)`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from loopserve.layers.rope import Rope
from loopserve.models.ouro import Ouro
from loopserve.planning.shapes import ModelShape
from loopserve.training import TrainableModel, inputs
from loopserve.training.results import Scores, Unrolled


def widen(x: Tensor) -> Tensor:
    """Converts to float32, unless `x` is already wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Loop(NamedTuple):
    """What all layers of one loop share."""

    cos: Tensor  # [position, head_dim / 2]
    sin: Tensor
    exited: Tensor  # [sample, position]: the positions that ran their last loop before this one
    run_on: bool
    """Whether positions that have exited must still get the state that another loop would have given them."""


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(widen(x), self.weight.shape, widen(self.weight), self.eps).to(self.weight.dtype)


class OuroAttention(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.head_dim, self.group = shape.head_dim, shape.num_heads // shape.num_kv_heads
        self.q_proj = nn.Linear(shape.hidden_size, shape.num_heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(shape.hidden_size, shape.num_kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.hidden_size, shape.num_kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.num_heads * shape.head_dim, shape.hidden_size, bias=False)

    def forward(self, x: Tensor, loop: Loop, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also returns each position's latest KV, [K or V, sample, head, position, channel], for the next loop."""
        q = _rotate(self._heads(self.q_proj(x)), loop)
        fresh = torch.stack([_rotate(self._heads(self.k_proj(x)), loop), self._heads(self.v_proj(x))])
        latest = fresh if earlier is None else torch.where(loop.exited[:, None, :, None], earlier, fresh)

        visible, mask = latest, None
        if loop.run_on and earlier is not None:
            # Later positions must see the KV that a position exited with, while it sees its own from this loop.
            at = torch.arange(x.shape[1], device=x.device)
            visible, mask = torch.cat([latest, fresh], 3), torch.cat([at[:, None] > at, at[:, None] == at], 1)
        k, v = visible.repeat_interleave(self.group, 2) if self.group > 1 else visible
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.o_proj(attended.transpose(1, 2).flatten(2)), latest

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (-1, self.head_dim)).transpose(1, 2)


def _rotate(x: Tensor, loop: Loop) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * loop.cos - high * loop.sin, high * loop.cos + low * loop.sin], -1).to(x.dtype)


class OuroMlp(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Layer(nn.Module):
    def __init__(self, shape: ModelShape, eps: float) -> None:
        super().__init__()
        self.self_attn, self.mlp = OuroAttention(shape), OuroMlp(shape)
        self.input_layernorm = RmsNorm(shape.hidden_size, eps)
        self.input_layernorm_2 = RmsNorm(shape.hidden_size, eps)
        self.post_attention_layernorm = RmsNorm(shape.hidden_size, eps)
        self.post_attention_layernorm_2 = RmsNorm(shape.hidden_size, eps)

    def forward(self, h: Tensor, loop: Loop, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        attended, latest = self.self_attn(self.input_layernorm(h), loop, earlier)
        h = h + self.input_layernorm_2(attended)
        return h + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(h))), latest


class Core(nn.Module):
    def __init__(self, shape: ModelShape, eps: float, rope: Rope) -> None:
        super().__init__()
        self.shape, self.rope = shape, rope
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(Layer(shape, eps) for _ in range(shape.num_layers))
        self.norm = RmsNorm(shape.hidden_size, eps)
        self.early_exit_gate = nn.Linear(shape.hidden_size, 1)

    def exit_states(self, tokens: Tensor, depths: Tensor) -> Tensor:
        """Each position's state after its last loop: [sample, position, channel]."""
        h: Tensor = self.embed_tokens(tokens)
        cos_sin, kv = self._cos_sin(tokens), self._no_kv()
        for done in range(int(depths.max())):
            exited = depths <= done
            h = torch.where(exited[..., None], h, self._loop(h, Loop(*cos_sin, exited, run_on=False), kv))
        return h

    def all_states(self, tokens: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """States and gate logits after every loop, [sample, position, loop, ...], and the gate's depths."""
        h = self.embed_tokens(tokens)
        cos_sin, kv = self._cos_sin(tokens), self._no_kv()
        exited, depths = torch.zeros_like(tokens, dtype=torch.bool), torch.zeros_like(tokens)
        survival = torch.ones_like(thresholds)
        states, gates = [], []
        for _ in range(self.shape.num_loops):
            h = self._loop(h, Loop(*cos_sin, exited, run_on=True), kv)
            states.append(h)
            gates.append(self.early_exit_gate(h)[..., 0])
            depths = depths + ~exited
            survival = survival * (1 - gates[-1].detach().sigmoid())
            exited = exited | ((1 - survival >= thresholds) & (thresholds < 1))
        return torch.stack(states, 2), torch.stack(gates, 2), depths

    def _loop(self, h: Tensor, loop: Loop, kv: list[Tensor | None]) -> Tensor:
        for index, layer in enumerate(self.layers):
            h, kv[index] = layer(h, loop, kv[index])
        state: Tensor = self.norm(h)
        return state

    def _cos_sin(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Computed on each call, because `to(torch.bfloat16)` would round a registered buffer."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        angles = positions[:, None] * self.rope.frequencies(self.shape.head_dim).to(tokens.device)
        length = self.rope.score_scale**0.5
        return angles.cos() * length, angles.sin() * length

    def _no_kv(self) -> list[Tensor | None]:
        return [None] * len(self.layers)


class TrainableOuro(nn.Module):
    def __init__(self, config):
        super().__init__()
        family = Ouro(config)
        self._shape = shape = family.shape
        self.model = Core(shape, family.eps, family.rope)
        self.lm_head = None if family.tied else nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)

    @classmethod
    def from_pretrained(cls, name, device="cpu", **options):
        loaded = TrainableModel.from_pretrained(name, **options)
        (model := cls(loaded.checkpoint_config)).load_state_dict(loaded.state_dict())
        return model.to(device)

    def forward(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        exit_depths: Sequence[Sequence[int]],
        temperature: float | Sequence[float] = 1.0,
    ) -> Scores:
        samples = inputs.read_rollouts(self._shape, prompt_ids, completion_ids, exit_depths)
        temperatures = inputs.temperatures(temperature, len(samples))
        tokens, loops = self._pad([each.tokens[:-1] for each in samples]), self._pad([each.loops for each in samples])
        predicts = self._pad([each.is_scored[1:] for each in samples]).bool()
        mask = self._pad([each.is_scored[each.prompt_length :] for each in samples], least=0).bool()
        targets = self._pad([each.tokens[each.prompt_length :] for each in samples], least=0)
        logits = self._logits(self.model.exit_states(tokens, loops)[predicts])
        logits = logits / logits.new_tensor(temperatures)[mask.nonzero()[:, :1]]
        chosen = -F.cross_entropy(logits, targets[mask], reduction="none")
        return Scores(chosen.new_zeros(mask.shape).masked_scatter(mask, chosen), mask)

    def unroll(self, tokens: Tensor, exit_threshold: float | Tensor = 1.0) -> Unrolled:
        tokens = inputs.token_matrix(self._shape, tokens, self._device)
        states, gate_logits, depths = self.model.all_states(tokens, inputs.thresholds(exit_threshold, tokens))
        return Unrolled(self._logits(states), gate_logits, depths)

    @property
    def _device(self) -> torch.device:
        return self.model.embed_tokens.weight.device

    def _logits(self, states: Tensor) -> Tensor:
        if self.lm_head is not None:
            return widen(self.lm_head(states))
        return widen(F.linear(states, self.model.embed_tokens.weight))

    def _pad(self, rows: Sequence[Sequence[int]], least: int = 1) -> Tensor:
        """On the right, where causal attention hides the padding."""
        width = max(least, *map(len, rows))
        return torch.tensor([[*row] + [0] * (width - len(row)) for row in rows], dtype=torch.int64, device=self._device)
