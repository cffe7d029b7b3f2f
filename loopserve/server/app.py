"""Puts the routes together."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

import loopserve
from loopserve.server.api_key import KeyGuard
from loopserve.server.control_routes import add_control_routes
from loopserve.server.errors import ApiError, handle_errors
from loopserve.server.openai_routes import add_openai_routes
from loopserve.server.page import add_page
from loopserve.server.service import Service
from loopserve.server.token_routes import add_token_routes
from loopserve.server.wire import json_response


def make_app(service: Service) -> FastAPI:
    # FastAPI's two documentation pages load their scripts from elsewhere.
    app = FastAPI(title="loopserve", version=loopserve.__version__, docs_url=None, redoc_url=None)
    handle_errors(app)
    add_openai_routes(app, service)
    add_token_routes(app, service)
    add_page(app)
    if service.settings.enable_control:
        add_control_routes(app, service)
    if service.settings.api_key is not None:
        app.add_middleware(KeyGuard, key=service.settings.api_key)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        if service.dispatcher.worker.has_failed:  # the cause is not for those without a key
            raise ApiError(503, "the engine has failed")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.dispatcher.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app
