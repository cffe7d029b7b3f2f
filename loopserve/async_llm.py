"""`AsyncLLM`: an engine on a thread of its own, for asyncio programs. The server is built on it."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar, Unpack, get_args

from loopserve.config import EngineConfig, EngineOptions
from loopserve.engine import Engine
from loopserve.engine.protocol import EngineProtocol, NamedTensors, Prompt
from loopserve.engine.request import Request
from loopserve.engine.streams import Listener, OutputRouter, OutputStream
from loopserve.engine.suspend import SLEEP_LEVELS
from loopserve.engine.thread import EngineThread
from loopserve.errors import ConfigError, EngineDeadError, EngineStateError, InvalidRequestError
from loopserve.outputs import EngineStats, RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.settings.checks import Checker
from loopserve.settings.vllm_arguments import GENERATE, RESET_PREFIX_CACHE, SLEEP, check_keywords

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
"""What becomes of the requests that the engine has: they end now, finish first, or go on afterwards."""

T = TypeVar("T")

_PAUSE, _SLEEP = "pause", "sleep"
_check = Checker(ConfigError)


class _Open(NamedTuple):
    """A request of `generate`. Its id in the engine is never used again, so a late abort cannot hit another."""

    engine_id: str
    submitted: asyncio.Event


class AsyncLLM:
    """Takes the arguments of `LLM`, and like it blocks until the model is loaded. One event loop at a time may use it.

    Calls that change the engine's state run one at a time, between two steps, and return when their work is done.
    Cancelling one does not stop a change that has begun. Requests that arrive during a pause or a suspend wait.
    """

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Unpack[EngineOptions]) -> None:
        self._attach(Engine(EngineConfig(model=model, **options)), owns_engine=True)

    @classmethod
    def from_engine(cls, engine: EngineProtocol) -> Self:
        """Step an engine that is awake and has no requests. `close` leaves it open."""
        llm = cls.__new__(cls)
        llm._attach(engine, owns_engine=False)  # noqa: SLF001
        return llm

    def _attach(self, engine: EngineProtocol, owns_engine: bool) -> None:
        self.engine, self._owns_engine, self._closed = engine, owns_engine, False
        self._router = OutputRouter()
        self._thread = EngineThread(engine, self._router.post_outputs, self._router.post_failure)
        self._open: dict[str, _Open] = {}
        weakref.finalize(self, self._thread.stop, wait=False)  # or the thread would keep a dropped engine alive

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **vllm_keywords: object,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the request's output as it grows. Cancelling the task or closing the generator aborts the request."""
        check_keywords(GENERATE, vllm_keywords)
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if not isinstance(request_id, str):
            raise Checker(InvalidRequestError).refuse("request_id", "a string", request_id)
        if request_id in self._open:
            raise InvalidRequestError(f"the request id {request_id!r} is already in use")
        self._open[request_id] = entry = _Open(uuid.uuid4().hex, asyncio.Event())
        try:
            params = self.engine.settings_for(prompt, sampling_params)  # here, so seeds follow the order of the calls
            request = await asyncio.to_thread(self.engine.prepare_request, entry.engine_id, prompt, params)
            with self.open_stream([request]) as stream:
                entry.submitted.set()
                is_last = False
                while not is_last:
                    outputs, is_last = await stream.read()
                    if is_last:
                        self._forget(request_id, entry)
                    for output in outputs.values():
                        yield replace(output, request_id=request_id)
        finally:
            entry.submitted.set()
            self._forget(request_id, entry)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End one request or many, if open. Each generator yields a last output, with the finish reason "abort"."""
        names = [request_id] if isinstance(request_id, str) or not isinstance(request_id, Iterable) else request_id
        for name, entry in [(name, self._open[name]) for name in names if name in self._open]:
            await entry.submitted.wait()
            self._thread.abort([entry.engine_id])
            self._forget(name, entry)

    @contextmanager
    def open_stream(
        self, requests: Sequence[Request], streaming: bool = True, listener: Listener | None = None
    ) -> Iterator[OutputStream]:
        """Run prepared requests, and abort any that are left at the end. It is for the server, and may change."""
        self._bind_and_check()
        if self._thread.lacks_weights and not self.engine.weights_complete:
            raise EngineStateError("the weights are incomplete: update all of them first")
        stream = OutputStream(len(requests), streaming, listener)
        for request in requests:
            request.is_streamed = streaming
        self._router.add(requests, stream)
        self._thread.submit(requests)
        try:
            yield stream
        finally:
            if stream.unfinished:
                self._thread.abort([request.request_id for request in requests])

    @property
    def is_suspended(self) -> bool:
        return self.engine.is_suspended

    async def suspend(
        self,
        mode: str = "offload",
        *,
        weights: str | None = None,
        keep_graphs: bool = True,
        prefix_cache_bytes: int = 2**30,
    ) -> None:
        """As `llm.engine.suspend`. Open generators carry on after `resume`."""
        suspend = partial(self.engine.suspend, keep_graphs=keep_graphs, prefix_cache_bytes=prefix_cache_bytes)
        await self._control(partial(suspend, mode, weights=weights))

    async def resume(self, tags: Collection[str] | None = None) -> None:
        await self._control(partial(self.engine.resume, tags))

    async def update_weights(
        self, named_tensors: NamedTensors, keep_kv: bool = False, *, mode: PauseMode = "keep"
    ) -> None:
        """As `llm.engine.update_weights`. An iterator is read on the engine's thread."""
        await self._control(partial(self.engine.update_weights, named_tensors, keep_kv), mode)

    async def reset_prefix_cache(self, **vllm_keywords: object) -> bool:
        """Returns True, which is how vLLM reports success."""
        check_keywords(RESET_PREFIX_CACHE, vllm_keywords)
        await self._control(self.engine.reset_prefix_cache)
        return True

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Stop stepping until `resume_generation`. `clear_cache` empties the prefix cache."""

        def pause() -> None:
            self._thread.pauses.add(_PAUSE)
            if clear_cache:
                self.engine.reset_prefix_cache()

        await self._control(pause, mode)

    async def resume_generation(self) -> None:
        await self._control(partial(self._thread.pauses.discard, _PAUSE))

    async def is_paused(self) -> bool:
        return _PAUSE in self._thread.pauses

    async def sleep(self, level: int = 1, mode: PauseMode = "abort", **vllm_keywords: object) -> None:
        """As in vLLM: level 0 only stops stepping, 1 drops KV and offloads the weights, and 2 drops both."""
        check_keywords(SLEEP, vllm_keywords)
        if _check.integer("level", level, 0, 2) == 0:
            await self._control(partial(self._thread.pauses.add, _SLEEP), mode)
        else:
            await self._control(partial(self.engine.suspend, "recompute", weights=SLEEP_LEVELS[level]), mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Undo a sleep or a suspend, and return whether all is awake. The tag "scheduling" undoes only level 0."""

        def wake() -> None:
            self.engine.resume(tags and [tag for tag in _check.items("tags", tags) if tag != "scheduling"])
            if not self.engine.is_suspended:
                self._thread.pauses.discard(_SLEEP)

        await self._control(wake)
        return not await self.is_sleeping()

    async def is_sleeping(self) -> bool:
        return _SLEEP in self._thread.pauses or self.is_suspended

    @property
    def is_running(self) -> bool:
        """False while it is paused, suspended, without complete weights, failed or closed."""
        return self._thread.stepping and not self._closed

    @property
    def failure(self) -> str | None:
        """Why it can serve no more, or None. It also knows of a rank that was lost while the engine was idle."""
        try:
            self.engine.check_health()
        except EngineStateError as error:
            return self._thread.failure or str(error)
        return "the engine is closed" if self._closed else self._thread.failure

    def stats(self) -> EngineStats:
        """As of the latest step. `waiting` includes the samples that arrived during a pause."""
        stats = self._thread.stats
        return replace(stats, waiting=stats.waiting + self._thread.held_samples)

    async def close(self) -> None:
        """End open generators with an error, and release all memory. Safe in any state, and more than once."""
        if not self._closed:
            self._closed = True
            self._thread.abort(list(self._router.routes))
            self._router.fail("the engine is closed")
        await asyncio.to_thread(self._thread.stop)
        if self._owns_engine:
            await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _bind_and_check(self) -> None:
        self._router.bind()
        if (failure := self.failure) is not None:
            raise EngineDeadError(failure)

    def _forget(self, request_id: str, entry: _Open) -> None:
        if self._open.get(request_id) is entry:
            del self._open[request_id]

    async def _call(self, function: Callable[[], T]) -> T:
        self._bind_and_check()
        return await asyncio.wrap_future(self._thread.call(function))

    async def _control(self, change: Callable[[], object], mode: PauseMode = "keep") -> None:
        _check.choice("mode", mode, get_args(PauseMode))
        self._bind_and_check()
        thread = self._thread

        def run() -> None:
            thread.admitting = True
            change()
            if mode == "abort":  # afterwards, so that a refused change costs no request. No step runs in between
                thread.abort_now()

        async with self._router.control_lock:
            try:
                if mode == "wait":
                    await asyncio.wrap_future(await self._call(thread.close_admission))
                await self._call(run)
            except asyncio.CancelledError:
                thread.call(partial(setattr, thread, "admitting", True))
                raise
