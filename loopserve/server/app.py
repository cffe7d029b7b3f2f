"""Puts the routes together, with the page at / and the check of the API key."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

import loopserve
from loopserve.async_llm import AsyncLLM
from loopserve.server.access import KeyGuard, OriginGuard
from loopserve.server.control_routes import add_control_routes
from loopserve.server.headers import CheckedHeaders
from loopserve.server.openai_routes import add_openai_routes
from loopserve.server.responses import ApiError, handle_errors, json_response
from loopserve.server.root_path import RootPath
from loopserve.server.service import Service
from loopserve.server.settings import ServerSettings, key_from_environment
from loopserve.server.token_routes import add_token_routes


def create_app(
    llm: AsyncLLM,
    *,
    served_model_name: str | Sequence[str] | None = None,
    api_key: str | None = None,
    enable_control: bool = False,
    weights_root: str | os.PathLike[str] | None = None,
    max_open_samples: int = ServerSettings.max_open_samples,
    max_open_tokens: int = ServerSettings.max_open_tokens,
    max_open_logprobs: int = ServerSettings.max_open_logprobs,
    max_open_bytes: int = ServerSettings.max_open_bytes,
    allowed_origins: Sequence[str] | None = None,
    allowed_methods: Sequence[str] | None = None,
    allowed_headers: Sequence[str] | None = None,
    allow_credentials: bool = False,
) -> FastAPI:
    """The server's routes as an ASGI app, to run or to mount in another. The caller closes `llm`."""
    names: Sequence[Any] = served_model_name if isinstance(served_model_name, list | tuple) else [served_model_name]
    settings = ServerSettings(
        served_model_name=next(iter(names), None),
        served_model_alias=names[1:],
        api_key=key_from_environment() if api_key is None else api_key,
        enable_control=enable_control,
        weights_root=None if weights_root is None else Path(weights_root),
        max_open_samples=max_open_samples,
        max_open_tokens=max_open_tokens,
        max_open_logprobs=max_open_logprobs,
        max_open_bytes=max_open_bytes,
        allowed_origins=allowed_origins,
        allowed_methods=allowed_methods,
        allowed_headers=allowed_headers,
        allow_credentials=allow_credentials,
    )
    return make_app(Service(llm, settings))


def make_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="loopserve",
        version=loopserve.__version__,
        openapi_url="/openapi.json" if service.settings.has_openapi else None,
        docs_url=None,  # FastAPI's two documentation pages load their scripts from elsewhere
        redoc_url=None,
    )
    handle_errors(app)
    add_openai_routes(app, service)
    add_token_routes(app, service)
    _add_page(app)
    add_control_routes(app, service)
    if service.settings.api_key is not None:
        app.add_middleware(KeyGuard, key=service.settings.api_key)
    if service.settings.allowed_origins:  # outside the key's guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.settings.allowed_origins,
            allow_methods=["*"] if (methods := service.settings.allowed_methods) is None else methods,
            allow_headers=["*"] if (headers := service.settings.allowed_headers) is None else headers,
            allow_credentials=service.settings.allow_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )
    if service.settings.api_key is None:
        app.add_middleware(OriginGuard, settings=service.settings)
    if root := service.settings.prefix:
        app.add_middleware(RootPath, root=root, routes=app.routes)
    app.add_middleware(CheckedHeaders)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        if service.llm.failure:  # this route needs no key, so it does not reveal the cause
            raise ApiError(503, "the engine has failed")
        return json_response({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": loopserve.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _add_page(app: FastAPI) -> None:
    def read(name: str) -> str:
        return files("loopserve.server").joinpath("page", name).read_text(encoding="utf-8")

    # It is served as one file, so that no other path has to be open without the key.
    html = read("index.html")
    html = re.sub(r'<link rel="stylesheet" href="(.+?)">', lambda link: f"<style>{read(link[1])}</style>", html)
    html = re.sub(r'<script src="(.+?)">', lambda script: f"<script>{read(script[1])}", html)
    # Only the page's own script and style can run, whatever a model writes.
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "frame-ancestors 'none'"]
    for tag in ("script", "style"):
        digests = (hashlib.sha256(source.encode()) for source in re.findall(f"<{tag}>(.*?)</{tag}>", html, re.DOTALL))
        policy.append(f"{tag}-src" + "".join(f" 'sha256-{base64.b64encode(sha.digest()).decode()}'" for sha in digests))
    headers = {"content-security-policy": "; ".join(policy), "x-content-type-options": "nosniff"}

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers=headers)
