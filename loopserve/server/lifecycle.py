"""Starts the server, and drains its open requests when it is told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from loopserve.async_llm import AsyncLLM
from loopserve.engine.protocol import EngineProtocol
from loopserve.errors import EngineStateError
from loopserve.server.app import make_app
from loopserve.server.http_protocol import HttpProtocol
from loopserve.server.service import Service
from loopserve.server.settings import ServerSettings, listen, url_of
from loopserve.system.sockets import allow_many_sockets

# The engine's thread releases the GIL many times in a step, and may wait this long to get it back each
# time. Python's default, 5 ms, is longer than a tick.
SWITCH_SECONDS = 2e-4
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none reuses one as it closes
LAST_WRITE_SECONDS = 2

_log, _access_log = logging.getLogger(__name__), logging.getLogger("uvicorn.access")


class Server(uvicorn.Server):
    """Steps the engine for as long as it serves, and leaves it open."""

    def __init__(self, engine: EngineProtocol, settings: ServerSettings) -> None:
        self.service = Service(AsyncLLM.from_engine(engine), settings)
        self.failure: str | None = None
        config = uvicorn.Config(
            make_app(self.service),
            http=HttpProtocol,
            log_config=None,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.drain_timeout) + LAST_WRITE_SECONDS,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _access_log.addFilter(self._is_worth_logging)
        try:
            async with self.service.llm:
                await super().serve(sockets)
                self.failure = self.service.llm.failure
        finally:
            _access_log.removeFilter(self._is_worth_logging)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Leaves out the health probes that succeed."""
        match record.args:
            case (_, _, str(target), _, 200):
                return target.partition("?")[0] not in ("/health", f"{self.service.settings.prefix}/health")
        return True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        _log.info("Requests default to %s", self.service.engine.info.loop_defaults)
        for listener in sockets or ():
            _log.info("Serving %s at %s", self.service.model, url_of(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._abort_after_drain())
        await super().shutdown(sockets)
        self.force_exit = True
        await deadline
        if self.server_state.tasks:  # after a second Ctrl-C: let them send their error
            await asyncio.wait(self.server_state.tasks, timeout=LAST_WRITE_SECONDS)

    async def _abort_after_drain(self) -> None:
        """End the open calls at the timeout, or at once if the engine is on hold, since nobody can wake it any more."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.service.settings.drain_timeout):
                while self.service.llm.is_running and not self.force_exit:
                    await asyncio.sleep(0.05)
        self.service.close("the server is shutting down")


def run(engine: EngineProtocol, settings: ServerSettings, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C. This tunes the whole process, and must be called on its main thread."""
    listen(listener)
    server = Server(engine, settings)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has drained
        signal.signal(number, server.handle_exit)
    allow_many_sockets()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # a full collection that walked PyTorch's objects would stop the engine for many ticks
    server.run([listener])
    if server.failure is not None:
        raise EngineStateError(server.failure)
