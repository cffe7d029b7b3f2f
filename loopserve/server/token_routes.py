"""The routes /tokenize, /detokenize and /tokenizer_info, in vLLM's format."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import Field
from starlette.types import Receive, Scope, Send

from loopserve.engine.protocol import EngineProtocol
from loopserve.server.bodies import Body
from loopserve.server.quotas import Reservation
from loopserve.server.responses import ApiError, Json, encode, json_response, naming_fields, write_body
from loopserve.server.schemas import (
    ABOUT_MEDIA,
    Effort,
    Messages,
    ToolChoice,
    Tools,
    check_characters,
    template_variables,
)
from loopserve.server.service import Service
from loopserve.server.settings import MAX_DETOKENIZED_BYTES, MAX_TOKENIZE, STALL_SECONDS
from loopserve.text import Tokenizer


class TokenizeBody(Body):
    ignored = ABOUT_MEDIA | {"response_format", "parallel_tool_calls"}  # these do not change the prompt
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {"documents": ([],)}

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    allow_control_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice = "auto"
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0)]] = Field(max_length=MAX_TOKENIZE, fail_fast=True)


class _Answer(Response):
    """An answer can be far larger than its request, so it counts against the open bytes until it is read."""

    def __init__(self, work: Callable[[bytes], Json], service: Service) -> None:
        super().__init__()
        self._work, self._service = work, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        with Reservation() as reservation:
            async with service.intake.receive(Request(scope, receive), reservation) as received:
                data = await received.run(lambda: encode(self._work(received.data)))
            reservation.take(service.bytes, len(data))
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                async with asyncio.timeout(STALL_SECONDS) as deadline:
                    await write_body(send, data, True, lambda: deadline.reschedule(loop.time() + STALL_SECONDS))
            except TimeoutError:
                service.count_dropped_reply()


def add_token_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    vocab_size = engine.info.shape.vocab_size

    def tokenizer_of(model: str | None) -> Tokenizer:
        service.check_model(model)
        if engine.tokenizer is None:
            raise ApiError(404, "the checkpoint has no tokenizer.json")
        return engine.tokenizer

    def tokens_of(data: bytes) -> Json:
        body = TokenizeBody.parse(data)
        return _tokenize(tokenizer_of(body.model), body, engine)

    def text_of(data: bytes) -> Json:
        body = DetokenizeBody.parse(data)
        tokenizer = tokenizer_of(body.model)
        if max(body.tokens, default=0) >= vocab_size:
            raise ApiError(400, f"each entry of tokens must be below the vocabulary's size, {vocab_size}", "tokens")
        if (size := sum(len(tokenizer.token_bytes(token)) for token in body.tokens)) > MAX_DETOKENIZED_BYTES:
            raise ApiError(400, f"tokens spell {size} bytes, and the limit is {MAX_DETOKENIZED_BYTES}", "tokens")
        return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}

    @app.post("/tokenize", openapi_extra=TokenizeBody.openapi())
    async def tokenize() -> Response:
        return _Answer(tokens_of, service)

    @app.post("/detokenize", openapi_extra=DetokenizeBody.openapi())
    async def detokenize() -> Response:
        return _Answer(text_of, service)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """An evaluator that finds this route tokenises through the server, and so gets the model's own ids."""
        named = tokenizer_of(None).named_tokens
        return json_response({name: named.get(name) for name in ("eos_token", "bos_token", "pad_token")})


def _tokenize(tokenizer: Tokenizer, body: TokenizeBody, engine: EngineProtocol) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give either prompt or messages", "prompt")
    has_tools = bool(body.tools) or body.tool_choice not in ("none", "auto")
    if has_tools and body.messages is None:
        raise ApiError(400, "tools need messages", "tools")
    field, text = "prompt" if body.messages is None else "messages", body.prompt or ""
    with naming_fields((field, "chat_template_kwargs", "tools", "tool_choice"), field):
        if body.messages is not None:
            _, tokens = tokenizer.encode_chat(
                body.messages,
                add_generation_prompt=body.add_generation_prompt,
                continue_final_message=body.continue_final_message,
                chat_template_kwargs=template_variables(body.chat_template_kwargs, body.reasoning_effort),
                add_special_tokens=bool(body.add_special_tokens),
                allow_control_tokens=body.allow_control_tokens,
                check_text=lambda rendered: check_characters(field, len(rendered)),
                tools=tokenizer.tool_use(body.tools, body.tool_choice, True) if has_tools else None,
            )
        else:
            check_characters(field, len(text))
            tokens = tokenizer.encode(text, add_special_tokens=body.add_special_tokens is not False)
    names = (tokenizer.token_text(token) for token in tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": names}
