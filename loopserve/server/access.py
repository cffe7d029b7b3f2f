"""Who may call the server. With a key, whoever has it. Without one, programs and the allowed web pages."""

import hmac
import re
import socket
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from loopserve.server.responses import ApiError
from loopserve.server.settings import ServerSettings

_OPEN_PATHS = ("/", "/health")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]{2,45})\]|([a-z0-9_.-]{1,254}))(:[0-9]{1,5})?")


class KeyGuard:
    """Checks the bearer token before the body is read. It does not wrap `send`, so streaming is no slower."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _route_path(scope) in _OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            await ApiError(401, message, code="invalid_api_key").response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)


class OriginGuard:
    """Keeps other web pages from a server that has no key, and that relies on being reachable only over loopback.

    Any page can make a browser send a request there, which then has the page's `Origin`. A page can also point its
    domain at 127.0.0.1 (DNS rebinding), and its requests then have that domain as their `Host`.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app, self._origins = app, frozenset(settings.allowed_origins or ())
        self._is_open = "*" in self._origins or _is_network_address(settings.host)
        self._names = {*_LOOPBACK_NAMES, "host.docker.internal", socket.gethostname().lower(), settings.host.lower()}
        self._names |= {_split(origin.partition("://")[2])[0] for origin in self._origins if "://" in origin}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_open and (refusal := self._refusal(scope)):
            await refusal.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        address = (scope.get("server") or [""])[0]  # where the request arrived, which a mounted app knows only now
        if _is_network_address(address):
            return None
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        name, port = _split(host)
        if not (name and (name in self._names or name == address or name.endswith(".localhost") or _ip(name))):
            return _foreign(f"calls to the host {host[:300]!r}", f"{scope['scheme']}://{host}" if name else "ORIGIN")
        origin = _page_origin(headers)
        if origin is None or origin in self._origins:
            return None
        if not origin:
            is_link = headers.get(b"sec-fetch-mode") == b"navigate"
            is_harmless = is_link or headers.get(b"sec-fetch-site") == b"same-origin"
            return None if is_harmless else _foreign("calls from other sites' pages", "ORIGIN")
        page_name, page_port = _split(origin.partition("://")[2])
        if page_port == port and (page_name == name or (page_name in _LOOPBACK_NAMES and name in _LOOPBACK_NAMES)):
            return None
        return _foreign(f"calls from the web page at {origin[:300]!r}", origin if page_name else "ORIGIN")


async def refuse_web_pages(request: Request) -> None:
    """Guards the control routes. No web page may call them, even an allowed one or one that has the key."""
    if _page_origin(dict(request.scope["headers"])) is not None:
        raise ApiError(403, "the control routes do not take requests from web pages")


def _page_origin(headers: Mapping[bytes, bytes]) -> str | None:
    """The origin of the page that made a request. It is "" for a plain GET, where a browser names none."""
    if b"origin" in headers:
        return headers[b"origin"].decode("latin-1").lower()
    return None if headers.get(b"sec-fetch-site", b"none") == b"none" else ""


def _foreign(what: str, origin: str) -> ApiError:
    message = (
        f"this server has no API key, so it refuses {what}. To admit them, start it with --allowed-origins {origin} "
        "or with --api-key (allowed_origins and api_key in create_app)"
    )
    return ApiError(403, message, code="foreign_origin")


def _split(authority: str) -> tuple[str, str]:
    """The name and the port in a `Host` or an origin. Both are empty if it is malformed."""
    match = _AUTHORITY.fullmatch(authority)
    return (match[1] or match[2].removesuffix("."), match[3] or "") if match else ("", "")


@lru_cache(maxsize=64)
def _ip(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


@lru_cache(maxsize=64)
def _is_network_address(name: str) -> bool:
    """Whether it is an IP address that other machines can reach, or the address that stands for all of them."""
    return (address := _ip(name)) is not None and not address.is_loopback


def _route_path(scope: Scope) -> str:
    """The path below the prefix at which the app is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))
