"""The command line's own error."""

from loopserve.errors import LoopserveError


class InputError(LoopserveError, ValueError):
    """An argument or a file is refused."""
