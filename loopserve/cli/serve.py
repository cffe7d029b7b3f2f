"""`loopserve serve`."""

# ruff: noqa: RUF009  (`flag` returns a dataclass field)

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from loopserve.cli.errors import InputError
from loopserve.cli.flag_groups import FlagGroup, flag
from loopserve.cli.options import EngineFlags, with_flags
from loopserve.server.listener import bind
from loopserve.server.settings import ServerSettings

KEY_VARIABLE = "LOOPSERVE_API_KEY"
_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


@dataclass(frozen=True, kw_only=True)
class ServerFlags(FlagGroup):
    target = ServerSettings

    host: str | None = flag("Address to listen on; 0.0.0.0 is all of them.", "--host", metavar="ADDRESS")
    port: int | None = flag("Port to listen on; 0 picks a free one.", metavar="N")
    served_model_name: str | None = flag("The model's name in requests. Default: MODEL.", metavar="NAME")
    api_key: str | None = flag(f"Ask clients for this bearer token. Default: ${KEY_VARIABLE}.", metavar="KEY")
    enable_control: bool | None = flag("Add the routes that pause, sleep and update weights.", "--enable-control")
    weights_root: Path | None = flag("The folder below which new weights may be read.", metavar="FOLDER")
    max_open_samples: int | None = flag("Samples that may wait or run before calls get 429.", metavar="N")
    drain_timeout: float | None = flag("How long open requests may go on after SIGTERM.", metavar="SECONDS")


@with_flags()
def serve(
    server: ServerFlags,
    engine: EngineFlags,
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)
    ] = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's API and a page to try it on."""
    if name is not None:
        if engine.model is not None:
            raise InputError("give the model as an argument or with --model, not both")
        engine = replace(engine, model=name)
    if server.api_key is None:
        server = replace(server, api_key=os.environ.get(KEY_VARIABLE))
    settings = ServerSettings(**server.given())
    if missing := [package for package in _PACKAGES if find_spec(package) is None]:
        raise InputError(f"the server needs {', '.join(missing)}: install loopserve with its extra, loopserve[server]")
    with bind(settings.host, settings.port) as listener, engine.load() as llm:
        from loopserve.server.lifecycle import run

        run(llm.engine, settings, listener)
