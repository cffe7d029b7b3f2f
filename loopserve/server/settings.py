"""The server's settings, limits and listening socket. The command line imports this without FastAPI or PyTorch."""

import logging
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loopserve.errors import ConfigError
from loopserve.settings import setting
from loopserve.settings.checks import Checker

KEY_VARIABLE = "LOOPSERVE_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"

MAX_URL_BYTES = 2**13
MAX_HEADER_BYTES = 2**16
MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_ITEMS = 2**19  # lists, objects and strings, which cost the parser most
MAX_BODY_VALUES = 2**22 + 2**16  # the most ids that /detokenize takes, and room for the other fields
LARGE_BODY_BYTES = 2**18
MAX_OPEN_BODY_BYTES = 2**28
BATCH_BYTES = 2**18  # an answer is formatted and written about this far ahead of its reader
STALL_SECONDS = 300  # for a body to arrive, and for a reader to take more of a finished answer
MAX_LABEL = 1024  # characters of a request's id, which each chunk repeats, and of a salt, which the prefix cache keeps
MAX_N = 1024
MAX_PROMPTS = 4096
MAX_MESSAGES = 16384
MAX_COPIED_ENTRIES = 2**20  # of the lists among a call's settings, over all its prompts, since each takes a copy
ENTRY_BYTES = 40  # for an entry of a copied dict, which takes more than one of a list
GRAMMAR_BYTES_FACTOR = 8  # times --max-open-bytes, since the size of a compiled grammar is a high estimate
MAX_TOKENIZE = 2**22  # characters of a prompt or a chat, and ids for /detokenize
MAX_DETOKENIZED_BYTES = 2**25

_ORIGIN = r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+"  # as browsers send it, so with no path
_ROOT_PATH = r"(/(?!\.\.?(/|$))[A-Za-z0-9._~-]+)*/?"

_check = Checker(ConfigError)
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = setting("127.0.0.1", "Address to listen on; 0.0.0.0 is all of them.", "ADDRESS")
    port: int = setting(8000, "Port to listen on; 0 picks a free one.", "N")
    root_path: str | None = setting(None, "The path below which a proxy shows the server, as in /llm.", "PATH")
    served_model_name: str | None = setting(None, "The model's name in requests. Default: MODEL.", "NAME")
    served_model_alias: Sequence[str] = setting((), "Another name that requests may use.", "NAME")
    api_key: str | None = setting(None, f"Ask clients for this bearer token. Default: ${KEY_VARIABLE}.", "KEY")
    enable_control: bool = setting(False, "Add the routes that pause, sleep and update weights.")
    weights_root: Path | None = setting(None, "The folder below which new weights may be read.", "FOLDER")
    max_open_samples: int = setting(16384, "Samples that may wait or run before calls get 429.", "N")
    max_open_tokens: int = setting(2**26, "Tokens that open calls may hold. One call may have half.", "N")
    max_open_logprobs: int = setting(2**23, "Log-probabilities that open calls may hold. One call may have half.", "N")
    max_open_bytes: int = setting(2**29, "Bytes of bodies and copied settings that open calls may hold.", "N")
    allowed_origins: Sequence[str] | None = setting(
        None, "Origins of other web pages that may call the server (CORS), and of proxies in front of it.", "LIST"
    )
    allowed_methods: Sequence[str] | None = setting(None, "The methods that those pages may use. Default: all.", "LIST")
    allowed_headers: Sequence[str] | None = setting(
        None, "The headers that those pages may send. Default: all.", "LIST"
    )
    allow_credentials: bool = setting(False, "Let those pages send cookies.")
    drain_timeout: float = setting(30.0, "How long open requests may go on after SIGTERM.", "SECONDS")
    has_openapi: bool = True
    """Whether there is /openapi.json. vLLM's --disable-fastapi-docs turns it off."""

    def __post_init__(self) -> None:
        _check.integer("--port", self.port, 0, 65535)
        _check.integer("--max-open-samples", self.max_open_samples, 1)
        _check.integer("--max-open-tokens", self.max_open_tokens, 1)
        _check.integer("--max-open-logprobs", self.max_open_logprobs, 1)
        _check.integer("--max-open-bytes", self.max_open_bytes, 4 * MAX_BODY_BYTES)  # the largest call must fit
        _check.flag("--enable-control", self.enable_control)
        _check.flag("--allow-credentials", self.allow_credentials)
        _check.number("--drain-timeout", self.drain_timeout, 0, 86400)
        for flag, entries, pattern, wanted in (
            ("--allowed-origins", self.allowed_origins, _ORIGIN, "origins in lower case, as in https://example.org"),
            ("--allowed-methods", self.allowed_methods, r"\*|[A-Z]+", "methods, as in POST"),
            ("--allowed-headers", self.allowed_headers, r"\*|[A-Za-z0-9_-]+", "names of headers"),
        ):
            if entries is None:
                continue
            is_list = isinstance(entries, list | tuple)
            if not (is_list and all(isinstance(entry, str) and re.fullmatch(pattern, entry) for entry in entries)):
                raise _check.refuse(flag, f"a list of {wanted}, or *", entries)
        if self.allowed_origins is None and (self.allow_credentials or self.allowed_methods or self.allowed_headers):
            raise ConfigError("the other CORS flags need --allowed-origins: without it, no other origin is allowed")
        if not self.host:  # a socket reads an empty host as all interfaces
            raise _check.refuse("--host", "a name or an address", self.host)
        if self.root_path is not None and not re.fullmatch(_ROOT_PATH, self.root_path):
            raise _check.refuse("--root-path", "a path such as /llm, of letters, digits and -._~", self.root_path)
        for name in (self.served_model_name, *self.served_model_alias):
            if name is not None and not (isinstance(name, str) and name and name.isprintable()):
                raise _check.refuse("--served-model-name", "printable text", name)
        key = self.api_key
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise ConfigError("the API key must be printable ASCII without spaces, and not empty")
        if self.weights_root is not None:
            if not self.enable_control:
                raise ConfigError("--weights-root needs --enable-control")
            if not self.weights_root.is_dir():
                raise _check.refuse("--weights-root", "a folder", str(self.weights_root))

    @property
    def prefix(self) -> str:
        """What `root_path` puts before each route's path."""
        return (self.root_path or "").removesuffix("/")


def key_from_environment() -> str | None:
    """An empty LOOPSERVE_API_KEY is returned, and later refused, since it is most likely a mistake."""
    if (key := os.environ.get(KEY_VARIABLE)) is None and (key := os.environ.get(VLLM_KEY_VARIABLE) or None):
        _log.info("Clients must send the key in %s.", VLLM_KEY_VARIABLE)
    return key


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a taken port is found before the model loads and early clients are refused."""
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
