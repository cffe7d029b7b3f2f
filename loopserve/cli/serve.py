"""`loopserve serve`."""

import json
import os
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar

import typer

from loopserve.cli.flag_groups import FlagGroup, FlagSyntax
from loopserve.cli.options import EngineFlags, with_flags
from loopserve.cli.terminal import InputError, note
from loopserve.server.settings import KEY_VARIABLE, ServerSettings, bind

_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


def _entries(text: str) -> Any:
    """A JSON list, as vLLM takes it, or entries between commas. `ServerSettings` checks them."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return [entry.strip() for entry in text.split(",")]


class ServerFlags(FlagGroup):
    target = ServerSettings
    syntax: ClassVar = dict.fromkeys(
        ("allowed_origins", "allowed_methods", "allowed_headers"),
        FlagSyntax(parse=_entries, hint=" A JSON list, or entries between commas."),
    )


class ServedEngineFlags(EngineFlags):
    without_flag = ()


@with_flags(log_level="info")
def serve(
    server: ServerFlags,
    engine: ServedEngineFlags,
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)
    ] = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's API and a page to try it on."""
    if name is not None:
        if "model" in engine.given:
            raise InputError("give the model as an argument or with --model, not both")
        engine.given["model"] = name
    settings = ServerSettings(**{"api_key": os.environ.get(KEY_VARIABLE), **server.arguments()})
    if settings.api_key is None and os.environ.get("VLLM_API_KEY"):
        note(f"VLLM_API_KEY is not read, so this server asks for no key. Set {KEY_VARIABLE} or pass --api-key.")
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise InputError(f"the server needs {', '.join(missing)}: install loopserve with its extra, loopserve[server]")
    with bind(settings.host, settings.port) as listener, engine.load() as llm:
        from loopserve.server.lifecycle import run

        run(llm.engine, settings, listener)
