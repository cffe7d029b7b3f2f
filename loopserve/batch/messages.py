"""How a job reports to its caller: notes go to a logger, and progress to a callback."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeAlias

NOTES = logging.getLogger("loopserve.notes")

Progress: TypeAlias = Callable[[int, str], AbstractContextManager[Callable[[], None]]]
"""Takes a number of prompts and a title. Its context gives the function to call for each finished prompt."""

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def note(message: str) -> None:
    """Logs at the level of a warning, so that a program that has not set up logging shows it too."""
    NOTES.warning(visible(message))


def visible(text: str) -> str:
    """Escapes control characters, which a terminal would otherwise act on."""
    return text.translate(_CONTROLS)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def flag_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
