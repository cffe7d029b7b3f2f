"""Lists what programs may rely on: names, arguments, flags, routes and metrics.

After a release, `python -m tests.surface > tests/fixtures/released.json` adds its surface to what is pinned.
"""

import dataclasses
import inspect
import json
import pkgutil
import re

import typer

import loopserve
import loopserve.verify
from loopserve import LLM, AsyncLLM, SamplingParams, vllm_arguments
from loopserve.cli.app import app
from loopserve.config import EngineConfig

CALLS = {
    "loopserve:LLM": "__init__ generate chat close __enter__ __exit__ get_tokenizer get_default_sampling_params "
    "sleep wake_up reset_prefix_cache",
    "loopserve:AsyncLLM": "__init__ from_engine generate abort suspend resume update_weights reset_prefix_cache "
    "pause_generation resume_generation is_paused sleep wake_up is_sleeping stats close __aenter__ __aexit__",
    "loopserve:ReplicatedLLM": "__init__ generate chat close suspend resume update_weights reset_prefix_cache stats",
    "loopserve:SamplingParams": "__init__ clone",
    "loopserve:Logprob": "__init__",
    "loopserve:RequestOutput": "__init__",
    "loopserve:EngineStats": "__init__",
    "loopserve.config:EngineConfig": "__init__",
    "loopserve.engine:Engine": "add_request check_request step abort_request has_unfinished_requests "
    "reset_prefix_cache stats suspend resume update_weights close",
    "loopserve.training:TrainableOuro": "__init__ from_pretrained save_pretrained forward unroll",
    "loopserve.training:TrainableModel": "__init__ from_pretrained save_pretrained forward unroll",
    "loopserve.verify:Settings": "__init__",
    "loopserve:verify": "verify",
}
INTERNAL = {
    "Engine": "audit callers check_health check_ready drain executor generate info lock prepare_request scheduler "
    "submit suspend_manager updater weights_complete worker",
    "Tokenizer": "encode_chat token_starts",
    "CompletionOutput": "data since until",
    "AsyncLLM": "open_stream",
}
"""Attributes that other modules of the package use, and that the reference does not offer to users."""
MODULES = {
    "loopserve.inputs": "TextPrompt TokensPrompt",
    "loopserve.outputs": "CompletionOutput RequestOutput",
    "loopserve.sampling_params": "SamplingParams",
}


def _arguments(function):
    """An argument that can be given by position is listed with that position."""
    for at, argument in enumerate(inspect.signature(function).parameters.values()):
        if at == 0 and "." in function.__qualname__ and not inspect.ismethod(function):
            continue  # self
        place = f" at {at}" if argument.kind == argument.POSITIONAL_OR_KEYWORD else ""
        default = argument.default
        shown = (
            "" if default is argument.empty else f" = {default!r}" if isinstance(default, str | float | int) else " ="
        )
        yield f"{'**' * (argument.kind == argument.VAR_KEYWORD)}{argument.name}{place}{shown}"


def python_surface():
    found = {"exports": sorted(loopserve.__all__)}
    for path, names in CALLS.items():
        for name in names.split():
            found[f"{path}.{name}"] = list(_arguments(getattr(pkgutil.resolve_name(path), name)))
    for name in loopserve.__all__:
        if name.endswith("Error"):
            found[name] = [base.__name__ for base in getattr(loopserve, name).__mro__]
    for path, names in MODULES.items():
        found[path] = [name for name in names.split() if hasattr(pkgutil.resolve_name(path), name)]
    for kind in (loopserve.TextPrompt, loopserve.TokensPrompt):
        found[f"{kind.__name__} keys"] = list(kind.__annotations__)
    # One of vLLM's arguments may leave its table, if it becomes a field.
    for kind, table in (
        (EngineConfig, vllm_arguments.ENGINE),
        (SamplingParams, vllm_arguments.SAMPLING | vllm_arguments.RENAMED),
    ):
        found[f"{kind.__name__} keywords"] = sorted({*table, *(item.name for item in dataclasses.fields(kind))})
    found["sampling defaults"] = [f"{name} = {value!r}" for name, value in dataclasses.asdict(SamplingParams()).items()]
    with LLM(device="cpu", kv_cache_memory_bytes=2**20) as llm:
        (output,) = llm.generate("1+1=", SamplingParams(max_tokens=1))
        engine = llm.engine
        for each in (
            engine,
            engine.tokenizer,
            engine.stats(),
            output,
            output.outputs[0],
            loopserve.ReplicatedLLM,
            AsyncLLM,
        ):
            kind = each if isinstance(each, type) else type(each)
            offered = sorted({*dir(each)} - {*INTERNAL.get(kind.__name__, "").split()})
            found[f"{kind.__name__} attributes"] = [name for name in offered if not name.startswith("_")]
    return found


def command_line_surface():
    return {
        f"loopserve {name}": [
            flag + " switch" * getattr(option, "is_flag", False) + " repeated" * getattr(option, "multiple", False)
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def http_surface(server):
    """`server` is a `Served` with the control routes."""
    from loopserve.server import create_app

    found = {"metrics": re.findall(r"^# TYPE (.*)", server.get("/metrics").data.decode(), re.MULTILINE)}
    found["create_app"] = list(_arguments(create_app))
    for path, methods in server.get("/openapi.json").json["paths"].items():
        for method, route in methods.items():
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            fields = {each["name"]: each["schema"] for each in route.get("parameters", ())} | body.get("properties", {})
            found[f"{method.upper()} {path}"] = [f"{name} = {own.get('default')!r}" for name, own in fields.items()]
    return found


if __name__ == "__main__":
    from tests.server.harness import Served

    with LLM(device="cpu", kv_cache_memory_bytes=2**20) as served_llm:
        served = Served(served_llm.engine, enable_control=True)
        surface = {"python": python_surface(), "command line": command_line_surface(), "http": http_surface(served)}
        served.stop()
    print(json.dumps(surface, indent=1))
