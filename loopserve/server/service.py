"""What all routes share: the model, the metrics, and the quotas of open calls."""

import logging
import reprlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from loopserve.async_llm import AsyncLLM
from loopserve.engine.request import Request
from loopserve.engine.streams import Listener, OutputStream
from loopserve.errors import EngineStateError
from loopserve.server.calls import Size
from loopserve.server.intake import Intake
from loopserve.server.metrics import Metrics
from loopserve.server.quotas import Quota
from loopserve.server.responses import ApiError
from loopserve.server.settings import GRAMMAR_BYTES_FACTOR, STALL_SECONDS, ServerSettings

# Formatting holds the GIL, so more threads would only take turns from the engine's. The second is for when one is busy
# with a huge choice.
FORMATTER_THREADS = 2

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self.llm, self.engine, self.settings = llm, llm.engine, settings
        self.model = (settings.served_model_name or str(llm.engine.config.model)).encode(errors="replace").decode()
        self.names = list(dict.fromkeys([self.model, *settings.served_model_alias]))
        """What requests may call the model. Replies use the first."""
        self.bytes = Quota("bytes of requests", settings.max_open_bytes)
        self.grammars = Quota("bytes of grammars", GRAMMAR_BYTES_FACTOR * settings.max_open_bytes)
        self.intake = Intake(self.bytes)
        self.formatters = ThreadPoolExecutor(FORMATTER_THREADS, "loopserve-answers")
        self.samples = Quota("samples", settings.max_open_samples)
        self.tokens = Quota("tokens", settings.max_open_tokens)
        self.logprobs = Quota("log-probabilities", settings.max_open_logprobs)
        self._streams: set[OutputStream] = set()
        self._closed: str | None = None
        self.metrics = Metrics(llm, self._gauges)

    def _gauges(self) -> Iterator[tuple[str, str, int]]:
        yield "open_samples", "Samples that count against --max-open-samples.", self.samples.used
        yield "open_tokens", "Tokens that count against --max-open-tokens.", self.tokens.used
        yield "open_logprobs", "Log-probabilities that count against --max-open-logprobs.", self.logprobs.used
        yield "open_bytes", "Bytes that count against --max-open-bytes.", self.bytes.used
        yield "open_grammar_bytes", "Estimated bytes of the grammars of open calls.", self.grammars.used
        yield "open_body_bytes", "Bytes of large bodies that wait or are being parsed.", self.intake.bytes.used
        unsent = sum(not stream.unfinished for stream in self._streams)
        yield "replies_unsent", "Calls whose samples have ended, and whose reader has yet to take the rest.", unsent

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {reprlib.repr(name)} is not served here; {self.model!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def check_size(self, size: Size) -> None:
        for field, amount, quota in (("logprobs", size.logprobs, self.logprobs), ("n", size.tokens, self.tokens)):
            if amount > (limit := quota.call_limit):
                message = (
                    f"the call may need {amount} {quota.unit} or more, and the limit for one call is {limit}: "
                    "lower n, max_tokens, logprobs or loop_logprobs, or send fewer or shorter prompts"
                )
                raise ApiError(400, message, field, "reply_too_large")

    def count_dropped_reply(self) -> None:
        self.metrics.replies_dropped.inc()
        _log.warning("Dropped a reply whose reader took nothing for %s s", STALL_SECONDS)

    @contextmanager
    def run(self, requests: Sequence[Request], streaming: bool, listener: Listener) -> Iterator[OutputStream]:
        if self._closed is not None:
            raise ApiError(503, self._closed)
        with ExitStack() as stack:
            for grammar in {matcher.grammar for request in requests if (matcher := request.samples[0].matcher)}:
                stack.enter_context(self.grammars.share(grammar, min(grammar.size, self.grammars.call_limit)))
            try:
                stream = stack.enter_context(self.llm.open_stream(requests, streaming, listener))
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
