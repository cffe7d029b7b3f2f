"""The routes that generate, and the others under /v1."""

import filecmp
import os
import time
from pathlib import Path

from fastapi import FastAPI, Response

from loopserve.checkpoint.location import locate
from loopserve.errors import InvalidRequestError
from loopserve.server.calls import Call
from loopserve.server.chat import ChatCall
from loopserve.server.completions import CompletionCall
from loopserve.server.generate import GenerateBody, GenerateCall
from loopserve.server.reply import Reply
from loopserve.server.responses import ApiError, json_response, naming_fields
from loopserve.server.responses_api import ResponsesCall
from loopserve.server.responses_input import ResponsesBody
from loopserve.server.schemas import ChatBody, CompletionBody, GenerationBody
from loopserve.server.service import Service
from loopserve.text import Tokenizer


def add_openai_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "loopserve",
        "root": str(engine.config.model).encode(errors="replace").decode(),
        "parent": None,
        "permission": [],
        "max_model_len": engine.max_model_len,
        "num_loops": engine.num_loops,
        "loop_limit": engine.loop_limit,
        "exit_threshold": engine.info.exit_threshold,
        "exit_rule": engine.info.exit_rule,
        "exit_rules": list(engine.info.exit_rules),
        "max_logprobs": engine.config.max_logprobs,
        "max_logprobs_per_call": service.logprobs.call_limit,
        "has_chat_template": _can_chat(engine.tokenizer),
        "is_demo": _is_demo(engine.config.model),
    }

    def add_generation_route(path: str, name: str, schema: type[GenerationBody], kind: type[Call]) -> None:
        def parse(data: bytes) -> Call:
            body = schema.parse(data)
            service.check_model(body.model)
            body = body.with_defaults(engine.info.sampling_defaults)
            with naming_fields(vars(body), kind.prompt_field, body.constraint_field):
                return kind(body, service.model, engine.tokenizer)

        @app.post(path, name=name, openapi_extra=schema.openapi())
        async def reply() -> Response:
            return Reply(parse, service)

    add_generation_route("/v1/completions", "completions", CompletionBody, CompletionCall)
    add_generation_route("/v1/chat/completions", "chat_completions", ChatBody, ChatCall)
    add_generation_route("/v1/responses", "responses", ResponsesBody, ResponsesCall)
    add_generation_route("/inference/v1/generate", "generate", GenerateBody, GenerateCall)

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise ApiError(404, "the server stores no responses, and has only POST /v1/responses")

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card | {"id": name} for name in service.names]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        service.check_model(model)
        return json_response(card | {"id": model}) if model else await models()


def _is_demo(model: str | os.PathLike[str]) -> bool:
    """Whether the model is the bundled demo, given by name or as a folder that holds its weights."""
    weights = Path(model).expanduser() / "model.safetensors"
    return model == "demo" or (weights.is_file() and filecmp.cmp(weights, locate("demo") / weights.name))


def _can_chat(tokenizer: Tokenizer | None) -> bool:
    try:
        return tokenizer is not None and bool(tokenizer.render_chat([{"role": "user", "content": "Hello"}]))
    except InvalidRequestError:
        return False
