"""The server's socket."""

import socket

from loopserve.errors import ConfigError


def bind(host: str, port: int) -> socket.socket:
    """Bound and not yet listening: a taken port is found before the model loads, and early clients are refused."""
    listener = None
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


def listen(listener: socket.socket) -> None:
    """Servers that start together can all bind one port. Only the first to get here keeps it."""
    try:
        listener.listen()
    except OSError as error:
        raise ConfigError(f"cannot listen on {url_of(listener)}: {error}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
