"""What all routes share."""

import reprlib
import time

from loopserve.engine import Engine
from loopserve.server.dispatch import Dispatcher
from loopserve.server.errors import ApiError
from loopserve.server.settings import ServerSettings


class Service:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine, self.settings = engine, settings
        self.dispatcher = Dispatcher(engine, settings.max_open_samples)
        self.model = (settings.served_model_name or str(engine.config.model)).encode(errors="replace").decode()
        self.created = int(time.time())

    def check_model(self, name: str | None) -> None:
        if name and name != self.model:
            message = f"the model {reprlib.repr(name)} is not served here; {self.model!r} is"
            raise ApiError(404, message, "model", "model_not_found")
