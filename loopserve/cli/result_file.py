"""Writes a batch's results in input order."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import typer

from loopserve.cli.interrupts import INTERRUPTED, Interrupt
from loopserve.cli.terminal import InputError, note
from loopserve.cli.text_files import STANDARD_STREAM

_DESCRIPTORS = {"/dev/stdout": 1, "/dev/fd/1": 1, "/proc/self/fd/1": 1, "/dev/stderr": 2, "/dev/fd/2": 2}
_POLL_SECONDS = 0.05


def is_standard_output(path: Path) -> bool:
    return path == STANDARD_STREAM or _DESCRIPTORS.get(path.as_posix()) == 1


def check_output(path: Path, source: Path | None, flag: str = "--output") -> None:
    """Refuses a path that cannot take the results. Leaves the file as it is, or absent."""
    if path == STANDARD_STREAM:
        return
    with writing(path):
        if not path.exists():
            target = Path(os.path.realpath(path))
            target.touch(exist_ok=False)
            target.unlink()
            return
        status = path.stat()
        if source is not None and stat.S_ISREG(status.st_mode) and os.path.samestat(status, _status(source)):
            raise InputError(f"{flag} {path} is the input file. Choose another name")
        # Opening and closing a named pipe would send its reader an end of file, and a socket has no name to open.
        if stat.S_ISFIFO(status.st_mode):
            if not (path.as_posix() in _DESCRIPTORS or os.access(path, os.W_OK)):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        elif path.as_posix() not in _DESCRIPTORS:
            path.open("ab").close()


@contextmanager
def open_results(path: Path, header: str, interrupt: Interrupt) -> Iterator["ResultWriter"]:
    """Replaces the file. However the block ends, everything that the writer was given is written."""
    with writing(path):
        file = sys.stdout.buffer if path == STANDARD_STREAM else _open(path, interrupt)
    writer = ResultWriter(file, path)
    try:
        writer.write(header)
        yield writer
    finally:
        with writing(path):
            try:
                writer.write_remaining()
            finally:
                if path != STANDARD_STREAM:
                    file.close()


class ResultWriter:
    """Holds a prompt's lines back until those before it are written."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._held: dict[int, list[str]] = {}
        self._next = 0
        self.written = 0
        """The number of results written so far."""

    def add(self, index: int, lines: list[str]) -> None:
        self._held[index] = lines
        while self._next in self._held:
            self._write_held(self._next)
            self._next += 1

    def write_remaining(self) -> None:
        for index in sorted(self._held):
            self._write_held(index)

    def write(self, text: str) -> None:
        with writing(self._path):
            # A lone surrogate has no UTF-8 form, and its backslash escape is valid JSON.
            self._file.write(text.encode("utf-8", "backslashreplace"))
            self._file.flush()

    def _write_held(self, index: int) -> None:
        lines = self._held.pop(index)
        self.write("".join(lines))
        self.written += len(lines)


def _open(path: Path, interrupt: Interrupt) -> BinaryIO:
    """Opened by name, a redirected stream would be emptied, and would not share its position with standard error."""
    if (descriptor := _DESCRIPTORS.get(path.as_posix())) is not None:
        return os.fdopen(os.dup(descriptor), "wb")
    return _open_pipe(path, interrupt) if path.is_fifo() else path.open("wb")


def _open_pipe(path: Path, interrupt: Interrupt) -> BinaryIO:
    """A plain `open` would wait for a reader without a word, and sleep through a deferred Ctrl-C."""
    has_waited = False
    while not interrupt:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            if not has_waited:
                note(f"Waiting for a program to read {path}")
            has_waited = True
            time.sleep(_POLL_SECONDS)
        else:
            os.set_blocking(descriptor, True)
            return os.fdopen(descriptor, "wb")
    raise typer.Exit(INTERRUPTED)


def _status(source: Path) -> os.stat_result:
    return os.fstat(0) if source == STANDARD_STREAM else source.stat()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
