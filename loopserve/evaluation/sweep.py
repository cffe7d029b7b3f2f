"""Grades a workload under each setting, and compares each with full depth."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from loopserve.batch.result_formats import finite
from loopserve.evaluation.runner import JournalledRunner, Measured
from loopserve.evaluation.samples import mean_loops
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.workloads import Record, Workload

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol


def sweep(
    engine: "EngineProtocol", workload: Workload, settings: Sequence[Setting], runner: JournalledRunner
) -> Iterator[tuple[Setting, Record, list[Record]]]:
    """Each setting with its summary and its samples. Full depth runs first, since the others are compared with it."""
    full = Setting(engine.num_loops)
    reference: list[tuple[Any, Any]] = []
    for setting in sorted(settings, key=lambda setting: setting != full):
        named = {"task": workload.task} if workload.task else {}
        named |= {"setting": setting.label(engine.num_loops)}
        runs: list[Measured] = []
        grade = workload.grade(setting, partial(runner, title=" ".join(named.values()), runs=runs))
        answers = [(record["extracted"], record["correct"]) for record in grade.records if "correct" in record]
        reference = answers if setting == full else reference
        head = named | setting.fields(engine.info)
        scores = {
            "full_depth": setting == full,
            "early_exit": setting.exit_rule is not None,
            "accuracy": grade.accuracy,
            "metric": grade.metric,
            "value": grade.value,
            "interval": grade.interval and list(grade.interval),
            "samples": len(grade.records),
        }
        costs = _costs(engine, setting, runs) | {"truncated_contexts": grade.truncated_contexts}
        summary = head | scores | costs | _changes(answers, reference) | dict(grade.extra)
        records = [head | record for record in grade.records]
        for record, answer, before in zip(records, answers, reference, strict=False):
            record["changed"] = answer != before
        yield setting, finite(summary), finite(records)


def _costs(engine: "EngineProtocol", setting: Setting, runs: Sequence[Measured]) -> Record:
    samples = [sample for run in runs for sample in run.samples]
    loops = mean_loops(samples) or float(setting.max_loops)  # an answer of one token has only its prompt's depth
    shape, seconds = engine.info.shape, sum(run.seconds for run in runs)
    records = shape.passes.of(setting.max_loops if engine.config.kv_layout == "copy" else loops)
    return {
        "mean_loops": loops,
        "kv_bytes_per_token": records * engine.info.record_bytes,
        "kv_saved": 1 - records / shape.records_per_token,
        "tokens": sum(len(sample.token_ids) for sample in samples),
        "decided_tokens": sum(len(sample.exit_depths[1:]) for sample in samples),
        "seconds": seconds,
        "tokens_per_second": sum(run.tokens for run in runs) / seconds if seconds else None,
        "truncated": sum(sample.is_cut for sample in samples),
        "errors": sum(sample.error is not None for sample in samples),
    }


def _changes(answers: Sequence[tuple[Any, Any]], reference: Sequence[tuple[Any, Any]]) -> Record:
    if not answers:
        return dict.fromkeys(("changed", "became_right", "became_wrong"))
    pairs = list(zip(answers, reference, strict=True))
    return {
        "changed": sum(now != before for now, before in pairs),
        "became_right": sum(now[1] is True and before[1] is False for now, before in pairs),
        "became_wrong": sum(now[1] is False and before[1] is True for now, before in pairs),
    }
