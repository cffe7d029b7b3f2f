"""The request's id and the client's address, which come from headers and are checked before they are repeated."""

import re
import secrets
from collections.abc import Awaitable
from ipaddress import ip_address

from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID = "loopserve.request_id"
"""The key of a request's id in its ASGI scope."""


def usable_id(given: str | None) -> str | None:
    """`given`, if it can stand in a header as it is."""
    return given if given and re.fullmatch(r"[!-~]{1,200}", given) else None


class CheckedHeaders:
    """Checks a forwarded address, and gives each response an X-Request-Id: the request's, or a new one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        if b"x-forwarded-for" in headers and scope.get("client"):
            _check_client(scope)
        scope[REQUEST_ID] = usable_id(headers.get(b"x-request-id", b"").decode("latin-1")) or secrets.token_hex(16)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", scope[REQUEST_ID].encode())]
            return send(message)

        await self._app(scope, receive, send_with_id)


def _check_client(scope: Scope) -> None:
    """uvicorn takes the client's address from a trusted proxy's X-Forwarded-For, and logs it whatever it holds."""
    host, port = scope["client"]
    try:
        scope["client"] = (str(ip_address(host.partition("%")[0])), port)  # an IPv6 zone may be any text
    except ValueError:
        scope["client"] = ("unknown", 0)
