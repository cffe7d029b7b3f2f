"""The looped stack, with last-exited KV: loop `d` of a position sees each earlier one at loop `min(d, its depth)`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from loopserve.checkpoint.adapters import merged_weights
from loopserve.layers.rope import Rope
from loopserve.shapes import ModelShape
from loopserve.training.layers import Layer, Loop, RmsNorm, widen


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
            gates.append(self._gate(h))
            depths = depths + ~exited
            survival = survival * (1 - gates[-1].detach().sigmoid())
            exited = exited | ((1 - survival >= thresholds) & (thresholds < 1))
        return torch.stack(states, 2), torch.stack(gates, 2), depths

    def _loop(self, h: Tensor, loop: Loop, kv: list[Tensor | None]) -> Tensor:
        for index, layer in enumerate(self.layers):
            h, kv[index] = layer(h, loop, kv[index])
        state: Tensor = self.norm(h)
        return state

    def _gate(self, h: Tensor) -> Tensor:
        """Runs in float32 even under autocast, since rounding moves exits."""
        gate = dict(merged_weights(self.early_exit_gate))
        with torch.autocast(h.device.type, enabled=False):
            return F.linear(widen(h), widen(gate["weight"]), widen(gate["bias"]))[..., 0]

    def _cos_sin(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Computed on each call, because `to(torch.bfloat16)` would round a registered buffer."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        angles = positions[:, None] * self.rope.frequencies(self.shape.head_dim).to(tokens.device)
        length = self.rope.score_scale**0.5
        return angles.cos() * length, angles.sin() * length

    def _no_kv(self) -> list[Tensor | None]:
        return [None] * len(self.layers)
