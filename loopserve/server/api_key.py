"""Guards the routes with a bearer token."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from loopserve.server.errors import ApiError

_OPEN_PATHS = ("/", "/health")


class KeyGuard:
    """Decides before the body is read, and leaves `send` alone, so a stream does not pay for it."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            await ApiError(401, message, code="invalid_api_key").response()(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)
