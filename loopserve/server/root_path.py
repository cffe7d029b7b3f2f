"""Serves the routes below --root-path, whether the proxy in front removes that prefix or passes it on."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """Gives every request its whole path, so that the guards and the router see the same one."""

    def __init__(self, app: ASGIApp, root: str, routes: Sequence[BaseRoute]) -> None:
        self._app, self._root, self._routes = app, root, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            if f"{path}/".startswith(f"{self._root}/") and not self._is_route(scope):
                path = path.removeprefix(self._root) or "/"
            scope = {**scope, "root_path": self._root, "path": self._root + path}
        await self._app(scope, receive, send)

    def _is_route(self, scope: Scope) -> bool:
        """A route may itself begin like the prefix, as /inference/v1/generate does under /inference."""
        return any(route.matches(scope)[0] != Match.NONE for route in self._routes)
