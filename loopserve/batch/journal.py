"""The hidden file beside a results file, from which a job is resumed.

Its first line has the format's number, and the size of the finished results file or blanks while the job is unfinished.
The second is the job's identity. Each further line holds one finished prompt, in the order of finishing. These lines
are deleted when the job is complete. Format 1 differs only in its identity, which covers less of the checkpoint.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from loopserve.batch.identity import checkpoint_identity, sampled_checkpoint_identity
from loopserve.batch.messages import note
from loopserve.batch.result_file import is_stream, journal_of, move_aside, set_aside, writing
from loopserve.config import EngineConfig
from loopserve.errors import InputError

_STATE = b"loopserve journal %d %20b\n"
_STATE_LINE = re.compile(rb"loopserve journal ([12]) +([0-9]*)\n")
_FORMAT = 2
_ANEW = "Choose another --output, or leave out --resume to start again"

Busy = Callable[[str], AbstractContextManager[object]]
"""Shows a message for the length of a slow step."""


class FinishedRow(NamedTuple):
    row: int
    lines: list[str]
    errors: list[str]


class _Head(NamedTuple):
    format: int
    size: int | None
    """The size of the finished results, or None while the job is unfinished."""
    identity: dict[str, Any]


def stored_identity(output: Path) -> dict[str, Any]:
    """The identity of the job that was begun in `output`. It is empty if there is none."""
    with suppress(OSError, ValueError), journal_of(Path(os.path.realpath(output))).open("rb") as file:
        if head := _read_head(file):
            return head.identity
    return {}


@contextmanager
def open_journal(
    output: Path,
    identity: Mapping[str, Any],
    resume: bool,
    config: EngineConfig | None = None,
    busy: Busy = nullcontext,
) -> Iterator["Journal | None"]:
    """Takes the lock and checks a resume. Earlier results stay as they are until `start`. A stream has no journal."""
    if is_stream(output):
        if resume:
            raise InputError("--resume needs --output to be a regular file")
        yield None
        return
    journal = None
    try:
        target = output.resolve() if output.is_symlink() else output
        journal = Journal(target, identity, config or EngineConfig(), busy)
    except OSError as error:
        if resume or os.path.lexists(journal_of(output)):
            raise InputError(f"cannot write {journal_of(output)}: {error.strerror}") from error
        note(f"This run cannot be resumed, since {journal_of(output)} cannot be written: {error.strerror}")
    try:
        if journal is not None and resume:
            journal.resume()
        yield journal
    finally:
        if journal is not None:
            journal.close()


class Journal:
    def __init__(self, output: Path, identity: Mapping[str, Any], config: EngineConfig, busy: Busy) -> None:
        self._output, self._path, self._config, self._busy = output, journal_of(output), config, busy
        self.identity = identity
        """All that decides the results, apart from the checkpoint. It may be replaced until `start`."""
        self.is_resumed = self.is_complete = False
        self.format, self._rows_start = _FORMAT, 0
        self._file = self._open()

    def resume(self) -> None:
        """Refuses another job's results. With no results yet, the job simply starts."""
        size = self._output.stat().st_size if self._output.exists() else 0
        if (head := _read_head(self._file)) is None:
            if size:
                raise InputError(f"cannot resume {self._output}: {self._path} is missing or damaged. {_ANEW}")
            return
        if head.size is not None and not size:
            return
        self.format = head.format
        self._check_identity(head.identity)
        if head.size not in (None, size):
            raise InputError(f"cannot resume {self._output}: it was changed after its job had finished. {_ANEW}")
        self.is_resumed, self.is_complete, self._rows_start = True, head.size is not None, self._file.tell()

    def start(self) -> None:
        """Leaves the results file empty. A resumed job writes it again from `rows`, and a new one sets it aside.

        A complete job is unfinished again, and keeps its summary.
        """
        if self.is_complete:
            with writing(self._path):
                self._file.seek(0)
                self._write(_STATE % (self.format, b""))
                os.fsync(self._file.fileno())  # before the results that the old state describes are gone
            self.is_complete = False
        if self.is_resumed:
            with writing(self._output):
                self._output.write_bytes(b"")
            return
        identity = json.dumps(self._whole_identity()).encode()
        with writing(self._path):
            self._set_aside()
            self._file.seek(0)
            self._file.truncate()
            self._write(_STATE % (self.format, b"") + identity + b"\n")
            self._rows_start = self._file.tell()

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

    def add_summary(self, summary: FinishedRow) -> None:
        """Keeps a row about several prompts. Its number must be negative, so that it is taken for none of them."""
        self._write(json.dumps(summary).encode() + b"\n")

    def finish(self, summary: FinishedRow | None = None) -> None:
        """Overwrites the state in place, which takes no space on the disk. `summary` is then the only row."""
        with writing(self._output), self._output.open("ab") as results:
            os.fsync(results.fileno())
        with writing(self._path):
            self._file.seek(0)
            self._write(_STATE % (self.format, b"%d" % self._output.stat().st_size))
            self._file.truncate(self._rows_start)
            if summary is not None:
                self._file.seek(self._rows_start)
                self.add(summary)

    def close(self) -> None:
        """Deletes the journal if it is empty, as it is after a refusal."""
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

    def _whole_identity(self) -> dict[str, Any]:
        with self._busy("Reading the checkpoint for the journal"):
            checkpoint = sampled_checkpoint_identity if self.format == 1 else checkpoint_identity
            return {**self.identity, **checkpoint(self._config)}

    def _check_identity(self, stored: Mapping[str, Any]) -> None:
        identity = self._whole_identity()
        if self.format == 1:  # such a job never uses the checkpoint's sampling settings
            identity.pop("--generation-config", None)
        changed = [name for name in sorted(stored.keys() | identity.keys()) if stored.get(name) != identity.get(name)]
        if changed:
            what = "the input" if "the input" in changed else ", ".join(changed)
            hint = f" at --revision {stored['--revision']}" if "--revision" in what and "--revision" in stored else ""
            raise InputError(f"cannot resume {self._output}: {what} changed since it was begun{hint}. {_ANEW}")

    def _set_aside(self) -> None:
        """Renames earlier results together with their journal, so that they can still be resumed."""
        head, output = _read_head(self._file), self._output
        if head and head.size is None and output.exists() and (self._file.read(1) or output.stat().st_size):
            aside = move_aside(output, "unfinished")
            note(f"{output} was unfinished, so it is set aside as {aside}. To finish it, give that name with --resume.")
        else:
            set_aside(output)
        if not self._path.exists():
            self._file.close()
            self._file = self._open()

    def _write(self, data: bytes) -> None:
        with writing(self._path):
            self._file.write(data)
            self._file.flush()


def _read_head(file: BinaryIO) -> _Head | None:
    """None if the journal is empty or damaged."""
    file.seek(0)
    state, line = _STATE_LINE.fullmatch(file.readline()), file.readline()
    try:
        identity = json.loads(line)
    except ValueError:
        return None
    if state is None or not isinstance(identity, dict) or not line.endswith(b"\n"):
        return None
    return _Head(int(state[1]), int(state[2]) if state[2] else None, identity)
