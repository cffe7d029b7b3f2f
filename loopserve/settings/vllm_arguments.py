"""vLLM's arguments that loopserve accepts because they change nothing here, and the refusal of all unknown ones."""

import difflib
import functools
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any, TypeAlias, TypeVar

from loopserve.errors import LoopserveError, UnknownSettingError

Table: TypeAlias = Mapping[str, tuple[object, ...] | None]
"""Each name, with the values at which it changes nothing. None stands for any value."""

T = TypeVar("T")

ENGINE_SWITCHES: Table = {
    "trust_remote_code": None,  # a checkpoint's code is never run
    "disable_custom_all_reduce": None,
    **dict.fromkeys(("enable_chunked_prefill", "enable_extensible_kv_cache", "enable_sleep_mode", "use_tqdm_on_load")),
    **dict.fromkeys(("disable_fastapi_docs", "disable_log_stats", "disable_uvicorn_access_log")),  # read by `serve`
    **dict.fromkeys(("enable_auto_tool_choice", "enable_prompt_tokens_details", "enable_request_id_headers"), (True,)),
    **dict.fromkeys(("enable_expert_parallel", "enable_lora", "enable_return_routed_experts"), (False,)),
    **dict.fromkeys(("enable_log_requests", "return_sampling_mask", "skip_tokenizer_init"), (False,)),
}

ENGINE: Table = {
    **ENGINE_SWITCHES,
    **dict.fromkeys(("attention_backend", "block_size", "code_revision", "compilation_config", "limit_mm_per_prompt")),
    **dict.fromkeys(("speculative_config", "tokenizer", "tokenizer_revision"), ()),
    **dict.fromkeys(("max_cudagraph_capture_size", "max_log_len", "uvicorn_log_level")),
    **dict.fromkeys(("max_lora_rank", "max_loras", "max_parallel_loading_workers", "mm_processor_cache_gb")),
    **dict.fromkeys(("attention_config", "chat_template_config", "hf_token", "pooler_config", "profiler_config"), ()),
    **dict.fromkeys(("allowed_media_domains", "mm_processor_kwargs", "quantization_config", "spec_method"), ()),
    **dict.fromkeys(("spec_model", "spec_tokens", "structured_outputs_config"), ()),
    **dict.fromkeys(("offload_num_in_group", "offload_params", "offload_prefetch_step")),  # for offload_group_size
    **dict.fromkeys(("cpu_offload_gb", "offload_group_size"), (0,)),
    "allowed_local_media_path": ("",),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "data_parallel_size": (1,),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "logits_processors": ([],),
    "model_impl": ("auto", "vllm", "transformers"),
    "override_generation_config": ({},),
    "reasoning_parser": ("deepseek_r1", "qwen3", "inkling"),  # the server always splits a reply at </think>
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "tokenizer_mode": ("auto", "hf", "slow"),
}

SAMPLING: Table = {
    "detokenize": None,  # False only saves vLLM work, and a sample has its text all the same
    **dict.fromkeys(("skip_clone", "spaces_between_special_tokens")),
    **dict.fromkeys(("output_kind", "prompt_logprob_token_ids", "trace_decode_token_ids"), ()),
    **dict.fromkeys(("flat_logprobs", "skip_reading_prefix_cache"), (False,)),
    **dict.fromkeys(("output_text_buffer_length", "prompt_logprob_start", "routed_experts_prompt_start"), (0,)),
    **dict.fromkeys(("bad_words", "logprob_token_ids"), ([],)),
    "extra_args": ({},),
    "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    "stream_interval": (1,),
    "thinking_token_budget": (-1,),
    "watermarking": (False, True),  # in vLLM, true applies the engine's watermark if it has one
}
"""The server takes the same values."""

GENERATE: Table = {
    **dict.fromkeys(("mm_processor_kwargs", "session_id", "trace_headers")),
    **dict.fromkeys(("data_parallel_rank", "priority"), (0,)),
    **dict.fromkeys(("reasoning_parser_kwargs", "tokenization_kwargs"), ({},)),
    **dict.fromkeys(("kv_hints", "lora_request", "prompt_text", "reasoning_ended"), ()),
}
"""The keywords of `generate`."""

CHAT: Table = {**GENERATE, "chat_template_content_format": ENGINE["chat_template_content_format"]}

SLEEP: Table = {"reset_connector": None}  # there is no external cache to reset
RESET_PREFIX_CACHE: Table = {**SLEEP, "reset_running_requests": (False,)}

_SAME_AS = {"tokenizer": "model", "tokenizer_revision": "revision"}
"""Arguments that also change nothing when they equal another."""

_HINTS = {
    "enable_log_requests": ". Leave it out: the access log has each call, without its prompt or settings",
    "lora_request": ". Pass the adapter's folder as the model, which merges it into its base",
}

_UNSET: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("async_scheduling", "enable_prefix_caching", "enforce_eager"), (None,)),
    **dict.fromkeys(("generation_config", "gpu_memory_utilization", "kv_cache_dtype", "max_logprobs"), (None,)),
    "max_model_len": (-1, "auto"),
    "quantization": ("None",),
}
"""Options that loopserve has too, with vLLM's ways to ask for the default."""


def refusal(
    name: str, value: object, accepted: Collection[object] | None, spell: Callable[[object], str] = repr
) -> str | None:
    """Why an unsupported argument cannot have this value, or None if the value changes nothing, as None never does."""
    if accepted is None or value is None or value in accepted:
        return None
    return f"{name} is not supported, except as {' or '.join(dict.fromkeys(map(spell, (None, *accepted))))}"


def check_keywords(
    table: Table,
    given: Mapping[str, Any],
    error: type[LoopserveError] = UnknownSettingError,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Refuse a name that `table` lacks, or a value that would change something. None is accepted for each name.

    `options` are the call's other arguments, with their values.
    """
    options = options or {}
    for name, value in given.items():
        if name not in table:
            close = difflib.get_close_matches(name, [*options, *table], 1)
            hint = f". Did you mean {close[0]!r}?" if close else ""
            raise error(f"there is no option {reprlib.repr(name)}{hint}")
        accepted = (options[_SAME_AS[name]],) if name in _SAME_AS else table[name]
        if message := refusal(name, value, accepted):
            raise error(f"{message}; got {reprlib.repr(value)}{_HINTS.get(name, '')}")


def takes_vllm_arguments(table: Table, error: type[LoopserveError]) -> Callable[[type[T]], type[T]]:
    """Let a dataclass with keyword-only fields also take the arguments in `table`, which are checked and dropped."""

    def decorate(owner: Any) -> Any:
        build, defaults = owner.__init__, {item.name: item.default for item in fields(owner)}

        @functools.wraps(build)
        def __init__(self: object, **given: Any) -> None:
            if others := {name: given.pop(name) for name in given.keys() - defaults.keys()}:
                check_keywords(table, others, error, defaults | given)
            for name in given.keys() & _UNSET.keys():
                if isinstance(given[name], int | str | None) and given[name] in _UNSET[name]:
                    del given[name]
            build(self, **given)

        owner.__init__ = __init__
        return owner

    return decorate
