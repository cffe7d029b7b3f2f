"""A field at a value that changes nothing is accepted, and at any other it is honoured or refused."""

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses import ResponseIncludable
from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponseParams

from tests.server.harness import SUM

TEXT, CHAT, RESPONSES, IDS = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/inference/v1/generate"
MESSAGES = [{"role": "user", "content": SUM}]
BODIES = {
    TEXT: {"prompt": SUM, "seed": 1, "max_tokens": 3},
    CHAT: {"messages": MESSAGES, "seed": 1, "max_tokens": 3},
    RESPONSES: {"input": SUM, "seed": 1, "max_output_tokens": 3},
    IDS: {"token_ids": list(SUM.encode()), "sampling_params": {"seed": 1, "max_tokens": 3}},
    "/tokenize": {"messages": MESSAGES},
}
SAMPLING = {
    **dict.fromkeys(("bad_words", "logprob_token_ids", "stop", "stop_token_ids"), ()),
    "routed_experts_prompt_start": 0,
    "stream_interval": 1,
    "thinking_token_budget": -1,
    "watermarking": False,
    "repetition_detection": {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0},
}
TRANSFERS = {"kv_transfer_params": {}, "ec_transfer_params": {}, "priority": 0, "mm_processor_kwargs": {}}
SHARED = SAMPLING | TRANSFERS | {"mm_payload": "tensors", "session_id": "s", "vllm_xargs": {}, "service_tier": "auto"}
SHARED |= {"return_weight_versions": False, "return_token_offsets": False, "truncation_side": "left", "best_of": 1}
SHARED |= {"prompt_cache_options": {"mode": "implicit", "ttl": "30m", "prewarm": False}}
NEUTRAL = {
    TEXT: SHARED | {"suffix": "", "prompt_embeds": []},
    CHAT: SHARED | {"documents": [], "return_prompt_text": False, "prediction": {"type": "content", "content": "2"}},
    RESPONSES: {
        **SHARED,
        "reasoning": {"context": "auto", "mode": "standard", "summary": "auto", "experimental": {}},
        "include": [name for name in ResponseIncludable.__args__ if not name.endswith("logprobs")],
        "max_tool_calls": 3,
        "include_reasoning": True,
        "enable_response_messages": False,
        "background": False,
        "access_programs": {"cyber": "standard"},
        "background_options": {"completion_window": "soonest"},
        "image": {"context_compression": "auto"},
        "storage_routing": {},
        "previous_input_messages": [],
    },
    IDS: {
        **TRANSFERS,
        "output_mode": "tokens",
        "return_token_ids": False,
        "return_prompt_features": False,
        "content_parts": [],
        "sampling_params": {
            **BODIES[IDS]["sampling_params"],
            **SAMPLING,
            "flat_logprobs": False,
            "output_text_buffer_length": 0,
            "extra_args": {},
            "output_kind": 2,
        },
    },
    "/tokenize": {"documents": [], "response_format": {"type": "text"}, "media_io_kwargs": {}},
}
FUNCTION = {"type": "function", "name": "f"}
REFUSED = {
    TEXT: {"truncate_prompt_tokens": 2, "stream_interval": 4, "vllm_xargs": {"a": 1}, "logprob_token_ids": [1]},
    CHAT: {"thinking_token_budget": 5, "documents": [{"text": "a"}], "best_of": 2, "include_reasoning": False},
    RESPONSES: {
        "reasoning": {"mode": "pro"},
        "prompt_cache_options": {"prewarm": True},
        "tools": [FUNCTION | {"defer_loading": True}],
    },
    IDS: {"output_mode": "text", "return_prompt_features": True, "sampling_params": {"extra_args": {"a": 1}}},
    "/tokenize": {"documents": [{"text": "a"}], "tool_choice": "required"},
}


def result(server, path, fields):
    answer = server.post(path, BODIES[path] | fields, {"x-request-id": "same"})
    assert answer.status == 200, (path, answer.data)
    return [answer.json.get(name) for name in ("choices", "output", "tokens")]


def test_neutral_values_change_nothing_and_others_are_refused(demo):
    for path in BODIES:
        assert result(demo, path, NEUTRAL[path]) == result(demo, path, {})
        for name, value in REFUSED[path].items():
            assert demo.post(path, BODIES[path] | {name: value}).status == 400, (path, name)


@pytest.mark.parametrize(
    ("path", "params"), [(TEXT, CompletionParams), (CHAT, ChatParams), (RESPONSES, ResponseParams)]
)
def test_each_field_of_the_sdk_may_be_null(demo, path, params):
    nulls = dict.fromkeys(params.__annotations__.keys() - BODIES[path].keys())
    assert result(demo, path, nulls) == result(demo, path, {})


def test_a_response_repeats_its_labels(demo):
    labels = {"metadata": {"run": "7"}, "user": "u", "max_tool_calls": 3, "prompt_cache_key": "k"}
    assert demo.post(RESPONSES, BODIES[RESPONSES] | labels).json.items() >= labels.items()
