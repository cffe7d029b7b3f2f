"""What all routes share: the model, the metrics, and the count of open samples."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loopserve.async_llm import AsyncLLM
from loopserve.engine.request import Request
from loopserve.engine.streams import OutputStream
from loopserve.errors import EngineStateError
from loopserve.server.metrics import CallTimer, Metrics
from loopserve.server.responses import ApiError
from loopserve.server.settings import ServerSettings


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm, self.engine, self.settings, self.metrics = llm, llm.engine, settings, Metrics(llm)
        self.model = (settings.served_model_name or str(llm.engine.config.model)).encode(errors="replace").decode()
        self.open_samples = 0
        self._streams: set[OutputStream] = set()
        self._closed: str | None = None

    def check_model(self, name: str | None) -> None:
        if name and name != self.model:
            message = f"the model {reprlib.repr(name)} is not served here; {self.model!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def reserve(self, samples: int) -> Iterator[None]:
        """Hold room in the queue, from before a call's prompts are tokenised until its answer is written."""
        limit = self.settings.max_open_samples
        if samples > limit:
            raise ApiError(400, f"n times the number of prompts is {samples}, and the limit is {limit}", "n")
        if self.open_samples + samples > limit:
            message = f"the queue is full: {self.open_samples} samples are open, and the limit is {limit}"
            raise ApiError(429, message, code="queue_full")
        self.open_samples += samples
        try:
            yield
        finally:
            self.open_samples -= samples

    @contextmanager
    def run(self, requests: Sequence[Request], streaming: bool, arrived: float) -> Iterator[OutputStream]:
        if self._closed is not None:
            raise ApiError(503, self._closed)
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(
                    self.llm.open_stream(requests, streaming, CallTimer(self.metrics, arrived))
                )
            except EngineStateError as error:
                hint = "" if self.llm.failure else ", with /update_weights_from_disk"
                raise ApiError(503, f"{error}{hint}") from None
            self._streams.add(stream)
            stack.callback(self._streams.discard, stream)
            yield stream

    def close(self, reason: str) -> None:
        """End every call that is still generating with an error, and take no more."""
        self._closed = reason
        for stream in self._streams:
            if stream.unfinished:
                stream.fail(ApiError(503, reason))
