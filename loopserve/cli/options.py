"""The flags that commands share. Most come from the fields of `EngineConfig` and `SamplingParams`."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from loopserve.batch.messages import flag_name, note
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.batch.row_settings import CONSTRAINTS
from loopserve.batch.text_files import read_text
from loopserve.cli.flag_groups import REPEATS, FlagGroup, FlagSyntax, option
from loopserve.config import EngineConfig
from loopserve.errors import InputError
from loopserve.sampling_params import SamplingParams
from loopserve.settings import vllm_arguments

if TYPE_CHECKING:
    from loopserve.llm import LLM

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?")
_COUNT = re.compile(r"(\d{1,20}(?:\.\d+)?)([kmKM])")
_FILTERS = {"top_p": (1,), "top_k": (-1, 0, 1), "min_p": (0,)}
"""The settings that narrow a draw, each with the values that do not ask for one."""
_ALSO_SAMPLING_FLAGS = "seed", "exit_rule", "exit_threshold", "max_loops"
"""Engine options that only `serve` has flags for. In other commands, flags of these names are the requests' own."""

PromptColumnFlag = Annotated[str | None, option("Input", "NAME", "The column or field that holds the prompt.")]
InputFormatFlag = Annotated[
    str | None, option("Input", "NAME", "jsonl, csv or text. Default: by the file's name, or by a pipe's first line.")
]
EncodingFlag = Annotated[
    str | None, option("Input", "NAME", "The input's encoding if it is not Unicode, as in cp1252.")
]
IgnoredColumnsFlag = Annotated[
    list[str] | None, option("Input", "NAME", "This column is data, though named like a setting." + REPEATS)
]
ServedNamesFlag = Annotated[
    list[str] | None, option("Input", "NAME", "Also answer rows that ask for this model." + REPEATS)
]
SkipBadRowsFlag = Annotated[
    bool, option("Input", None, "List the rows that cannot run, and run the others.", "--skip-bad-rows")
]
ChatFlag = Annotated[bool, option("Chat", None, "Send each prompt as a user's chat message.", "--chat")]
SystemFlag = Annotated[str | None, option("Chat", "TEXT", "A system message for prompts without one. Implies --chat.")]
ControlTokensFlag = Annotated[
    bool,
    option("Chat", None, "Read control tokens in users' messages as tokens, not as text.", "--allow-control-tokens"),
]


def refuse(reason: str, **flags: object) -> None:
    """Refuses the first of these flags that was given."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise InputError(f"{flag_name(name)} {reason}")


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise InputError(f"--kv-cache-memory-bytes must be a size such as 500000000, 500MB or 4GiB, got {text!r}")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _count(text: str) -> int | str:
    """As in vLLM, 2k is 2,000 and 2K is 2,048. `EngineConfig` judges any other text."""
    if match := _COUNT.fullmatch(text.strip()):
        number, prefix = match.groups()
        return int(Decimal(number) * (1024 if prefix.isupper() else 1000) ** " km".index(prefix.lower()))
    try:
        return int(text)
    except ValueError:
        return text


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


def _file_or_text(given: str, sign: str) -> str:
    """Every such text contains `sign`. A value without it is read as a file, so that a missing file is reported."""
    return given if sign in given and not os.path.exists(given) else read_text(Path(given))


class EngineFlags(FlagGroup):
    target = EngineConfig
    topics: ClassVar = {
        "model": "Model",
        "loop_layers": "Loops",
        **dict.fromkeys(("max_num_seqs", "speculate"), "Memory and speed"),
        "logprobs_mode": "Log-probabilities",
        **dict.fromkeys(("seed", "generation_config"), "Sampling"),
        "tensor_parallel_size": "Several devices",
        "chat_template": "Chat",
    }
    syntax: ClassVar = {
        "model": FlagSyntax(names=("--model", "-m")),
        "kv_cache_memory_bytes": FlagSyntax(str, _size),
        "max_model_len": FlagSyntax(str, _count),
        "max_num_batched_tokens": FlagSyntax(str, _count),
        "hf_overrides": FlagSyntax(str, _overrides),
        "tensor_parallel_size": FlagSyntax(names=("--tensor-parallel-size", "-tp")),
        "pipeline_parallel_size": FlagSyntax(names=("--pipeline-parallel-size", "-pp")),
    }
    without_flag: ClassVar[Collection[str]] = (*_ALSO_SAMPLING_FLAGS, "generation_config")
    ignored = vllm_arguments.ENGINE
    ignored_switches = vllm_arguments.ENGINE_SWITCHES

    def without_checkpoint_settings(self) -> dict[str, Any]:
        """`arguments` for a command that chooses all sampling settings, and so needs no generation_config.json."""
        return self.arguments() | {"generation_config": "vllm"}

    def load(self, **changes: Any) -> "LLM":
        arguments = self.arguments() | changes
        EngineConfig(**arguments)  # refuses a bad value without the wait for PyTorch
        from loopserve.llm import LLM

        return LLM(**arguments)


class GenerationEngineFlags(EngineFlags):
    """For the commands that take the checkpoint's sampling settings."""

    without_flag = _ALSO_SAMPLING_FLAGS


class SamplingFlags(FlagGroup):
    target = SamplingParams
    topics: ClassVar = {
        "n": "Sampling",
        "max_tokens": "Where answers end",
        "logprobs": "Log-probabilities",
        "exit_rule": "Loops",
        "json_schema": "Structured output",
    }
    syntax: ClassVar = {
        "n": FlagSyntax(names=("--n", "-n")),
        "logit_bias": FlagSyntax(list[str], lambda texts: dict(map(_bias, texts)), hint=" As in 42=-5." + REPEATS),
        "stop": FlagSyntax(list[str], hint=REPEATS),
        "stop_token_ids": FlagSyntax(list[int], names=("--stop-token-id",), hint=REPEATS),
        "allowed_token_ids": FlagSyntax(list[int], names=("--allowed-token-id",), hint=REPEATS),
        "exit_trace": FlagSyntax(str, _trace),
        "json_schema": FlagSyntax(parse=lambda given: _file_or_text(given, "{")),
        "grammar": FlagSyntax(parse=lambda given: _file_or_text(given, ":")),
    }
    without_flag: ClassVar[Collection[str]] = ("loop_hidden_states", "structured_outputs")
    extra: ClassVar = {
        "json_schema": (str, "SCHEMA", "Answer in JSON that fits this schema: a file, or its text."),
        "json_object": (bool, None, "Answer with any JSON object."),
        "regex": (str, "REGEX", "The whole answer matches this regular expression."),
        "choice": (list[str], "TEXT", "Answer with one of these texts." + REPEATS),
        "grammar": (str, "GRAMMAR", "The answer follows this Lark or GBNF grammar: a file, or its text."),
    }

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments()
        constraint = {name: arguments.pop(name) for name in self.extra if name in arguments}
        if len(constraint) > 1:
            raise InputError(" and ".join(map(flag_name, constraint)) + " exclude each other")
        for name, value in constraint.items():
            arguments["structured_outputs"] = {CONSTRAINTS[name]: value}
        return arguments

    def params(self, recommended: Mapping[str, Any] | None = None) -> SamplingParams:
        """The checkpoint's `recommended` settings replace the command's defaults, and never a flag."""
        unset = {name: value for name, value in (recommended or {}).items() if name not in self.given}
        if "min_tokens" in unset and "max_tokens" in self.given:
            unset["min_tokens"] = min(unset["min_tokens"], self.given["max_tokens"])
        return SamplingParams(**self.arguments() | unset)

    def check_greedy(self, entries: Iterable[PromptEntry], draws_at_random: bool) -> None:
        """Refuses a filter such as top_p, in a row or a flag, where the temperature is 0 only by default.

        If no prompt draws at random, a note names the flags that have no effect.
        """
        for entry in () if "temperature" in self.given else entries:
            settings = entry.body or entry.settings
            if settings.get("temperature") is None and (name := _filter_in(settings)):
                message = f"{name} does nothing at the default temperature of 0. Give --temperature"
                raise InputError(f"{entry.origin}: {message}")
        unused = [flag_name(name) for name in self.given if name in (*_FILTERS, "seed")]
        if unused and not (draws_at_random or self.given.get("temperature")):
            message = f"Temperature 0 always takes the likeliest token. Raise --temperature to use {', '.join(unused)}"
            if "temperature" not in self.given and _filter_in(self.given):
                raise InputError(f"{message}, or give --temperature 0")
            note(f"{message}.")


def _filter_in(settings: Mapping[str, Any]) -> str | None:
    return next((name for name, neutral in _FILTERS.items() if settings.get(name) not in (None, *neutral)), None)
