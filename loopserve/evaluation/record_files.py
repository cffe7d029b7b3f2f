"""The two files of a sweep: that of its summaries, which is written anew, and that of its samples, which grows."""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from loopserve.batch.interrupts import Interrupt
from loopserve.batch.messages import note
from loopserve.batch.result_file import ResultWriter, is_csv, is_stream, move_aside, open_results, writing
from loopserve.batch.result_formats import Records
from loopserve.evaluation.results import Key, Result
from loopserve.evaluation.workloads import Record

_READ_BYTES = 1 << 20


class RecordFile:
    """The first records decide the columns of a CSV file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._writer: ResultWriter | None = None
        self._form: Records | None = None
        self._columns: list[str] | None = None

    def open(self, stack: ExitStack, interrupt: Interrupt) -> None:
        """Sets an existing file aside."""
        if self._path is not None:
            self._writer = stack.enter_context(open_results(self._path, "", interrupt))

    def add(self, place: int, records: Sequence[Record]) -> None:
        if self._path is None or self._writer is None:
            return
        if self._form is None:
            self._columns = list({name: None for each in records for name in each}) if is_csv(self._path) else None
            self._form = Records(self._columns)
            self._writer.write(self._form.header)
        self._writer.add(place, [self._form.line(record) for record in records])


class SampleFile(RecordFile):
    """Goes on after the samples of the `finished` settings, as far as the file still starts with their very bytes."""

    def __init__(self, path: Path | None, finished: Mapping[Key, Result]) -> None:
        super().__init__(path)
        self.kept: set[Key] = set()
        """The finished settings whose samples the file has."""
        self._size, self._digest, self._added = 0, hashlib.sha256(), 0
        if path is None or is_stream(path) or not path.exists():
            return
        ends = [(key, result.samples_end) for key, result in finished.items() if result.samples_end]
        for key, (size, digest, columns) in sorted(ends, key=lambda end: end[1][0]):
            if (longer := self._digest_up_to(path, size)).hexdigest() == digest:
                self._size, self._digest, self._columns, self._form = size, longer, columns, Records(columns)
                self.kept.add(key)

    def open(self, stack: ExitStack, interrupt: Interrupt) -> None:
        if (path := self._path) is None or not self.kept:
            super().open(stack, interrupt)
            return
        with writing(path):
            if path.stat().st_size > self._size:
                aside = move_aside(path, "previous")
                note(f"{path} has more than the samples of the finished settings, so a copy is kept as {aside}.")
                shutil.copyfile(aside, path)
                os.truncate(path, self._size)
            self._writer = ResultWriter(stack.enter_context(path.open("ab")), path)

    def append(self, records: Sequence[Record]) -> list[Any] | None:
        """Returns the `samples_end` of their result."""
        self.add(self._added, records)
        self._added += 1
        if (path := self._path) is None or is_stream(path):
            return None
        with writing(path):
            size = path.stat().st_size
        self._size, self._digest = size, self._digest_up_to(path, size)
        return [size, self._digest.hexdigest(), self._columns]

    def _digest_up_to(self, path: Path, size: int) -> "hashlib._Hash":
        digest = self._digest.copy()
        with writing(path), path.open("rb") as file:
            file.seek(self._size)
            while data := file.read(min(_READ_BYTES, max(0, size - file.tell()))):
                digest.update(data)
        return digest
