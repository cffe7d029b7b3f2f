"""Writes results in input order, and sets aside the file that was in their place."""

import errno
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from loopserve.batch.interrupts import Interrupt
from loopserve.batch.messages import note
from loopserve.batch.text_files import STANDARD_STREAM
from loopserve.errors import InputError

_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")
_POLL_SECONDS = 0.05


def is_standard_output(path: Path) -> bool:
    return path == STANDARD_STREAM or _descriptor(path) == 1


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def is_stream(path: Path) -> bool:
    """Whether this is a pipe, a device or an open descriptor, which is written as it is and cannot be read back."""
    return path == STANDARD_STREAM or _descriptor(path) is not None or (path.exists() and not path.is_file())


def journal_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


def set_aside(path: Path) -> None:
    """Renames a file that holds anything, so that new results can take its name."""
    if not is_stream(path) and path.exists() and path.stat().st_size:
        note(f"{path} exists, so it is set aside as {move_aside(path, 'previous')}.")


def move_aside(path: Path, label: str) -> Path:
    """Renames a file and its journal to a free name with `label`, and leaves an empty file with its permissions."""
    path = path.resolve() if path.is_symlink() else path
    names = (path.with_stem(f"{path.stem}.{label}{'' if at == 1 else f'-{at}'}") for at in count(1))
    aside = next(name for name in names if not (os.path.lexists(name) or os.path.lexists(journal_of(name))))
    try:
        path.rename(aside)
    except OSError as error:
        raise InputError(f"{path} exists and cannot be set aside: {error.strerror}. Choose another name") from error
    with writing(path):
        path.touch(stat.S_IMODE(aside.stat().st_mode))
        if journal_of(path).exists() and journal_of(path).stat().st_size:
            journal_of(path).rename(journal_of(aside))
    return aside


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
            if _descriptor(path) is None and not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        elif _descriptor(path) is None:
            path.open("ab").close()


@contextmanager
def open_results(path: Path, header: str, interrupt: Interrupt) -> Iterator["ResultWriter"]:
    """Sets an existing file aside. However the block ends, everything that the writer was given is written."""
    set_aside(path)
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


def _descriptor(path: Path) -> int | None:
    match = _DESCRIPTOR.fullmatch(path.as_posix())
    return int(match[1]) if match else _STREAMS.get(path.as_posix())


def _open(path: Path, interrupt: Interrupt) -> BinaryIO:
    """Duplicates a descriptor. Opening it by name would empty a redirected stream, and give it a second position."""
    if (descriptor := _descriptor(path)) is not None:
        return os.fdopen(os.dup(descriptor), "wb")
    return _open_pipe(path, interrupt) if path.is_fifo() else path.open("wb")


def _open_pipe(path: Path, interrupt: Interrupt) -> BinaryIO:
    """Polls for a reader. A plain `open` would wait silently, and would not notice a deferred Ctrl-C."""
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
    raise KeyboardInterrupt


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
