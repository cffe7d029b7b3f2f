"""The engine's options, and the facts about a model that the engine plans with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loopserve.checks import Checker
from loopserve.errors import ConfigError

DTYPES = {
    "float32": "float32",
    "float": "float32",
    "fp32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "fp16": "float16",
    "auto": "auto",
}

DRAFT_ROWS = 128  # past this a row costs about as much as it can save

_check = Checker(ConfigError)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `LLM`."""

    model: str | os.PathLike[str] = "demo"
    """"demo", a folder or a Hub id."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    load_format: str = "auto"
    """"dummy" makes seeded random weights from config.json."""
    hf_overrides: Mapping[str, Any] | None = None
    """Entries that replace those of config.json."""
    device: Any = "auto"
    """"auto", "cpu", "cuda" or "cuda:N". Several ranks take the cards from there on, or a list: "cuda:2,cuda:0"."""
    dtype: Any = "auto"
    """"float32", "bfloat16" or "float16". "auto" is float32 on a CPU; on a GPU, bfloat16 unless stored as float16."""
    max_num_seqs: int = 256
    """Samples that run at once."""
    max_model_len: int | None = None
    """Prompt plus output. None takes the checkpoint's limit, or what the KV pool holds if that is less."""
    max_num_batched_tokens: int = 2048
    """Prompt positions in one tick. Running samples get their rows on top of these, so prompts never starve them."""
    gpu_memory_utilization: float = 0.9
    """The share of the card that weights, buffers and KV may take together."""
    kv_cache_memory_bytes: int | None = None
    """The size of the KV pool on each rank, instead of sizing it from free memory."""
    kv_layout: str = "alias"
    """"copy" stores every loop of every token, and copies a token's KV into the loops that it skips."""
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    """Launch each kernel from Python, without CUDA graphs."""
    async_scheduling: bool = True
    """Keep a few ticks queued on a GPU. False waits for each tick, which helps when debugging."""
    command_route: str = "mapped"
    """The device reads and writes pinned host memory directly ("mapped"), or through asynchronous copies ("copy")."""
    logprobs_mode: str = "raw"
    """"processed" reports the distribution that was sampled: after penalties, temperature and filters."""
    seed: int = 0
    """Of the random first state that some models give each position. Requests have their own seeds."""
    speculate: bool | None = None
    """Start a token's successors on a guess, while that pays. None does so on a GPU, for the models that allow it."""
    tensor_parallel_size: int = 1
    """Ranks that share each layer's heads and MLP."""
    pipeline_parallel_size: int = 1
    """Stages, each with a run of the layers."""
    rank_timeout: float = 60
    """Seconds for which a tick or a transition may wait for another rank before the engine fails."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise _check.refuse("model", '"demo", a folder or a Hub id', self.model)
        if self.hf_overrides is not None and not isinstance(self.hf_overrides, Mapping):
            raise _check.refuse("hf_overrides", "a mapping", self.hf_overrides)
        _check.choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        _check.choice("dtype", str(self.dtype).removeprefix("torch."), DTYPES)
        _check.choice("kv_layout", self.kv_layout, ("alias", "copy"))
        _check.choice("command_route", self.command_route, ("mapped", "copy"))
        _check.choice("logprobs_mode", self.logprobs_mode, ("raw", "processed", "raw_logprobs", "processed_logprobs"))
        _check.integer("seed", self.seed, 0, 2**31 - 1)
        _check.integer("max_num_seqs", self.max_num_seqs, 1, 16384)
        _check.integer("max_num_batched_tokens", self.max_num_batched_tokens, 1, 65536)
        _check.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self.max_model_len is not None:
            _check.integer("max_model_len", self.max_model_len, 2)
        if self.kv_cache_memory_bytes is not None:
            _check.integer("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1)
        for name in ("enable_prefix_caching", "enforce_eager", "async_scheduling"):
            _check.flag(name, getattr(self, name))
        if self.speculate is not None:
            _check.flag("speculate", self.speculate)
        for name in ("tensor_parallel_size", "pipeline_parallel_size"):
            _check.integer(name, getattr(self, name), 1)
        _check.number("rank_timeout", self.rank_timeout, 1, 86400)

    @property
    def ranks(self) -> int:
        return int(self.tensor_parallel_size * self.pipeline_parallel_size)

    @property
    def dtype_name(self) -> str:
        return DTYPES[str(self.dtype).removeprefix("torch.")]


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    """The Mamba-2 layers of a model. Their state belongs to a slot, in float32, and is overwritten at each position."""

    layers: int = 0
    heads: int = 0
    head_dim: int = 0
    groups: int = 0
    state_size: int = 0
    taps: int = 0

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def convolved_size(self) -> int:
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def projected_size(self) -> int:
        """The gate, the convolved channels, and a time step per head."""
        return self.inner_size + self.convolved_size + self.heads

    @property
    def slot_bytes(self) -> int:
        return 4 * self.layers * (self.taps * self.convolved_size + self.inner_size * self.state_size)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    """Attention layers in one loop."""
    outer_layers: int = 0
    """Attention layers of a prelude and a coda, which run once per position and share one record."""
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    num_loops: int
    extra_loops: int = 0
    """How many more than `num_loops` a request may ask for."""
    mamba: MambaShape = MambaShape()

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def loop_limit(self) -> int:
        return self.num_loops + self.extra_loops

    @property
    def prelude(self) -> int:
        """1 if there is a prelude. The scheduler and the device count it as a position's first loop."""
        return int(self.outer_layers > 0)

    @property
    def shares_prefixes(self) -> bool:
        """Records alone cannot continue a prompt that has also left a state in its slot."""
        return not self.mamba.layers

    @property
    def record_shape(self) -> tuple[int, int, int, int]:
        """One position at one loop: [layer, K or V, head, channel]."""
        return max(self.num_layers, self.outer_layers, 1), 2, self.num_kv_heads, self.head_dim


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How much one engine holds. The scheduler stays within it and the device buffers are sized by it."""

    slots: int
    positions: int
    loops: int
    """The most records that one position can hold."""
    prefill_rows: int
    """Rows of prompts and of rebuilt outputs in one tick."""
    records: int
    """Usable records, with ids from 1. Record 0 is scratch."""
    copies_kv: bool
    window: int = 1
    """The most positions that one slot decodes at once. All but the first run on a guess."""

    @property
    def decode_positions(self) -> int:
        """Places for the state of a decoding position."""
        return self.slots * self.window

    @property
    def draft_rows(self) -> int:
        """The most live rows in a tick with guesses."""
        return min(self.decode_positions, DRAFT_ROWS) if self.window > 1 else 0

    @property
    def decode_rows(self) -> int:
        return max(self.slots, self.draft_rows)

    @property
    def rows(self) -> int:
        return self.decode_rows + self.prefill_rows

    @property
    def records_per_row(self) -> int:
        """The most records that one row takes in one tick."""
        return self.loops if self.copies_kv else 1

    @property
    def spare_records(self) -> int:
        """The copy layout needs a full grant even in mid-token."""
        return self.records_per_row if self.copies_kv else 0

    def tokens_in_pool(self, loops: int) -> int:
        """The longest prompt plus output that is sure to fit on its own. The last token has no KV."""
        return (self.records - self.spare_records) // loops + 1

    @property
    def upload_positions(self) -> int:
        """Positions whose tables one tick's commands can carry."""
        return max(self.positions, 2**18 // max(self.loops, 4))
