"""OpenAI's batch format. The server's classes read each body and write each response."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from loopserve.batch.runner import sample_errors
from loopserve.errors import InputError, LoopserveError
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.settings import declared
from loopserve.system.extras import missing_extra

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol
    from loopserve.server.calls import Call

_ALSO_SETS = {"max_completion_tokens": "max_tokens", "echo": "prompt_logprobs", "response_format": "structured_outputs"}


class OpenAIRow:
    """One request. The flags fill in the settings that its body leaves out."""

    def __init__(self, body: Mapping[str, Any], flags: SamplingParams, engine: "EngineProtocol | None") -> None:
        body = {name: value for name, value in body.items() if value is not None}
        if "max_completion_tokens" not in body:
            body.setdefault("max_tokens", flags.max_tokens)
        # The server checks other fields against these, or reads them to decide what a response shows.
        for name in ("n", "exit_rule", "prompt_logprobs", "include_stop_str_in_output"):
            if (value := getattr(flags, name)) != getattr(SamplingParams, name):
                body.setdefault(name, value)
        self._body, self._engine, self.is_chat = body, engine, "messages" in body
        call = self._new_call()
        given = {_ALSO_SETS.get(name, name) for name in body}
        self.params = replace(
            flags, **{name: getattr(call.params, name) for name in given & {*declared(SamplingParams)}}
        )
        self.prompt: Any = call.resolve(call.prompts[0])

    def result_line(self, index: int, output: RequestOutput) -> dict[str, object]:
        """Nothing in it depends on the time or on the batch, so a resumed job writes the same bytes."""
        if errors := sample_errors(output):
            return failed_line(index, "server_error", errors[0])
        call = self._new_call()
        call.params = self.params
        choices, usage = list(call.choices({0: output})), call.usage()
        usage.pop("prompt_tokens_details", None)
        body = call.head | {"id": f"{call.id_prefix}{index}", "created": 0, "choices": choices, "usage": usage}
        body |= call.beside_choices
        response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
        return {"id": f"batch_req_{index}", "response": response, "error": None}

    def _new_call(self) -> "Call":
        try:
            from loopserve.server.chat import ChatCall
            from loopserve.server.completions import CompletionCall
            from loopserve.server.responses import ApiError
            from loopserve.server.schemas import ChatBody, CompletionBody
        except ImportError as error:
            if find_spec("fastapi") is not None:
                raise
            raise LoopserveError(missing_extra("OpenAI's batch format needs FastAPI", "server")) from error
        data, engine = json.dumps(self._body).encode(), self._engine
        model, tokenizer = (str(engine.config.model), engine.tokenizer) if engine else ("", None)
        try:
            if self._body.get("stream"):
                raise InputError("a request in a batch cannot be streamed")
            if self.is_chat:
                return ChatCall(ChatBody.parse(data), model, tokenizer)
            return CompletionCall(CompletionBody.parse(data), model, tokenizer)
        except ApiError as error:
            raise InputError(str(error)) from None


def failed_line(index: int, code: str, message: str) -> dict[str, object]:
    return {"id": f"batch_req_{index}", "response": None, "error": {"code": code, "message": message}}
