"""The engine's options, and the facts about a model that the engine plans with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from loopserve import vllm_arguments
from loopserve.checks import Checker
from loopserve.errors import ConfigError, UnknownOptionError
from loopserve.jsonfile import read_text
from loopserve.settings import check_settings, setting

if TYPE_CHECKING:
    import torch

MAMBA_CHUNK = 16  # positions from one stored state to the next
MIN_SLIDING_MARGIN = 64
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

TOOL_CALL_PARSERS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), "hermes"),
    **dict.fromkeys(("qwen3_xml", "qwen3_coder"), "qwen3_xml"),
    **dict.fromkeys(("llama3_json", "llama4_json", "llama3"), "llama3_json"),
}
"""vLLM's and SGLang's names for the three formats of a tool call."""

DRAFT_ROWS = 128  # with more rows in a tick, a draft costs about as much as it can save

_check = Checker(ConfigError)


def _model(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        raise _check.refuse("model", '"demo", a folder or a Hub id', value)
    return value


def _download_dir(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise _check.refuse("download_dir", "the path of a folder", value)
    return os.path.abspath(os.path.expanduser(value))


def _hf_overrides(value: object) -> object:
    if not isinstance(value, Mapping):
        raise _check.refuse("hf_overrides", "a mapping", value)
    return value


def _chat_template(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise _check.refuse("chat_template", "a Jinja template or the path of one", value)
    if isinstance(value, str) and "{" in value and not os.path.exists(value):
        return value
    return read_text(Path(value))


def _dtype(value: object) -> object:
    _check.choice("dtype", str(value).removeprefix("torch."), DTYPES)
    return value


def _quantization(value: object) -> object:
    if value != "int8":
        wanted = 'None or "int8", which needs no calibration (an FP8 checkpoint loads with either)'
        raise _check.refuse("quantization", wanted, value)
    return value


def _kv_cache_dtype(value: object) -> object:
    if value not in ("auto", "int8"):
        raise _check.refuse("kv_cache_dtype", '"auto" or "int8", which is as small as fp8 and more accurate', value)
    return value


@vllm_arguments.takes_vllm_arguments(vllm_arguments.ENGINE, UnknownOptionError)
@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The arguments of `LLM`."""

    model: str | os.PathLike[str] = setting("demo", "A folder, a Hugging Face Hub id, or demo.", "MODEL", check=_model)
    revision: str | None = setting(None, "Branch, tag or commit of a Hub model.", "NAME")
    download_dir: str | os.PathLike[str] | None = setting(
        None, "The cache for a Hub model. Default: Hugging Face's.", "FOLDER", check=_download_dir
    )
    load_format: str = setting(
        "auto", "auto, or dummy for random weights.", "NAME", choices=("auto", "safetensors", "dummy")
    )
    hf_overrides: Mapping[str, Any] | None = setting(
        None, "Entries that replace those of config.json.", "JSON", check=_hf_overrides
    )
    device: Any = setting("auto", "auto, cpu, cuda or cuda:N; for ranks, also a list such as cuda:2,cuda:0.", "NAME")
    dtype: Any = setting("auto", "auto, bfloat16, float16 or float32.", "NAME", check=_dtype)
    quantization: str | None = setting(
        None, "int8 stores the layers' weight matrices in 8 bits.", "NAME", check=_quantization
    )
    kv_cache_dtype: str = setting(
        "auto", "auto stores KV in the model's dtype, and int8 in 8 bits.", "NAME", check=_kv_cache_dtype
    )
    loop_limit: int | None = setting(
        None, "Lets requests ask for up to this many loops, more than the model was trained for.", "N", low=1, high=256
    )
    max_num_seqs: int = setting(256, "Samples that run at once.", "N", low=1, high=16384)
    max_model_len: int | None = setting(None, "Tokens in a prompt and its answer together.", "N", low=2)
    max_num_batched_tokens: int = setting(
        2048, "Prefill rows in one tick; decode rows come on top.", "N", low=1, high=65536
    )
    gpu_memory_utilization: float = setting(
        0.9, "Share of the GPU's memory to use.", "SHARE", low=0, high=1, above=True
    )
    kv_cache_memory_bytes: int | None = setting(None, "Size of the KV pool, in bytes or as in 4GiB.", "SIZE", low=1)
    kv_layout: str = setting(
        "alias", "alias stores only the loops that ran; copy stores all.", "NAME", choices=("alias", "copy")
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV of prompts that start alike.")
    enforce_eager: bool = setting(False, "Run without CUDA graphs.")
    async_scheduling: bool = setting(True, "Keep a few ticks queued on a GPU.")
    command_route: str = setting(
        "mapped", "How a GPU reaches host memory: mapped or copy.", "NAME", choices=("mapped", "copy")
    )
    logprobs_mode: str = setting(
        "raw",
        "raw, or processed: as sampled, after temperature and filters.",
        "NAME",
        choices=("raw", "processed", "raw_logprobs", "processed_logprobs"),
    )
    seed: int = setting(0, "Of the random first state that Huginn gives each position.", "N", low=0, high=2**31 - 1)
    speculate: bool | None = setting(
        None, "Start the next tokens on drafts from early loops; the output is the same. Default: on a GPU."
    )
    tensor_parallel_size: int = setting(1, "Devices that share each layer.", "N", low=1)
    pipeline_parallel_size: int = setting(1, "Stages that the layers are divided among.", "N", low=1)
    rank_timeout: float = setting(60, "How long to wait for another rank before failing.", "SECONDS", low=1, high=86400)
    chat_template: str | os.PathLike[str] | None = setting(
        None, "A Jinja template, or its file, in place of the checkpoint's.", "FILE", check=_chat_template
    )
    tool_call_parser: str | None = setting(
        None,
        "How the model writes tool calls: hermes, qwen3_xml or llama3_json. Default: as its chat template does.",
        "NAME",
        choices=tuple(TOOL_CALL_PARSERS),
    )
    generation_config: str = setting(
        "vllm",
        "auto takes default sampling settings from the checkpoint; vllm does not.",
        "NAME",
        choices=("vllm", "auto"),
    )

    def __post_init__(self) -> None:
        check_settings(self, _check)

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def shard(self, rank: int) -> "Shard":
        return Shard(rank, self.tensor_parallel_size, self.pipeline_parallel_size)

    @property
    def dtype_name(self) -> str:
        return DTYPES[str(self.dtype).removeprefix("torch.")]


class EngineOptions(TypedDict, total=False):
    """The fields of `EngineConfig` other than `model`, as keyword arguments that editors and type checkers can see."""

    revision: str | None
    download_dir: str | os.PathLike[str] | None
    load_format: str
    hf_overrides: Mapping[str, Any] | None
    device: "str | torch.device"
    dtype: "str | torch.dtype"
    quantization: str | None
    kv_cache_dtype: str
    loop_limit: int | None
    max_num_seqs: int
    max_model_len: int | None
    max_num_batched_tokens: int
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    kv_layout: str
    enable_prefix_caching: bool
    enforce_eager: bool
    async_scheduling: bool
    command_route: str
    logprobs_mode: str
    seed: int
    speculate: bool | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    rank_timeout: float
    chat_template: str | os.PathLike[str] | None
    tool_call_parser: str | None
    generation_config: str


class Shard(NamedTuple):
    """One rank's place among the tensor-parallel and pipeline-parallel ranks. A stage's ranks are consecutive."""

    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def is_driver(self) -> bool:
        """Rank 0 has what stands outside the layers: the embedding, the last norm, the gate and the head."""
        return self.rank == 0

    @property
    def runs_whole_tick(self) -> bool:
        """Whether this rank ends a loop right after its own layers, which a pipeline's rank 0 cannot."""
        return self.is_driver and self.pp_size == 1


@dataclass(frozen=True, kw_only=True)
class MambaShape:
    """The Mamba-2 layers of a model. Their state belongs to a slot, in float32, and is overwritten as it goes on."""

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
    def input_size(self) -> int:
        """What a position gives the recurrence: the convolved channels, and a time step per head."""
        return self.convolved_size + self.heads

    @property
    def projected_size(self) -> int:
        """The gate comes first."""
        return self.inner_size + self.input_size

    @property
    def state_bytes(self) -> int:
        return 4 * self.layers * (self.taps * self.convolved_size + self.inner_size * self.state_size)

    @property
    def slot_bytes(self) -> int:
        return self.state_bytes + 4 * self.layers * MAMBA_CHUNK * self.input_size


@dataclass(frozen=True, kw_only=True)
class SlidingShape:
    """The layers with a sliding window. A record is cut into equal pages, so that theirs can be freed on their own."""

    window: int = 0
    """The positions that a query sees, its own included."""
    layers: int = 0
    """Of `ModelShape.num_layers`, as the next is of `ModelShape.outer_layers`."""
    outer_layers: int = 0
    full_pages: int = 1
    """A record's pages for the layers without a window. They come first."""
    sliding_pages: int = 0

    @property
    def pages(self) -> int:
        return self.full_pages + self.sliding_pages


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
    sliding: SlidingShape = SlidingShape()
    gates_attention: bool = False
    """Whether each channel of attention's output is multiplied by the sigmoid of a projection like Q."""
    has_inner_state: bool = False
    """Whether a loop carries a second state, for an inner loop."""
    prefix_lm: bool = False
    """Whether a prompt's positions attend to the whole prompt. Generated positions are causal all the same."""

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def gate_size(self) -> int:
        return self.query_size * self.gates_attention

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """Attention's gate follows Q, and counts with it."""
        return self.query_size + self.gate_size, self.key_size, self.key_size

    @property
    def loop_limit(self) -> int:
        return self.num_loops + self.extra_loops

    @property
    def prelude(self) -> int:
        """1 if there is a prelude. The scheduler and the device count it as a position's first loop."""
        return int(self.outer_layers > 0)

    @property
    def shares_prefixes(self) -> bool:
        """A Mamba layer's state is not in the records, so a cached prefix would not be enough to continue from."""
        return not self.mamba.layers


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """How much one engine holds. The scheduler stays within it and the device buffers are sized by it."""

    slots: int
    positions: int
    loops: int
    """The most records that one position can hold."""
    prefill_rows: int
    """The most prefill rows in one tick."""
    records: int
    """Usable records, with ids from 1. Record 0 is scratch."""
    copies_kv: bool
    """The baseline `kv_layout="copy"`, in which a token takes a record for every loop when it starts."""
    window: int = 1
    """The largest draft window: the positions that one slot decodes at once. 1 means no speculation."""
    kept_logits: int = 0
    """Rows of logits that can be kept from loop to loop, for per-loop outputs and the KL rule."""
    prelude: int = 0
    sliding_window: int = 0
    full_pages: int = 1
    sliding_pages: int = 0
    """With a window, `records` counts whole ones. A record that has given up its sliding pages takes less room."""

    @property
    def decode_positions(self) -> int:
        return self.slots * self.window

    @property
    def draft_rows(self) -> int:
        """The most decode rows in a tick that has drafts."""
        return min(self.decode_positions, DRAFT_ROWS) if self.window > 1 else 0

    @property
    def decode_rows(self) -> int:
        return max(self.slots, self.draft_rows)

    @property
    def rows(self) -> int:
        return self.decode_rows + self.prefill_rows

    @property
    def records_per_row(self) -> int:
        """The most records that one decode row takes in one tick. It runs a prelude together with its first loop."""
        return self.loops if self.copies_kv else 1 + self.prelude

    @property
    def spare_records(self) -> int:
        """A row is offered `records_per_row` in every tick, even in the middle of a token."""
        return self.records_per_row if self.copies_kv or self.prelude else 0

    @property
    def pages_per_record(self) -> int:
        return self.full_pages + self.sliding_pages

    @property
    def sliding_margin(self) -> int:
        """The most positions beyond the window whose sliding pages a sequence holds, apart from a cached prompt."""
        return min(self.prefill_rows, max(self.sliding_window, MIN_SLIDING_MARGIN))

    @property
    def record_ids(self) -> int:
        """The most records in use at once. A sequence that has trimmed ones has a window of whole ones too."""
        if not self.sliding_window:
            return self.records
        sequences = min(self.slots, self.records // max(self.sliding_window - 1, 1))
        most = self.records + sequences * self.positions * self.loops
        return min(most, self.records * self.pages_per_record // self.full_pages) if self.full_pages else most

    def tokens_in_pool(self, loops: int, cached: int = 0) -> int:
        """The longest prompt plus output that is sure to fit on its own. The last token has no KV.

        The first `cached` positions keep their sliding pages.
        """
        room, whole = self.records - self.spare_records, cached + self.sliding_window + self.sliding_margin
        if not self.sliding_window or room < whole * loops:
            return room // loops + 1
        if not self.full_pages:
            return max(self.positions, room // loops + 1)
        return whole + (room - whole * loops) * self.pages_per_record // (loops * self.full_pages) + 1

    @property
    def upload_positions(self) -> int:
        """The most positions whose page table entries one tick's commands can carry."""
        return max(self.positions, 2**18 // max(self.loops, 4))
