"""The OpenAI-compatible HTTP server behind `loopserve serve`, on top of `AsyncLLM`.

A route parses its body into a `Call`, which `completions` and `chat` define. `reply` runs it and writes the answer.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loopserve.server.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> object:
    """Import `create_app` on first use, because the command line reads `settings` without FastAPI or PyTorch."""
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from loopserve.server.app import create_app

    return create_app
