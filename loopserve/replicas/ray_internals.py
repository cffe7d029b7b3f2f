"""Every use of Ray's private parts. They switch off what `ray.init` has no argument for.

`patch` raises `AttributeError` if Ray lacks one of the names, where setting it would switch nothing off.
"""

from contextlib import AbstractContextManager
from unittest.mock import patch

import ray
from ray._private import ray_constants, worker
from ray._private.node import Node

from loopserve.errors import ConfigError

CHECKED_VERSION = "2.61"
"""The release whose source was read for calls to other hosts. pyproject.toml pins the same one."""


def starting_offline() -> AbstractContextManager[object]:
    """For the `ray.init` that starts a local Ray, which must contact no other host.

    Ray starts its API server even without a dashboard, and that asks three clouds' metadata addresses where it is
    running, even with usage reporting off. The two monitors are only for autoscaling and for forwarding logs.
    """
    if not ray.__version__.startswith(f"{CHECKED_VERSION}."):
        raise ConfigError(
            f"only Ray {CHECKED_VERSION} is known to start without contacting other hosts, and this is "
            f"{ray.__version__}. Install 'ray=={CHECKED_VERSION}.*', or start Ray yourself and give its address"
        )
    return patch.multiple(Node, start_api_server=_skip, start_monitor=_skip, start_log_monitor=_skip)


def _skip(*_: object, **__: object) -> None:
    pass


def joining(is_local: bool) -> AbstractContextManager[object]:
    """For the `ray.init` that joins a Ray.

    Ray reads these from the environment only on its first import, and then for the whole process. The caller may have
    imported it already, or may use it later with other settings.
    """
    return patch.multiple(
        ray_constants,
        ENABLE_RAY_CLUSTER=False,  # or Ray swaps a loopback address for one that it finds by connecting to 8.8.8.8
        RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
        RAY_ENABLE_UV_RUN_RUNTIME_ENV=ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV and not is_local,
    )


def without_worker_logs() -> AbstractContextManager[object]:
    """Ray reports a dead worker on standard output, where results may be going."""
    return patch.multiple(worker, _worker_logs_enabled=False)
