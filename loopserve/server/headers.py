"""Keeps what a client writes in its headers from reaching the log unchecked."""

from ipaddress import ip_address

from starlette.types import ASGIApp, Receive, Scope, Send


class ClientAddress:
    """uvicorn takes the client's address from a trusted proxy's X-Forwarded-For, and logs it whatever it holds."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("client") and b"x-forwarded-for" in dict(scope["headers"]):
            host, port = scope["client"]
            try:
                scope["client"] = (str(ip_address(host.partition("%")[0])), port)  # an IPv6 zone may be any text
            except ValueError:
                scope["client"] = ("unknown", 0)
        await self._app(scope, receive, send)
