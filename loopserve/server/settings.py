"""What the operator chooses, and the fixed limits. The command line imports this before it loads anything heavy."""

from dataclasses import dataclass
from pathlib import Path

from loopserve.checks import Checker
from loopserve.errors import ConfigError

MAX_BODY_BYTES = 16 * 2**20
MAX_N = 1024
MAX_PROMPTS = 4096
MAX_MESSAGES = 16384
MAX_TRACE_ENTRIES = 2**20  # over all prompts of a call, since each takes a copy
MAX_TOKENIZE = 2**22  # characters for /tokenize, and ids for /detokenize

_check = Checker(ConfigError)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    api_key: str | None = None
    enable_control: bool = False
    weights_root: Path | None = None
    max_open_samples: int = 16384
    """Samples of all calls that are not yet answered, whether they wait or run."""
    drain_timeout: float = 30.0

    def __post_init__(self) -> None:
        _check.integer("--port", self.port, 0, 65535)
        _check.integer("--max-open-samples", self.max_open_samples, 1)
        _check.number("--drain-timeout", self.drain_timeout, 0, 86400)
        if not self.host:  # which a socket would take for all interfaces
            raise _check.refuse("--host", "a name or an address", self.host)
        name, key = self.served_model_name, self.api_key
        if name is not None and not (name and name.isprintable()):
            raise _check.refuse("--served-model-name", "printable text", name)
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise ConfigError("the API key must be printable ASCII without spaces, and not empty")
        if self.weights_root is not None:
            if not self.enable_control:
                raise ConfigError("--weights-root needs --enable-control")
            if not self.weights_root.is_dir():
                raise _check.refuse("--weights-root", "a folder", str(self.weights_root))
