"""Checks the depths of a prompt that holds earlier turns."""

import numpy as np

from loopserve.errors import InvalidRequestError, blaming
from loopserve.planning.plan import Ints
from loopserve.settings.checks import Checker

_check = Checker(InvalidRequestError)


@blaming("prompt_exit_depths")
def checked_depths(given: object, length: int, max_loops: int) -> Ints:
    """`prompt_exit_depths`, for a prompt of `length` tokens."""
    entries = _check.items("prompt_exit_depths", given)
    if len(entries) != length:
        raise InvalidRequestError(
            f"prompt_exit_depths needs one entry for each of the prompt's {length} tokens, and has {len(entries)}"
        )
    if set(map(type, entries)) != {int} or min(entries) < 0 or max(entries) >= 2**31:
        entries = [_check.integer("each entry of prompt_exit_depths", entry, 0, 2**31 - 1) for entry in entries]
    depths = np.array(entries, np.int32)
    if depths[0]:
        raise _check.refuse("prompt_exit_depths[0]", "0, since a prompt's first token is always given", entries[0])
    starts_turn = (depths[1:] > 0) & (depths[:-1] == 0)
    if (wrong := np.flatnonzero(starts_turn & (depths[1:] != max_loops)) + 1).size:
        raise InvalidRequestError(
            f"prompt_exit_depths[{wrong[0]}] starts a turn at depth {depths[wrong[0]]}, and max_loops is {max_loops}. "
            "A turn's first token comes from a prompt position, which runs max_loops: an episode keeps one max_loops"
        )
    if depths[deepest := int(depths.argmax())] > max_loops:
        raise _check.refuse(f"prompt_exit_depths[{deepest}]", f"at most max_loops ({max_loops})", entries[deepest])
    return depths


def open_turn(depths: Ints | None) -> int:
    """The number of generated tokens at the prompt's end."""
    return 0 if depths is None else int(np.argmax(depths[::-1] == 0))
