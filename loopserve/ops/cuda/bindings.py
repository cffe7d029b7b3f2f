"""NVIDIA's bindings for the driver and the compiler. Both are None if they are not installed."""

from typing import Any

try:
    from cuda.bindings import driver, nvrtc
except ImportError:
    driver = nvrtc = None

__all__ = ["call", "driver", "nvrtc"]


def call(function: Any, *args: object) -> Any:
    """Call a binding and return its first result. A failing status is raised as an exception."""
    status, *values = function(*args)
    if "OUT_OF_MEMORY" in status.name:
        raise MemoryError
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return values[0] if values else None
