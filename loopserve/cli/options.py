"""The engine flags and the sampling flags, declared once for all commands.

@with_flags(omit={"n"}, temperature=0.0)
def command(engine: EngineFlags, sampling: SamplingFlags) -> None:
    params = sampling.params()
    with engine.load() as llm: ...
"""

# ruff: noqa: RUF009  (`flag` returns a dataclass field)

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from loopserve.cli.errors import InputError
from loopserve.cli.flag_groups import FlagGroup, flag, with_flags
from loopserve.cli.terminal import note
from loopserve.config import EngineConfig
from loopserve.params import SamplingParams

if TYPE_CHECKING:
    from loopserve.llm import LLM

__all__ = ["EngineFlags", "SamplingFlags", "with_flags"]

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?")


@dataclass(frozen=True, kw_only=True)
class EngineFlags(FlagGroup):
    target = EngineConfig

    model: str | None = flag("A folder, a Hugging Face Hub id, or demo.", "--model", "-m", metavar="MODEL")
    revision: str | None = flag("Branch, tag or commit of a Hub model.", metavar="NAME")
    device: str | None = flag(
        "auto, cpu, cuda or cuda:N; for ranks, also a list such as cuda:2,cuda:0.", metavar="NAME"
    )
    dtype: str | None = flag("auto, bfloat16, float16 or float32.", metavar="NAME")
    max_num_seqs: int | None = flag("Samples that run at once.", metavar="N")
    max_model_len: int | None = flag("Tokens in a prompt and its answer together.", metavar="N")
    max_num_batched_tokens: int | None = flag("Prompt positions in one tick; decode rows come on top.", metavar="N")
    gpu_memory_utilization: float | None = flag("Share of the GPU's memory to use.", metavar="SHARE")
    kv_cache_memory_bytes: str | None = flag("Size of the KV pool, in bytes or as in 4GiB.", metavar="SIZE")
    kv_layout: str | None = flag("alias stores only the loops that ran; copy stores all.", metavar="NAME")
    enable_prefix_caching: bool | None = flag(
        "Reuse the KV of prompts that start alike.", "--enable-prefix-caching/--no-enable-prefix-caching"
    )
    enforce_eager: bool | None = flag("Run without CUDA graphs.", "--enforce-eager")
    async_scheduling: bool | None = flag(
        "Keep a few ticks queued on a GPU.", "--async-scheduling/--no-async-scheduling"
    )
    command_route: str | None = flag("How a GPU reaches host memory: mapped or copy.", metavar="NAME")
    logprobs_mode: str | None = flag("raw, or processed: as sampled, after temperature and filters.", metavar="NAME")
    load_format: str | None = flag("auto, or dummy for random weights.", metavar="NAME")
    hf_overrides: str | None = flag("Entries that replace those of config.json.", metavar="JSON")
    speculate: bool | None = flag(
        "Start the next tokens on a guess; the output is the same. Default: on a GPU.", "--speculate/--no-speculate"
    )
    tensor_parallel_size: int | None = flag("Devices that share each layer.", metavar="N")
    pipeline_parallel_size: int | None = flag("Stages that the layers are dealt to.", metavar="N")
    rank_timeout: float | None = flag("How long to wait for another rank before failing.", metavar="SECONDS")

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments of `LLM`: only those that were set."""
        values = self.given()
        if self.kv_cache_memory_bytes is not None:
            values["kv_cache_memory_bytes"] = _size(self.kv_cache_memory_bytes)
        if self.hf_overrides is not None:
            values["hf_overrides"] = _overrides(self.hf_overrides)
        return values

    def load(self) -> "LLM":
        arguments = self.arguments()
        EngineConfig(**arguments)  # refuses a bad value without the wait for torch
        from loopserve.llm import LLM

        return LLM(**arguments)


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(FlagGroup):
    target = SamplingParams

    temperature: float | None = flag("0 is greedy.", metavar="T")
    top_p: float | None = flag("Keep the likeliest tokens up to this total probability.", metavar="P")
    top_k: int | None = flag("Keep this many of the likeliest tokens; 0 keeps all.", metavar="N")
    min_p: float | None = flag("Drop tokens below this share of the likeliest.", metavar="P")
    presence_penalty: float | None = flag("Taken off the logit of each token in the answer so far.", metavar="X")
    frequency_penalty: float | None = flag("The same, for each time that the token has occurred.", metavar="X")
    repetition_penalty: float | None = flag("Above 1, discourages tokens of the prompt and answer.", metavar="X")
    logit_bias: list[str] | None = flag("Add to a token's logit, as in 42=-5. Can be repeated.", metavar="ID=X")
    seed: int | None = flag("Makes sampling repeatable.", metavar="N")
    n: int | None = flag("Samples for each prompt.", "--n", "-n", metavar="N")
    max_tokens: int | None = flag("Longest answer.", metavar="N")
    stop: list[str] | None = flag("End an answer before this text. Can be repeated.", metavar="TEXT")
    stop_token_ids: list[int] | None = flag(
        "End an answer at this token. Can be repeated.", "--stop-token-id", metavar="ID"
    )
    ignore_eos: bool | None = flag("Generate past the end-of-text token.", "--ignore-eos")
    skip_special_tokens: bool | None = flag(
        "Leave special tokens out of the text.", "--skip-special-tokens/--no-skip-special-tokens"
    )
    logprobs: int | None = flag("Report log-probabilities, with the N likeliest tokens.", metavar="N")
    prompt_logprobs: int | None = flag("The same for the prompt's tokens.", metavar="N")
    exit_threshold: float | None = flag(
        "When tokens leave the loop. Ouro: lower is sooner, 1 is off. Huginn: higher, 0. Default: the model's.",
        metavar="P",
    )
    min_loops: int | None = flag("Fewest loops for a token.", metavar="N")
    max_loops: int | None = flag("Most loops for a token. Default: the model's.", metavar="N")
    exit_delay: int | None = flag("Leave this many loops after the gate says so.", metavar="N")
    exit_trace: str | None = flag("Loops for each token, as in 4,2,3, instead of the gate.", metavar="LIST")

    def params(self) -> SamplingParams:
        values = self.given()
        if self.exit_trace is not None:
            values["exit_trace"] = _trace(self.exit_trace)
        if self.logit_bias is not None:
            values["logit_bias"] = dict(map(_bias, self.logit_bias))
        return SamplingParams(**values)

    def note_unused(self) -> None:
        """Greedy decoding draws nothing, so it has no use for the flags that shape a draw."""
        unused = [f"--{name.replace('_', '-')}" for name in self.given() if name in ("top_p", "top_k", "min_p", "seed")]
        if unused and self.temperature == 0:
            note(f"Temperature 0 always takes the likeliest token. Raise --temperature to use {', '.join(unused)}.")


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise InputError(f"--kv-cache-memory-bytes must be a size such as 500000000, 500MB or 4GiB, got {text!r}")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _overrides(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f'--hf-overrides must be a JSON object such as {{"total_ut_steps": 3}}, got {text!r}')
    return value


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(f"--logit-bias must be a token id and a number such as 42=-5, got {text!r}") from None


def _trace(text: str) -> list[int]:
    """Also takes the forms that the commands print: `4 2 3` and `[4, 2, 3]`."""
    try:
        return [int(word) for word in re.split(r"\s*,\s*|\s+", text.strip("[] \n"))]
    except ValueError:
        raise InputError(f"--exit-trace must be a list of loop counts such as 4,2,3, got {text!r}") from None
