"""`TrainableOuro`: Ouro in plain PyTorch. It shares no arithmetic with the engine, so it can check `TrainableModel`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from loopserve.checkpoint.adapters import merged_weights
from loopserve.errors import CheckpointError
from loopserve.models.base import Model
from loopserve.models.ouro import Ouro
from loopserve.training import inputs
from loopserve.training.base import INITIAL_STD, Scores, Trainable, Unrolled
from loopserve.training.core import Core
from loopserve.training.layers import widen


class TrainableOuro(Trainable):
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Random weights, from torch's global generator, for the contents of a config.json."""
        super().__init__(config)
        facts = self._family
        assert isinstance(facts, Ouro)
        self.model = Core(facts.shape, facts.eps, facts.rope)
        self.lm_head = None if facts.tied else nn.Linear(facts.shape.hidden_size, facts.shape.vocab_size, bias=False)
        for name, weight in self.named_parameters():
            # Each branch is normed to unit size, which would drown a small embedding. A tied one must suit the head.
            if weight.ndim == 2:
                nn.init.normal_(weight, std=1 if "embed_tokens" in name and not facts.tied else INITIAL_STD)
        nn.init.zeros_(self.model.early_exit_gate.bias)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] = "demo",
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype | str = torch.float32,
        revision: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load "demo", a folder or a Hub id."""
        return cls._load(cls, model, device, dtype, revision, hf_overrides)

    @classmethod
    def _describe(cls, config: object) -> Model:
        if isinstance(config, Mapping) and config.get("model_type") != "ouro":
            raise CheckpointError(
                f"TrainableOuro needs model_type 'ouro', got {config.get('model_type')!r}: use TrainableModel"
            )
        if (family := super()._describe(config)).shape.sliding.window:
            raise CheckpointError("TrainableOuro has no sliding window: use TrainableModel")
        return family

    def forward(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        exit_depths: Sequence[Sequence[int]],
        temperature: float | Sequence[float] = 1.0,
    ) -> Scores:
        """The log-probability of each completion token, with every position run to the depth that it had.

        Each list has one entry per sample: its `prompt_token_ids`, `token_ids` and `exit_depths` from the engine.
        """
        samples = inputs.read_rollouts(self._shape, prompt_ids, completion_ids, exit_depths, least_depth=1)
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
        """Every loop of every position, for a loss that trains the gate. `tokens` is [sample, position].

        A position exits where the gate reaches its `exit_threshold`: one number, or a tensor shaped like `tokens`.
        1 turns the gate off, as in a prompt. Later positions see the KV that it exited with, but its own loops go on.
        """
        tokens = inputs.token_matrix(self._shape, tokens, self._device)
        states, gate_logits, depths = self.model.all_states(tokens, inputs.thresholds(exit_threshold, tokens))
        return Unrolled(self._logits(states), gate_logits, depths)

    @property
    def _device(self) -> torch.device:
        return self.model.embed_tokens.weight.device

    def _logits(self, states: Tensor) -> Tensor:
        if self.lm_head is not None:
            return widen(self.lm_head(states))
        embedding = dict(merged_weights(self.model.embed_tokens))["weight"]  # an adapter on it is on the head too
        return widen(F.linear(states, embedding.to(self.model.embed_tokens.weight.dtype)))

    def _pad(self, rows: Sequence[Sequence[int]], least: int = 1) -> Tensor:
        """On the right, where causal attention hides the padding."""
        width = max(least, *map(len, rows))
        return torch.tensor([[*row] + [0] * (width - len(row)) for row in rows], dtype=torch.int64, device=self._device)
