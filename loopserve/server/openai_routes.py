"""The routes under /v1."""

import time

from fastapi import FastAPI, Request, Response

from loopserve.server.bodies import read_body
from loopserve.server.calls import Call
from loopserve.server.chat import ChatCall
from loopserve.server.completions import CompletionCall
from loopserve.server.reply import Reply
from loopserve.server.responses import json_response, naming_fields
from loopserve.server.schemas import ChatBody, CompletionBody, GenerationBody
from loopserve.server.service import Service


def add_openai_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "loopserve",
        "max_model_len": engine.max_model_len,
        "num_loops": engine.num_loops,
        "loop_limit": engine.loop_limit,
        "exit_threshold": engine.info.exit_threshold,
    }

    async def answer(request: Request, schema: type[GenerationBody], kind: type[Call]) -> Response:
        body = schema.parse(data := await read_body(request))
        service.check_model(body.model)
        with naming_fields(vars(body), kind.prompt_field):
            call = kind(body, service.model, engine.tokenizer)
        return Reply(call, len(data), service)

    @app.post("/v1/completions", openapi_extra=CompletionBody.openapi())
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, CompletionCall)

    @app.post("/v1/chat/completions", openapi_extra=ChatBody.openapi())
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, ChatCall)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        service.check_model(model)
        return json_response(card) if model else await models()
