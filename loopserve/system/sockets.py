"""The limit on a process's open sockets."""

import sys
from contextlib import suppress


def allow_many_sockets() -> None:
    """Raise the limit on open files, which is often 1,024, as far as the system allows."""
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
