"""The names, arguments, flags and routes that the user docs show. To remove one, add an upgrade step to the changelog.

A name may gain arguments, fields or flags without a change here.
"""

import inspect
import pkgutil
import re

import pytest
import typer

import loopserve
from loopserve import SamplingParams
from loopserve.cli.app import app
from loopserve.config import EngineConfig

SUSPEND = "mode='offload', *, weights=None, keep_graphs=True, prefix_cache_bytes=2**30"
CALLS = {
    "LLM": "model='demo'",
    "LLM.generate": "prompts, sampling_params=None, *, use_tqdm=False",
    "LLM.chat": "messages, sampling_params=None, *, add_generation_prompt=True, chat_template_kwargs=None, "
    "use_tqdm=False, chat_template=None, continue_final_message=False, allow_control_tokens=False, tools=None, "
    "tool_choice=None, parallel_tool_calls=True",
    "LLM.score": "prompts, completions, sampling_params=None, *, use_tqdm=False",
    "LLM.sleep": "level=1",
    "LLM.wake_up": "tags=None",
    "AsyncLLM": "model='demo'",
    "AsyncLLM.from_engine": "engine",
    "AsyncLLM.generate": "prompt, sampling_params=None, request_id=None",
    "AsyncLLM.abort": "request_id",
    "AsyncLLM.suspend": SUSPEND,
    "AsyncLLM.resume": "tags=None",
    "AsyncLLM.update_weights": "named_tensors, keep_kv=False, *, mode='keep'",
    "AsyncLLM.pause_generation": "*, mode='abort', clear_cache=True",
    "AsyncLLM.sleep": "level=1, mode='abort'",
    "AsyncLLM.wake_up": "tags=None",
    "ReplicatedLLM": "model='demo', *, replicas, ray_address=None, timeout=600",
    "ReplicatedLLM.suspend": SUSPEND,
    "ReplicatedLLM.resume": "tags=None",
    "ReplicatedLLM.update_weights": "named_tensors, keep_kv=False",
    "RequestOutput.continuation": "token_ids=(), index=0",
    "Logprob": "logprob, rank, decoded_token=None",
    "engine:Engine.add_request": "request_id, prompt, params=None",
    "engine:Engine.check_request": "prompt, params=None",
    "engine:Engine.abort_request": "request_id",
    "engine:Engine.suspend": SUSPEND,
    "engine:Engine.resume": "tags=None",
    "engine:Engine.update_weights": "named_tensors, keep_kv=False",
    "training:TrainableModel.from_pretrained": "model='demo', *, device='cpu', revision=None, hf_overrides=None",
    "training:TrainableModel.save_pretrained": "folder, *, tokenizer=None, exit_rule=None, "
    "exit_threshold=None, max_loops=None",
    "training:TrainableModel.unroll": "tokens, exit_threshold=1.0",
    "verify:verify": "config, settings=None",
}
"""Paths below `loopserve`, each with its documented arguments."""

ATTRIBUTES = {
    "loopserve": "CheckpointError CompletionOutput ConfigError DeviceMemoryError EngineStateError EngineStats "
    "InvalidRequestError LoopOutput LoopserveError RequestOutput SamplingParams TextPrompt TokensPrompt",
    "loopserve.inputs": "TextPrompt TokensPrompt",
    "loopserve.outputs": "CompletionOutput RequestOutput",
    "loopserve.sampling_params": "SamplingParams StructuredOutputsParams",
    "loopserve.verify": "Settings",
    "loopserve:LLM": "close get_tokenizer get_default_sampling_params reset_prefix_cache __enter__",
    "loopserve:AsyncLLM": "close failure is_paused is_running is_sleeping is_suspended reset_prefix_cache "
    "resume_generation stats __aenter__",
    "loopserve:ReplicatedLLM": "generate chat score close is_suspended reset_prefix_cache stats",
    "loopserve:SamplingParams": "clone",
}
ENGINE = """config device dtype num_loops loop_limit max_model_len tokenizer is_suspended step has_unfinished_requests
    reset_prefix_cache close"""
STATS = """ticks graph_replays eager_ticks graph_captures record_bytes records_total records_free records_cached
    records_peak slots_used waiting preemptions prefix_queried_tokens prefix_hit_tokens rows_per_depth guesses_made
    guesses_accepted decode_ticks decoded_tokens ticks_per_token offloaded_bytes weight_version"""
OUTPUT = """request_id prompt prompt_token_ids finished prompt_logprobs num_cached_tokens prompt_exit_depths cache_salt
    changed"""
SAMPLE = """index text token_ids exit_depths token_logprobs cumulative_logprob logprobs loop_outputs tool_calls new_text
    new_token_ids new_exit_depths finish_reason stop_reason weight_versions"""

OPTIONS = """*, revision=None, download_dir=None, load_format='auto', hf_overrides=None, device='auto', dtype='auto',
    quantization=None, kv_cache_dtype='auto', loop_layers=None, num_loops=None, loop_step=None, loop_limit=None,
    max_num_seqs=None, max_model_len=None, max_num_batched_tokens=None, gpu_memory_utilization=0.9,
    kv_cache_memory_bytes=None, kv_layout='alias', enable_prefix_caching=True, logprobs_mode='raw', max_logprobs=20,
    enforce_eager=False, async_scheduling=True, command_route='mapped', seed=None, speculate=None,
    tensor_parallel_size=1, pipeline_parallel_size=1, rank_timeout=60, chat_template=None, tool_call_parser=None,
    generation_config='auto', exit_rule=None, exit_threshold=None, max_loops=None"""
SETTINGS = """*, n=1, seed=None, logit_bias=None, repetition_penalty=1, presence_penalty=0, frequency_penalty=0,
    allowed_token_ids=None, structured_outputs=None, min_tokens=0, temperature=1, min_p=0, top_k=0, top_p=1,
    max_tokens=256, stop=[], stop_token_ids=[], include_stop_str_in_output=False, ignore_eos=False,
    skip_special_tokens=True, logprobs=None, prompt_logprobs=None, exit_rule=None, exit_threshold=None, exit_delay=0,
    min_loops=1, max_loops=None, exit_trace=None, loop_logprobs=None, loop_hidden_states=False"""

MODEL_FLAGS = """-m --model --hf-overrides --device --dtype --quantization --kv-cache-dtype --loop-layers --num-loops
    --loop-step --loop-limit --gpu-memory-utilization --kv-cache-memory-bytes --speculate --no-speculate --log-level"""
RANK_FLAGS = "--tensor-parallel-size --pipeline-parallel-size --rank-timeout"
ENGINE_FLAGS = f"""{MODEL_FLAGS} {RANK_FLAGS} --max-num-seqs --max-model-len --max-num-batched-tokens --kv-layout
    --chat-template --tool-call-parser"""
SAMPLING_FLAGS = """--temperature --top-p --top-k --min-p --logit-bias --seed --max-tokens --stop --stop-token-id
    --exit-rule --exit-threshold --max-loops --json-schema --json-object --regex --choice --grammar --system
    --allow-control-tokens"""
FILE_FLAGS = """--input --output --prompt-column --ignore-column --keep-column --input-format --encoding --skip-bad-rows
    --resume --chat -n"""
FLAGS = {
    "generate": f"""{ENGINE_FLAGS} {SAMPLING_FLAGS} {FILE_FLAGS} --show-token --completion --completion-column
        --replicas --ray-address --logprobs --prompt-logprobs --loop-logprobs --exit-trace --generation-config""",
    "chat": f"{ENGINE_FLAGS} {SAMPLING_FLAGS} --logprobs --loop-logprobs --exit-trace --generation-config",
    "eval": f"""{ENGINE_FLAGS} {SAMPLING_FLAGS} {FILE_FLAGS} --answer-column --limit --tasks --num-fewshot
        --include-path --metric --match --pattern --perplexity --samples --plot""",
    "serve": f"""{ENGINE_FLAGS} --host --port --served-model-name --served-model-alias --api-key --enable-control
        --weights-root --max-open-samples --max-open-tokens --max-open-logprobs --max-open-bytes --allowed-origins
        --allowed-methods --allowed-headers --allow-credentials --drain-timeout --seed --generation-config
        --logprobs-mode --uvicorn-log-level --disable-uvicorn-access-log --disable-log-stats --disable-fastapi-docs
        --config --root-path --exit-rule --exit-threshold --max-loops""",
    "set-defaults": "--exit-rule --exit-threshold --max-loops",
    "bench": f"{MODEL_FLAGS} --suite --preset --workload --concurrency --repeats --json --output --vllm-python"
    " --trace --trace-requests --trace-speed",
    "verify": f"{MODEL_FLAGS} {RANK_FLAGS} --input --exit-threshold --max-tokens --seed --arm",
}

GENERATION_FIELDS = """model n temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty
    logit_bias stop stop_token_ids ignore_eos skip_special_tokens exit_rule exit_threshold min_loops max_loops
    exit_delay exit_trace min_tokens allowed_token_ids include_stop_str_in_output response_format structured_outputs
    max_tokens stream stream_options logprobs loop_logprobs prompt_logprobs completion add_special_tokens
    return_token_ids return_tokens_as_token_ids request_id cache_salt"""
CHAT_FIELDS = """messages tools tool_choice chat_template_kwargs add_generation_prompt allow_control_tokens
    reasoning_effort"""
ROUTES = {
    "POST /v1/completions": f"{GENERATION_FIELDS} prompt prompt_exit_depths end_of_turn_ids echo",
    "POST /v1/chat/completions": f"""{GENERATION_FIELDS} {CHAT_FIELDS} parallel_tool_calls max_completion_tokens
        top_logprobs continue_final_message return_prompt_text""",
    "POST /v1/responses": "input instructions tools tool_choice text max_output_tokens reasoning include top_logprobs",
    "POST /inference/v1/generate": "token_ids prompt_exit_depths end_of_turn_ids sampling_params stream cache_salt",
    "POST /tokenize": f"{CHAT_FIELDS} prompt add_special_tokens return_token_strs",
    "POST /detokenize": "tokens",
    "POST /sleep": "level mode",
    "POST /suspend": "mode weights keep_graphs",
    "POST /wake_up": "tags",
    "POST /pause": "mode clear_cache wait_for_inflight_requests",
    "POST /update_weights": "weight_dir keep_kv",
    "POST /update_weights_from_disk": "model_path keep_kv abort_all_requests",
    **dict.fromkeys(("POST /resume", "POST /reset_prefix_cache", "GET /is_sleeping", "GET /is_paused"), ""),
    **dict.fromkeys(("GET /v1/models", "GET /v1/models/{model}", "GET /tokenizer_info"), ""),
    **dict.fromkeys(("GET /health", "GET /version", "GET /metrics"), ""),
}
METRICS = """time_to_first_token_seconds time_per_output_token_seconds request_latency_seconds exit_depth
    samples_running samples_waiting samples_finished_total open_samples open_tokens open_logprobs open_bytes
    open_grammar_bytes open_body_bytes replies_unsent replies_dropped_total prompt_tokens_total generation_tokens_total
    kv_cache_usage_ratio kv_records preemptions_total prefix_cache_queries_total prefix_cache_hits_total
    graph_replays_total graph_captures_total eager_ticks_total guesses_made_total guesses_accepted_total
    ticks_per_token decode_ticks_total decoded_tokens_total engine_up engine_on_hold weight_version"""


def parameters(arguments):
    """`arguments` is written as between the brackets of a `def`."""
    return inspect.signature(eval(f"(lambda {arguments}: None)")).parameters


def missing(names, found):
    return [name for name in names.split() if name not in found]


def missing_attributes(names, owner):
    return [name for name in names.split() if not hasattr(owner, name)]


def positions(arguments):
    return {(at, name) for at, (name, each) in enumerate(arguments.items()) if each.kind == each.POSITIONAL_OR_KEYWORD}


def assert_takes(function, arguments):
    documented = parameters(arguments)
    found = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}
    assert positions(documented) <= positions(found)
    assert documented.keys() <= found.keys()
    for name, each in found.items():
        if name not in documented:
            assert each.default is not each.empty or each.kind == each.VAR_KEYWORD, f"{name} needs a default"
        elif documented[name].default is not each.empty:
            assert each.default == documented[name].default, name


@pytest.mark.parametrize("path", CALLS)
def test_arguments(path):
    if path.startswith("Replicated"):
        pytest.importorskip("ray")
    assert_takes(pkgutil.resolve_name(f"loopserve{'.' if ':' in path else ':'}{path}"), CALLS[path])


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_names(path):
    assert missing_attributes(ATTRIBUTES[path], pkgutil.resolve_name(path)) == []


def test_options_and_their_defaults():
    for made, arguments in ((EngineConfig(), OPTIONS), (SamplingParams(), SETTINGS)):
        defaults = {name: each.default for name, each in parameters(arguments).items()}
        assert {name: getattr(made, name) for name in defaults} == defaults


def test_the_bases_of_errors():
    bases = dict.fromkeys(("InvalidRequestError", "ConfigError", "CheckpointError"), ValueError)
    for name, base in (bases | dict.fromkeys(("EngineStateError", "DeviceMemoryError"), RuntimeError)).items():
        assert {base, loopserve.LoopserveError} <= set(getattr(loopserve, name).__mro__)


def test_attributes_of_the_engine_and_its_outputs(make_llm):
    llm = make_llm()
    (output,) = llm.generate("1+1=", SamplingParams(max_tokens=1))
    owners = {ENGINE: llm.engine, STATS: llm.engine.stats(), OUTPUT: output, SAMPLE: output.outputs[0]}
    for names, owner in {**owners, "encode decode": llm.engine.tokenizer}.items():
        assert missing_attributes(names, owner) == []


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    options = typer.main.get_command(app).commands[command].params
    assert missing(FLAGS[command], {flag for each in options for flag in (*each.opts, *each.secondary_opts)}) == []


def test_routes_fields_and_metrics(make_llm):
    for package in ("fastapi", "uvicorn", "prometheus_client", "openai"):
        pytest.importorskip(package)
    from loopserve.server import create_app
    from tests.server.harness import Served

    assert_takes(create_app, "llm, *, served_model_name=None, api_key=None, enable_control=False, weights_root=None")
    server = Served(make_llm().engine, enable_control=True)
    try:
        paths, metrics = server.get("/openapi.json").json["paths"], server.get("/metrics").data.decode()
        assert server.get("/").status == 200
    finally:
        server.stop()
    assert missing(METRICS, re.findall(r"^# TYPE loopserve_(\w+)", metrics, re.MULTILINE)) == []
    for route, fields in ROUTES.items():
        method, path = route.split()
        described = paths[path][method.lower()]
        body = described.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
        query = [each["name"] for each in described.get("parameters", ())]
        assert missing(fields, [*query, *body.get("properties", ())]) == [], route
