"""The engine's options."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from loopserve.errors import ConfigError, InvalidRequestError, UnknownOptionError
from loopserve.planning.shapes import Shard
from loopserve.sampling_params import EXIT_RULES, MAX_LOGPROBS, SamplingParams
from loopserve.settings import check_settings, setting, vllm_arguments
from loopserve.settings.checks import Checker
from loopserve.system.jsonfile import read_text

if TYPE_CHECKING:
    import torch

DEFAULT_NUM_SEQS, LARGE_CARD_NUM_SEQS = 256, 512
DEFAULT_BATCHED_TOKENS = 2048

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
    "inkling": "inkling",
}
"""vLLM's and SGLang's names for the formats of a tool call."""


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


def _loop_layers(value: object) -> list[int]:
    """Also takes the flag's form, "12:18"."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,9}):(\d{1,9})", value)):
        return [int(match[1]), int(match[2])]
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _check.refuse(
            "loop_layers", "the loop's first layer and the first after it, as in (12, 18) or 12:18", value
        )
    return [_check.integer("each entry of loop_layers", layer, 0) for layer in value]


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
        wanted = 'None or "int8", which needs no calibration (a quantised checkpoint loads with either)'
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
        None, "int8 stores the layers' matrices in 8 bits, unless they are packed.", "NAME", check=_quantization
    )
    kv_cache_dtype: str = setting(
        "auto", "auto stores KV in the model's dtype, and int8 in 8 bits.", "NAME", check=_kv_cache_dtype
    )
    loop_layers: Sequence[int] | None = setting(
        None, "Loops layers FIRST to END - 1 of a Llama, Mistral or Qwen.", "FIRST:END", check=_loop_layers
    )
    num_loops: int | None = setting(None, "How often those layers run. Default: 2.", "N", low=1, high=256)
    loop_step: float | None = setting(
        None, "A loop gives x + STEP * (layers(x) - x). Default: 1.", "STEP", low=0, high=1e6, above=True
    )
    loop_limit: int | None = setting(
        None, "Lets requests ask for up to this many loops, more than the model was trained for.", "N", low=1, high=256
    )
    exit_rule: str | None = setting(
        None, "The exit rule of requests that name none. Default: the checkpoint's.", "NAME", choices=EXIT_RULES
    )
    exit_threshold: float | None = setting(
        None, "That rule's threshold, for requests that give none. Default: the checkpoint's.", "P", low=0, high=1e6
    )
    max_loops: int | None = setting(
        None, "Most loops for a token, in requests that do not say. Default: the checkpoint's.", "N", low=1, high=256
    )
    max_num_seqs: int | None = setting(
        None,
        f"Samples that run at once. Default: {DEFAULT_NUM_SEQS} if they fit, {LARGE_CARD_NUM_SEQS} on a large GPU.",
        "N",
        low=1,
        high=16384,
    )
    max_model_len: int | None = setting(None, "Tokens in a prompt and its answer together.", "N", low=2)
    max_num_batched_tokens: int | None = setting(
        None,
        f"Prefill rows in one tick; decode rows come on top. Default: {DEFAULT_BATCHED_TOKENS}, if memory allows.",
        "N",
        low=1,
        high=65536,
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
    max_logprobs: int = setting(MAX_LOGPROBS, "The largest N that a request may give for logprobs.", "N", low=-1)
    seed: int | None = setting(
        None, "Seeds the requests that have no seed, and Huginn's first state.", "N", low=0, high=2**31 - 1
    )
    speculate: bool | None = setting(
        None,
        "Run ahead on drafts from early loops and the context; the output is the same. Default: on a GPU.",
    )
    tensor_parallel_size: int = setting(1, "Devices that share each layer.", "N", low=1)
    pipeline_parallel_size: int = setting(1, "Stages that the layers are divided among.", "N", low=1)
    rank_timeout: float = setting(60, "How long to wait for another rank before failing.", "SECONDS", low=1, high=86400)
    chat_template: str | os.PathLike[str] | None = setting(
        None, "A Jinja template, or its file, in place of the checkpoint's.", "FILE", check=_chat_template
    )
    tool_call_parser: str | None = setting(
        None,
        "How the model writes tool calls: hermes, qwen3_xml, llama3_json or inkling. Default: as its template does.",
        "NAME",
        choices=tuple(TOOL_CALL_PARSERS),
    )
    generation_config: str = setting(
        "auto",
        "auto takes default sampling and loop settings from the checkpoint; vllm does not.",
        "NAME",
        choices=("vllm", "auto"),
    )

    def __post_init__(self) -> None:
        check_settings(self, _check)
        try:  # the threshold's range depends on the rule
            SamplingParams(exit_rule=self.exit_rule, exit_threshold=self.exit_threshold)
        except InvalidRequestError as error:
            raise ConfigError(error) from None

    @property
    def overrides(self) -> dict[str, Any]:
        """All the entries that replace those of config.json."""
        overrides = dict(self.hf_overrides or {})
        for name in ("loop_layers", "num_loops", "loop_step"):
            if (value := getattr(self, name)) is not None and overrides.setdefault(name, value) != value:
                raise ConfigError(f"{name} is also in hf_overrides, with another value")
        return overrides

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
    loop_layers: Sequence[int] | None
    num_loops: int | None
    loop_step: float | None
    loop_limit: int | None
    exit_rule: str | None
    exit_threshold: float | None
    max_loops: int | None
    max_num_seqs: int | None
    max_model_len: int | None
    max_num_batched_tokens: int | None
    gpu_memory_utilization: float
    kv_cache_memory_bytes: int | None
    kv_layout: str
    enable_prefix_caching: bool
    enforce_eager: bool
    async_scheduling: bool
    command_route: str
    logprobs_mode: str
    max_logprobs: int
    seed: int | None
    speculate: bool | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    rank_timeout: float
    chat_template: str | os.PathLike[str] | None
    tool_call_parser: str | None
    generation_config: str
