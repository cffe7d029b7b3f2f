"""vLLM's arguments that loopserve accepts because they change nothing here, and the refusal of all unknown ones."""

import difflib
import functools
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeAlias, TypeVar

from loopserve.errors import LoopserveError, UnavailableNameError

Table: TypeAlias = Mapping[str, tuple[object, ...] | None]
"""Each name, with the values at which it changes nothing. None stands for any value."""

T = TypeVar("T")

ENGINE_SWITCHES: Table = dict.fromkeys(
    (
        "trust_remote_code",  # a checkpoint's code is never run
        "disable_cascade_attn",
        "disable_custom_all_reduce",
        "disable_fastapi_docs",
        "disable_frontend_multiprocessing",
        "disable_log_requests",
        "disable_log_stats",
        "disable_uvicorn_access_log",
        "enable_auto_tool_choice",  # it is on wherever the format of a call is known
        "enable_chunked_prefill",
        "enable_log_requests",
        "enable_prompt_tokens_details",
        "enable_request_id_headers",
        "enable_sleep_mode",
        "use_tqdm_on_load",
    )
) | dict.fromkeys(
    (
        "enable_expert_parallel",
        "enable_lora",
        "enable_return_routed_experts",
        "return_sampling_mask",
        "skip_tokenizer_init",
    ),
    (False,),
)

ENGINE: Table = {
    **ENGINE_SWITCHES,
    **dict.fromkeys(("attention_backend", "block_size", "code_revision", "compilation_config", "limit_mm_per_prompt")),
    **dict.fromkeys(("max_cudagraph_capture_size", "max_seq_len_to_capture", "swap_space")),
    **dict.fromkeys(("speculative_config", "tokenizer", "tokenizer_revision"), ()),
    **dict.fromkeys(("guided_decoding_backend", "max_log_len", "num_scheduler_steps", "uvicorn_log_level")),
    **dict.fromkeys(("max_lora_rank", "max_loras", "max_parallel_loading_workers", "mm_processor_cache_gb")),
    **dict.fromkeys(("attention_config", "chat_template_config", "hf_token", "pooler_config", "profiler_config"), ()),
    **dict.fromkeys(("allowed_media_domains", "mm_processor_kwargs", "quantization_config", "spec_method"), ()),
    **dict.fromkeys(("logits_processors", "structured_outputs_config"), ()),
    "allowed_local_media_path": ("",),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "model_impl": ("auto", "vllm", "transformers"),
    "override_generation_config": ({},),
    "reasoning_parser": ("deepseek_r1", "qwen3"),  # the server always splits a reply at </think>
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf", "slow"),
}

SAMPLING: Table = {
    **dict.fromkeys(("detokenize", "skip_clone", "spaces_between_special_tokens")),
    **dict.fromkeys(("logprob_token_ids", "prompt_logprob_start", "prompt_logprob_token_ids", "stream_interval"), ()),
    **dict.fromkeys(("repetition_detection", "thinking_token_budget", "trace_decode_token_ids", "watermarking"), ()),
    "bad_words": ([],),
    "best_of": (),
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "routed_experts_prompt_start": (0,),
    "skip_reading_prefix_cache": (False,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}

_SAME_AS = {"tokenizer": "model", "tokenizer_revision": "revision", "best_of": "n"}
"""Arguments that also change nothing when they equal another."""

RENAMED = {"guided_decoding": "structured_outputs"}
"""Older names, which may take the place of the new."""

_UNSET: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("async_scheduling", "enable_prefix_caching", "enforce_eager"), (None,)),
    **dict.fromkeys(("generation_config", "kv_cache_dtype", "max_logprobs"), (None,)),
    "max_model_len": (-1, "auto"),
    "quantization": ("None",),
}
"""Options that loopserve has too, with vLLM's ways to ask for the default."""

NO_LORA = "pass the adapter's folder as the model, as in LLM(adapter_folder), which merges it into its base"

_INSTEAD = {
    "EngineArgs": "pass the same arguments to LLM",
    "AsyncEngineArgs": "pass the same arguments to AsyncLLM",
    "LLMEngine": "use LLM(...).engine, which has add_request, step and abort_request",
    "AsyncLLMEngine": "use AsyncLLM",
    "LoRARequest": NO_LORA,
}
"""vLLM's classes that have no namesake here."""


def missing_name(module: str, name: str) -> Exception:
    """For a module's `__getattr__`. `from module import name` would hide the message of an `AttributeError`."""
    if name in _INSTEAD:
        return UnavailableNameError(f"loopserve has no {name}: {_INSTEAD[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def takes_vllm_arguments(table: Table, error: type[LoopserveError]) -> Callable[[type[T]], type[T]]:
    """For a dataclass with keyword fields. None is accepted for every argument in `table`."""

    def decorate(owner: Any) -> Any:
        build, defaults = owner.__init__, {item.name: item.default for item in fields(owner)}

        @functools.wraps(build)
        def __init__(self: object, **given: Any) -> None:
            for old, new in RENAMED.items():
                if new in defaults and (value := given.pop(old, None)) is not None:
                    if given.get(new) is not None:
                        raise error(f"{old} is the older name of {new}: give only one")
                    given[new] = value
            for name in given.keys() - defaults.keys():
                if name not in table:
                    close = difflib.get_close_matches(name, [*defaults, *table], 1)
                    raise error(
                        f"there is no option {reprlib.repr(name)}"
                        + "".join(f". Did you mean {own!r}?" for own in close)
                    )
                value, accepted, twin = given.pop(name), table[name], _SAME_AS.get(name)
                same = (given.get(twin, defaults[twin]),) if twin else ()
                if accepted is not None and value is not None and value not in (*accepted, *same):
                    allowed = " or ".join([*map(repr, (None, *accepted)), *([f"the same as {twin}"] if twin else ())])
                    raise error(f"{name} is not supported, except as {allowed}; got {reprlib.repr(value)}")
            for name in given.keys() & _UNSET.keys():
                if isinstance(given[name], int | str | None) and given[name] in _UNSET[name]:
                    del given[name]
            build(self, **given)

        owner.__init__ = __init__
        return owner

    return decorate
