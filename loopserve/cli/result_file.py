"""Writes a batch's results as JSON Lines, in input order."""

import json
import math
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from loopserve.cli.prompt_files import PromptEntry
from loopserve.cli.terminal import InputError
from loopserve.cli.text_files import STANDARD_STREAM
from loopserve.outputs import CompletionOutput, Logprob, RequestOutput

# JSON allows these raw, but terminals obey some of them and `str.splitlines` breaks at others.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def check_output(path: Path, source: Path | None) -> None:
    """Refuses a path that cannot take the results. Leaves the file as it is, or absent."""
    if path == STANDARD_STREAM:
        return
    with _writing(path):
        if not path.exists():
            target = Path(os.path.realpath(path))
            target.touch(exist_ok=False)
            target.unlink()
            return
        status = path.stat()
        if source is not None and stat.S_ISREG(status.st_mode) and os.path.samestat(status, _status(source)):
            raise InputError(f"--output {path} is the input file. Choose another name")
        # Opening and closing a named pipe would send its reader an end of file.
        if not stat.S_ISFIFO(status.st_mode):
            path.open("ab").close()


@contextmanager
def open_results(path: Path, entries: Sequence[PromptEntry]) -> Iterator["ResultWriter"]:
    """Replaces the file. However the block ends, every finished sample is written."""
    with _writing(path):
        file = sys.stdout.buffer if path == STANDARD_STREAM else path.open("wb")
    writer = ResultWriter(file, path, entries)
    try:
        yield writer
    finally:
        with _writing(path):
            try:
                writer.write_remaining()
            finally:
                if path != STANDARD_STREAM:
                    file.close()


class ResultWriter:
    """Holds a result back until those before it are written."""

    def __init__(self, file: BinaryIO, path: Path, entries: Sequence[PromptEntry]) -> None:
        self._file, self._path, self._entries = file, path, entries
        self._held: dict[int, RequestOutput] = {}
        self._next = 0
        self.written = 0
        """The number of samples written so far."""

    def add(self, index: int, output: RequestOutput) -> None:
        """Takes the latest output of prompt `index`, finished or not."""
        self._held[index] = output
        while self._next in self._held and self._held[self._next].finished:
            self._write(self._next)
            self._next += 1

    def write_remaining(self) -> None:
        for index in sorted(self._held):
            self._write(index)

    def _write(self, index: int) -> None:
        output = self._held.pop(index)
        samples = [sample for sample in output.outputs if sample.finish_reason not in (None, "abort")]
        records = (_record(index, self._entries[index], output, sample) for sample in samples)
        lines = "".join(json.dumps(record, ensure_ascii=False).translate(_ESCAPES) + "\n" for record in records)
        with _writing(self._path):
            # A lone surrogate has no UTF-8 form, and its backslash escape is valid JSON.
            self._file.write(lines.encode("utf-8", "backslashreplace"))
            self._file.flush()
        self.written += len(samples)


def _record(index: int, entry: PromptEntry, output: RequestOutput, sample: CompletionOutput) -> dict[str, object]:
    record: dict[str, object] = {"prompt_index": index}
    if len(output.outputs) > 1:
        record["sample_index"] = sample.index
    record["prompt"] = entry.text
    if entry.token_ids is not None or output.prompt_logprobs is not None:
        record["prompt_token_ids"] = output.prompt_token_ids
    record |= {
        "text": sample.text,
        "token_ids": sample.token_ids,
        "exit_depths": sample.exit_depths,
        "finish_reason": sample.finish_reason,
    }
    if sample.finish_reason == "error":
        record["error"] = sample.stop_reason
    if sample.logprobs is not None:
        record["token_logprobs"] = [_finite(value) for value in sample.token_logprobs]
        record["logprobs"] = [_candidates(position) for position in sample.logprobs]
    if output.prompt_logprobs is not None:
        record["prompt_logprobs"] = [None if at is None else _candidates(at) for at in output.prompt_logprobs]
    return record


def _candidates(position: dict[int, Logprob]) -> list[dict[str, object]]:
    return [
        {"token_id": token, "token": score.decoded_token, "logprob": _finite(score.logprob), "rank": score.rank}
        for token, score in sorted(position.items(), key=lambda item: item[1].rank)
    ]


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def _status(source: Path) -> os.stat_result:
    return os.fstat(0) if source == STANDARD_STREAM else source.stat()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
