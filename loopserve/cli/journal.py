"""The hidden file beside a results file, from which a job is resumed.

Its first line has the size of the finished results file, or blanks while the job is unfinished. The second is the job's
identity. Each further line holds one finished prompt, in the order of finishing, and goes when the job is complete.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from loopserve.cli.result_file import writing
from loopserve.cli.terminal import InputError, note
from loopserve.cli.text_files import STANDARD_STREAM

_STATE = b"loopserve journal 1 %20b\n"
_UNFINISHED = _STATE % b""
_ANEW = "Choose another --output, or leave out --resume to start again"


class FinishedRow(NamedTuple):
    row: int
    lines: list[str]
    errors: list[str]


@contextmanager
def open_journal(output: Path, identity: Mapping[str, Any], resume: bool) -> Iterator["Journal | None"]:
    """Takes the lock and checks a resume. Earlier results stay as they are until `start`. A stream has no journal."""
    is_device = output.absolute().parent in (Path("/dev"), Path("/dev/fd")) or output.is_relative_to("/proc")
    if output == STANDARD_STREAM or is_device or (output.exists() and not output.is_file()):
        if resume:
            raise InputError("--resume needs --output to be a regular file")
        yield None
        return
    journal = None
    try:
        journal = Journal(output.resolve() if output.is_symlink() else output, identity)
    except OSError as error:
        if resume or os.path.lexists(_journal_of(output)):
            raise InputError(f"cannot write {_journal_of(output)}: {error.strerror}") from error
        note(f"This run cannot be resumed, since {_journal_of(output)} cannot be written: {error.strerror}")
    try:
        if journal is not None and resume:
            journal.resume()
        yield journal
    finally:
        if journal is not None:
            journal.close()


class Journal:
    def __init__(self, output: Path, identity: Mapping[str, Any]) -> None:
        self._output, self._path, self._identity = output, _journal_of(output), identity
        self._head = _UNFINISHED + json.dumps(identity).encode() + b"\n"
        self._rows_start = len(self._head)
        self._resumed = False
        self.is_complete = False
        self._file = self._open()

    def resume(self) -> None:
        """Refuses another job's results. With no results yet, the job simply starts."""
        size = self._output.stat().st_size if self._output.exists() else 0
        state, identity = self._read_head()
        if identity is None:
            if size:
                raise InputError(f"cannot resume {self._output}: {self._path} is missing or damaged. {_ANEW}")
            return
        if state != _UNFINISHED and not size:
            return
        names = sorted(identity.keys() | self._identity.keys())
        if changed := [name for name in names if identity.get(name) != self._identity.get(name)]:
            changed = ["the input"] if "the input" in changed else changed
            raise InputError(f"cannot resume {self._output}: {', '.join(changed)} changed since it was begun. {_ANEW}")
        if state not in (_UNFINISHED, _finished_state(size)):
            raise InputError(f"cannot resume {self._output}: it was changed after its job had finished. {_ANEW}")
        self._resumed, self.is_complete, self._rows_start = True, state != _UNFINISHED, self._file.tell()

    def start(self) -> None:
        """Call it just before the results file is replaced."""
        if self._resumed:
            return
        with writing(self._path):
            is_unfinished = self._read_head()[0] == _UNFINISHED and self._output.exists()
            if is_unfinished and (self._file.read(1) or self._output.stat().st_size):
                self._set_aside()
            self._file.seek(0)
            self._file.truncate()
            self._write(self._head)

    def rows(self) -> Iterator[FinishedRow]:
        """The prompts that finished earlier. A line that was cut off is dropped, and its prompt runs again."""
        end = self._file.seek(self._rows_start)
        for line in iter(self._file.readline, b""):
            try:
                row = FinishedRow(*json.loads(line))
            except (ValueError, TypeError):
                break
            if not line.endswith(b"\n"):
                break
            end += len(line)
            yield row
        with writing(self._path):
            self._file.seek(end)
            self._file.truncate()

    def add(self, row: FinishedRow) -> None:
        self._write(json.dumps(row).encode() + b"\n")

    def finish(self, summary: FinishedRow | None = None) -> None:
        """Overwrites the state in place, which takes no space on the disk. `summary` is then the only row."""
        with writing(self._output), self._output.open("ab") as results:
            os.fsync(results.fileno())
        with writing(self._path):
            self._file.seek(0)
            self._write(_finished_state(self._output.stat().st_size))
            self._file.truncate(self._rows_start)
            if summary is not None:
                self._file.seek(self._rows_start)
                self.add(summary)

    def close(self) -> None:
        """A run that was refused leaves no empty journal."""
        with suppress(OSError), self._file:  # a write that failed has been reported, and would fail again here
            if not self._path.stat().st_size:
                self._path.unlink()

    def _open(self) -> BinaryIO:
        # The journal holds the results, so it is no more readable than they are.
        mode = self._output.stat().st_mode & 0o666 | 0o600 if self._output.exists() else 0o666
        file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), mode), "r+b")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise InputError(f"another run is writing {self._output}") from None
            except OSError:
                pass  # some network file systems have no locks
        return file

    def _read_head(self) -> tuple[bytes, dict[str, Any] | None]:
        self._file.seek(0)
        state, line = self._file.readline(), self._file.readline()
        try:
            identity = json.loads(line)
        except ValueError:
            return state, None
        return state, identity if isinstance(identity, dict) and line.endswith(b"\n") else None

    def _set_aside(self) -> None:
        """Renames the results together with their journal, so that they can still be resumed."""
        output = self._output
        names = (output.with_stem(f"{output.stem}.unfinished{'' if at == 1 else f'-{at}'}") for at in count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        try:
            output.rename(aside)
        except OSError as error:
            raise InputError(
                f"{output} is unfinished and cannot be set aside: {error.strerror}. "
                "Finish it with --resume, or choose another --output"
            ) from error
        self._path.replace(_journal_of(aside))
        self._file.close()
        self._file = self._open()
        note(f"{output} was unfinished, so it is set aside as {aside}. To finish it, give that name with --resume.")

    def _write(self, data: bytes) -> None:
        with writing(self._path):
            self._file.write(data)
            self._file.flush()


def _journal_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


def _finished_state(size: int) -> bytes:
    return _STATE % str(size).encode()
