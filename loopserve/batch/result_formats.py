"""Turns a prompt's results into lines of JSON or CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from loopserve.batch.job import Task
from loopserve.batch.openai_batch import failed_line
from loopserve.batch.prompt_rows import PromptEntry
from loopserve.outputs import CompletionOutput, Logprob, LoopOutput, RequestOutput

# JSON allows these raw, but terminals obey some of them and `str.splitlines` breaks at others.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some locales also take the full-width forms
_NUMBER = re.compile(r" *[+-][.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%?\s*")
_RESULT_FIELDS = {
    *("prompt_index", "sample_index", "prompt", "messages", "prompt_token_ids", "text", "token_ids", "exit_depths"),
    *("finish_reason", "error", "token_logprobs", "logprobs", "prompt_logprobs"),
}
_LOOP_FIELDS = {*_RESULT_FIELDS, "loop_outputs"}  # only results with per-loop outputs reserve this name
_OPENAI_FIELDS = {"id", "response", "error"}


class JsonLines:
    """A line for each sample. A request in OpenAI's batch format gets one line in that format."""

    header = ""

    def lines(self, task: Task, output: RequestOutput) -> list[str]:
        """The lines of the samples that have finished."""
        if task.openai is None:
            taken = _RESULT_FIELDS if task.params.loop_logprobs is None else _LOOP_FIELDS
            return [_json(_record(task, output, sample, taken)) + "\n" for sample in _finished(output)]
        if len(_finished(output)) < len(output.outputs):
            return []
        return [_openai_line(task.openai.result_line(task.index, output), task.entry)]

    def skipped(self, index: int, entry: PromptEntry) -> list[str]:
        """The lines to write in place of a bad row."""
        if entry.body is None:
            return []
        return [_openai_line(failed_line(index, "invalid_request", str(entry.error)), entry)]


class Csv:
    """A row for each sample, with the fields of JSON Lines as columns."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        scores = any(task.params.logprobs is not None for task in tasks)
        prompt_scores = any(task.params.prompt_logprobs is not None for task in tasks)
        loops = any(task.params.loop_logprobs is not None for task in tasks)
        self._taken = _LOOP_FIELDS if loops else _RESULT_FIELDS
        wanted = {
            "prompt_index": True,
            "sample_index": any(task.params.n > 1 for task in tasks),
            **{name: True for task in tasks for name in carried_fields(task.entry, self._taken)},
            "prompt": True,
            "messages": any(task.entry.messages is not None for task in tasks),
            "prompt_token_ids": prompt_scores or any(task.entry.token_ids is not None for task in tasks),
            **dict.fromkeys(("text", "token_ids", "exit_depths", "finish_reason", "error"), True),
            "token_logprobs": scores,
            "logprobs": scores,
            "prompt_logprobs": prompt_scores,
            **({"loop_outputs": True} if loops else {}),
        }
        self._records = Records([name for name, is_wanted in wanted.items() if is_wanted])
        self.header = self._records.header

    def lines(self, task: Task, output: RequestOutput) -> list[str]:
        return [self._records.line(_record(task, output, sample, self._taken)) for sample in _finished(output)]

    def skipped(self, index: int, entry: PromptEntry) -> list[str]:
        return []


class Records:
    """Any records, as JSON Lines, or as CSV if there are `columns`."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        self._columns = columns
        # Without the byte-order mark, Excel assumes the local code page.
        self.header = "" if columns is None else "\ufeff" + _csv_row(columns)

    def line(self, record: dict[str, object]) -> str:
        return _json(record) + "\n" if self._columns is None else _csv_row(map(record.get, self._columns))


def _finished(output: RequestOutput) -> list[CompletionOutput]:
    return [sample for sample in output.outputs if sample.finish_reason not in (None, "abort")]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain_list).translate(_ESCAPES)


def _plain_list(items: Iterable[object]) -> object:
    """The server's classes give long lists as generators, whose items may hold structs and further generators."""
    return msgspec.to_builtins(list(items), enc_hook=list)


def _openai_line(line: dict[str, object], entry: PromptEntry) -> str:
    return _json({"id": line["id"], "custom_id": None} | carried_fields(entry, _OPENAI_FIELDS) | line) + "\n"


def _csv_row(values: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, values))
    return text.getvalue()


def _cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, and takes a leading apostrophe to mean text."""
    if not isinstance(value, str):
        return "" if value is None else _json(value)
    starts_as_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if starts_as_formula and not _NUMBER.fullmatch(value) else value


def carried_fields(entry: PromptEntry, taken: set[str]) -> dict[str, object]:
    """The fields that come through from the input. One that is named like a result's field gets a prefix."""
    carried = {}
    for name, value in entry.carried.items():
        free = name
        while free in taken or (free != name and free in entry.carried):
            free = f"input_{free}"
        carried[free] = value
    return carried


def _record(task: Task, output: RequestOutput, sample: CompletionOutput, taken: set[str]) -> dict[str, object]:
    entry = task.entry
    record: dict[str, object] = {"prompt_index": task.index}
    if len(output.outputs) > 1:
        record["sample_index"] = sample.index
    record |= carried_fields(entry, taken)
    record["prompt"] = entry.text
    if entry.messages is not None:
        record["messages"] = entry.messages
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
        record["token_logprobs"] = list(map(finite, sample.token_logprobs))
        record["logprobs"] = [_candidates(position) for position in sample.logprobs]
    if output.prompt_logprobs is not None:
        record["prompt_logprobs"] = [None if at is None else _candidates(at) for at in output.prompt_logprobs]
    if sample.loop_outputs is not None:
        record["loop_outputs"] = [list(map(_loop, token)) for token in sample.loop_outputs]
    return record


def _loop(output: LoopOutput) -> dict[str, object]:
    return {"exit_signal": finite(output.exit_signal), "logprobs": _candidates(output.logprobs or {})}


def _candidates(position: dict[int, Logprob]) -> list[dict[str, object]]:
    return [
        {"token_id": token, "token": score.decoded_token, "logprob": finite(score.logprob), "rank": score.rank}
        for token, score in sorted(position.items(), key=lambda item: item[1].rank)
    ]


def finite(value: Any) -> Any:
    """Replaces infinity and NaN, which JSON does not have, by None. It looks inside lists and dicts."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else finite(item) for item in value]
    return value
