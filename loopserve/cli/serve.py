"""`loopserve serve`."""

import json
import logging
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

from loopserve.cli.config_file import read_config_file
from loopserve.cli.flag_groups import FlagGroup, FlagSyntax, TopicCommand, option, with_flags
from loopserve.cli.options import EngineFlags
from loopserve.errors import InputError
from loopserve.server.settings import ServerSettings, bind, key_from_environment
from loopserve.settings.checks import Checker
from loopserve.system.extras import missing_extra

_PACKAGES = ("fastapi", "uvicorn", "httptools", "prometheus_client")
_CORS_LISTS = "allowed_origins", "allowed_methods", "allowed_headers"
_UVICORN_LEVELS = {"critical": 50, "error": 40, "warning": 30, "info": 20, "debug": 10, "trace": 5}


def _entries(text: str) -> Any:
    """A JSON list, as vLLM takes it, or entries between commas. `ServerSettings` checks them."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return [entry.strip() for entry in text.split(",")]


def _defaults_from(path: Path, ctx: Any, typed: Collection[str], typed_rule: object) -> dict[str, Any]:
    """The entries of a --config file, without those that belong to a value which a `typed` flag replaces."""
    values = read_config_file(path, ctx, lists=(*_CORS_LISTS, "served_model_name", "loop_layers"))
    if isinstance(names := values.get("served_model_name"), list):
        values["served_model_name"] = names[0]
        if "served_model_name" not in typed:
            values["served_model_alias"] = [*names[1:], *values.get("served_model_alias", ())]
    if isinstance(layers := values.get("loop_layers"), list):
        values["loop_layers"] = ":".join(layers)
    if "name" in typed:
        values.pop("model", None)
    if "exit_rule" in typed and values.get("exit_rule") not in (None, typed_rule):
        values.pop("exit_threshold", None)
    return values | {name: json.dumps(values[name]) for name in _CORS_LISTS if isinstance(values.get(name), list)}


class ServeCommand(TopicCommand):
    """Reads --config and `--served-model-name a b c` as vLLM does. No flag of typer's takes several values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [at for at, word in enumerate(args) if word.replace("_", "-") == "--served-model-name"]
        start = flags[-1] + 2 if flags else len(args)
        words = list(takewhile(lambda word: not word.startswith("-"), args[start:]))
        before, after = args[:start], args[start + len(words) :]
        given = self.make_parser(ctx).parse_args(before + after)[0]
        typed = {name for name, value in given.items() if isinstance(value, str)}
        if len(paths := given.get("config") or ()) > 1:
            raise InputError("give --config once")
        ctx.default_map = _defaults_from(Path(paths[0]), ctx, typed, given.get("exit_rule")) if paths else {}
        if words and not {"name", "model"} & {*typed, *ctx.default_map}:
            after.insert(0, words.pop())  # nothing else names the model
        return super().parse_args(ctx, [*before, *(f"--served-model-alias={word}" for word in words), *after])


class ServerFlags(FlagGroup):
    target = ServerSettings
    topics: ClassVar = {
        **dict.fromkeys(("host", "drain_timeout"), "Server"),
        **dict.fromkeys(("api_key", "allowed_origins"), "Access"),
        "max_open_samples": "Limits",
    }
    syntax: ClassVar = dict.fromkeys(
        _CORS_LISTS,
        FlagSyntax(parse=_entries, hint=" A JSON list, or entries between commas."),
    ) | {"served_model_alias": FlagSyntax(list[str], hint=" Can be repeated.")}


class ServedEngineFlags(EngineFlags):
    without_flag = ()


def _follow_vllm_log_flags(given: Mapping[str, Any]) -> None:
    if (level := given.get("uvicorn_log_level")) is not None:
        name = Checker(InputError).choice("--uvicorn-log-level", level, _UVICORN_LEVELS)
        logging.getLogger("uvicorn").setLevel(_UVICORN_LEVELS[name])
    logging.getLogger("uvicorn.access").disabled = given.get("disable_uvicorn_access_log", False)
    logging.getLogger("loopserve.engine.stats").disabled = given.get("disable_log_stats", False)


@with_flags(log_level="info")
def serve(
    server: ServerFlags,
    engine: ServedEngineFlags,
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)
    ] = None,
    config: Annotated[
        list[Path] | None, option("Server", "FILE", "Read flags from a YAML file. Those given here win.")
    ] = None,  # `ServeCommand` reads it
) -> None:
    """Serve a model over HTTP, with OpenAI's API and a page to try it on."""
    if name is not None:
        if "model" in engine.given:
            raise InputError("give the model as an argument or with --model, not both")
        engine.given["model"] = name
    arguments = server.arguments()
    if "api_key" not in arguments:
        arguments["api_key"] = key_from_environment()
    settings = ServerSettings(**arguments, has_openapi=not engine.given.get("disable_fastapi_docs"))
    _follow_vllm_log_flags(engine.given)
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise InputError(missing_extra(f"the server needs {', '.join(missing)}", "server"))
    with bind(settings.host, settings.port) as listener, engine.load() as llm:
        from loopserve.server.lifecycle import run

        run(llm.engine, settings, listener)
