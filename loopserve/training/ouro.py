"""`TrainableOuro`: load, score, unroll and save."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from loopserve.checkpoint import TensorFiles, locate, read_config
from loopserve.checks import Checker
from loopserve.errors import CheckpointError, ConfigError
from loopserve.models import model_from_config
from loopserve.models.loading import open_checkpoint
from loopserve.models.ouro import Ouro
from loopserve.training import files, inputs
from loopserve.training.core import Core
from loopserve.training.layers import widen

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INITIAL_STD = 0.02


class Scores(NamedTuple):
    logprobs: Tensor
    """[sample, completion token], in at least float32, and 0 past a completion's end."""
    mask: Tensor
    """True where there is a token."""


class Unrolled(NamedTuple):
    logits: Tensor
    """[sample, position, loop, vocabulary]: the next token's logits, if the position exited after that loop."""
    gate_logits: Tensor
    """[sample, position, loop]. The sigmoid is the chance to exit after that loop, having come so far."""
    depths: Tensor
    """[sample, position]: the loop whose KV later positions saw from there on, counted from 1."""


class TrainableOuro(nn.Module):
    """Parameters have the checkpoint's names, so `engine.update_weights(model.named_parameters())` takes them."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Random weights, from torch's global generator, for the contents of a config.json."""
        super().__init__()
        facts = _describe(config)
        self._config, self._shape, self._aliases = copy.deepcopy(dict(config)), facts.shape, facts.aliases
        self._texts: dict[str, str] = {}
        self.model = Core(facts.shape, facts.eps, facts.rope)
        self.lm_head = None if facts.tied else nn.Linear(facts.shape.hidden_size, facts.shape.vocab_size, bias=False)
        for name, weight in self.named_parameters():
            # Each branch is normed to unit size, which would drown a small embedding. A tied one must suit the head.
            if weight.ndim == 2:
                nn.init.normal_(weight, std=1 if "embed_tokens" in name and not facts.tied else _INITIAL_STD)
        nn.init.zeros_(self.model.early_exit_gate.bias)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] = "demo",
        *,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        revision: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load "demo", a folder or a Hub id."""
        if dtype not in _DTYPES:
            raise Checker(ConfigError).refuse("dtype", "one of " + ", ".join(map(str, _DTYPES)), dtype)
        folder = locate(model, revision=revision, accept=lambda folder: _describe(read_config(folder, hf_overrides)))
        config, tensors = open_checkpoint(folder, read_config(folder, hf_overrides))
        with torch.device("meta"):
            loaded = cls(config)
        loaded.to(dtype).to_empty(device=device)
        loaded._read(folder, tensors)
        return loaded

    def _read(self, folder: Path, tensors: TensorFiles) -> None:
        files.read_weights(tensors, self, self._aliases)
        self._texts = files.read_text_files(folder)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        """Write a folder that `LLM` loads, with the tokenizer of the checkpoint `tokenizer`, or else the loaded one."""
        texts = self._texts
        if tokenizer is not None:
            texts = files.read_text_files(locate(tokenizer, weights=False))
            if "tokenizer.json" not in texts:
                raise CheckpointError(f"{tokenizer} has no tokenizer.json")
        files.write_checkpoint(Path(folder).expanduser(), self, self._config, texts)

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
        batch = inputs.pad_rollouts(self._shape, prompt_ids, completion_ids, exit_depths, self._device)
        temperatures = inputs.temperatures(temperature, len(batch.tokens))
        logits = self._logits(self.model.exit_states(batch.tokens, batch.depths)[batch.predicts])
        logits = logits / logits.new_tensor(temperatures)[batch.mask.nonzero()[:, :1]]
        chosen = -F.cross_entropy(logits, batch.targets[batch.mask], reduction="none")
        return Scores(chosen.new_zeros(batch.mask.shape).masked_scatter(batch.mask, chosen), batch.mask)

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
        return widen(F.linear(states, self.model.embed_tokens.weight) if self.lm_head is None else self.lm_head(states))


def _describe(config: object) -> Ouro:
    if not isinstance(config, Mapping):
        raise Checker(CheckpointError).refuse("config", "a mapping (from_pretrained takes a checkpoint's name)", config)
    if config.get("model_type") != "ouro":
        raise CheckpointError(f"TrainableOuro needs model_type 'ouro', got {config.get('model_type')!r}")
    facts = model_from_config(config)
    assert isinstance(facts, Ouro)
    return facts
