"""Grades workloads under each setting of a plan, and compares each with full depth and with the plain model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopserve.batch.result_formats import finite
from loopserve.errors import InputError
from loopserve.evaluation.ranges import PLAIN
from loopserve.evaluation.results import Key, Result
from loopserve.evaluation.runner import JournalledRunner, Measured
from loopserve.evaluation.samples import Query, Sample, digest, mean_loops
from loopserve.evaluation.settings import Plan, Setting
from loopserve.evaluation.workloads import Record, Workload
from loopserve.planning.shapes import ModelShape

if TYPE_CHECKING:
    from loopserve.engine import Engine

Answers = Sequence[Sequence[Any]]


def sweep(
    engine: "Engine",
    workloads: Sequence[Workload],
    plan: Plan,
    runner: JournalledRunner,
    finished: Mapping[Key, Result],
) -> Iterator[tuple[Key, Result, list[Record]]]:
    """Each setting that is not `finished`, with its result and its samples. The caller adds it to `finished`.

    The engine changes its loops once for each range. There, full depth runs first, as the others' reference.
    """
    current = plan.first
    for loops, settings in plan.settings.items():
        full = plan.full_depth(loops)
        for workload in workloads:
            for setting in sorted(settings, key=lambda setting: setting != full):
                if (key := Key(workload.task, loops, setting)) in finished:
                    runner.skip(finished[key].queries)
                    continue
                runner.check_interrupt()
                if loops != current:
                    engine.change_loops(loops.fields(), None if loops == PLAIN else plan.loop_limit)
                    current = loops
                yield key, *_grade(engine, workload, key, runner, finished, len(plan.settings) > 1)


def _grade(
    engine: "Engine",
    workload: Workload,
    key: Key,
    runner: JournalledRunner,
    finished: Mapping[Key, Result],
    names_range: bool,
) -> tuple[Result, list[Record]]:
    task, loops, setting = key
    full, label = Setting(engine.num_loops), setting.label(engine.num_loops)
    title = " ".join(filter(None, (task, loops.label() if names_range else "", label)))
    earlier = next((result.prompts for other, result in finished.items() if other.task == task), None)
    runs: list[Measured] = []
    prompts: list[str] = []

    def run(queries: Sequence[Query]) -> list[list[Sample]]:
        prompts.append(digest([query.prompt for query in queries]))
        if earlier not in (None, prompts[0]):  # as they do if a task's examples have changed
            raise InputError(f"cannot go on: the prompts of {title} have changed. Leave out --resume and --extend")
        return runner(queries, loops, title, runs)

    grade = workload.grade(setting, run)
    answers = [[digest(record["extracted"]), record["correct"]] for record in grade.records if "correct" in record]
    reference = answers if setting == full else finished[Key(task, loops, full)].answers
    plain = finished.get(Key(task, PLAIN, Setting(1))) if loops != PLAIN else None
    head = ({"task": task} if task else {}) | {"setting": label} | setting.fields(engine.info) | loops.fields()
    scores = {
        "full_depth": setting == full,
        "early_exit": setting.exit_rule is not None,
        "accuracy": grade.accuracy,
        "metric": grade.metric,
        "value": grade.value,
        "higher_is_better": grade.higher_is_better,
        "interval": grade.interval and list(grade.interval),
        "samples": len(grade.records),
    }
    summary = head | scores | _costs(engine, setting, runs) | {"truncated_contexts": grade.truncated_contexts}
    summary |= dict(zip(("changed", "became_right", "became_wrong"), _changes(answers, reference), strict=True))
    _, summary["gained_on_plain"], summary["lost_to_plain"] = _changes(answers, plain.answers if plain else ())
    summary |= grade.extra
    if "k" in grade.extra:
        summary |= _sampling_costs(engine.info.shape, runs, grade.extra["k"])
    records = [head | record for record in grade.records]
    for record, answer, before in zip(records, answers, reference, strict=False):
        record["changed"] = answer != before
    error = next((sample.error for run in runs for sample in run.samples if sample.error), None)
    kept = answers if setting == full else []
    return Result(finite(summary), kept, next(iter(prompts), ""), len(runs), error), finite(records)


def _layers(shape: ModelShape, loops: float, tokens: float = 1) -> float:
    """The layers that this many tokens run through, in this many loops together."""
    return tokens * shape.outer_layers + loops * (shape.num_layers + shape.mamba.layers)


def _costs(engine: "Engine", setting: Setting, runs: Sequence[Measured]) -> Record:
    samples = [sample for run in runs for sample in run.samples]
    loops = mean_loops(samples) or float(setting.max_loops)  # an answer of one token has only its prompt's depth
    shape, seconds = engine.info.shape, sum(run.seconds for run in runs)
    records = shape.passes.of(setting.max_loops if engine.config.kv_layout == "copy" else loops)
    return {
        "mean_loops": loops,
        "mean_layers": _layers(shape, loops),
        "kv_bytes_per_token": records * engine.info.record_bytes,
        "kv_saved": 1 - records / shape.records_per_token,
        "tokens": sum(len(sample.token_ids) for sample in samples),
        "decided_tokens": sum(len(sample.exit_depths[1:]) for sample in samples),
        "seconds": seconds,
        "tokens_per_second": sum(run.tokens for run in runs) / seconds if seconds else None,
        "truncated": sum(sample.is_cut for sample in samples),
        "errors": sum(sample.error is not None for sample in samples),
    }


def _sampling_costs(shape: ModelShape, runs: Sequence[Measured], counts: Sequence[int]) -> Record:
    """What the generated tokens of a prompt cost on average: those of all its samples, and those of k."""
    loops = [sum(sum(sample.exit_depths) for sample in run.samples) for run in runs]
    tokens = [sum(len(sample.exit_depths) for sample in run.samples) for run in runs]
    layers = [_layers(shape, *totals) for totals in zip(loops, tokens, strict=True)]
    costs: Record = {}
    for unit, totals in ("loops", loops), ("layers", layers):
        of_one = sum(total / len(run.samples) for total, run in zip(totals, runs, strict=True)) / len(runs)
        costs |= {f"{unit}_at_n": sum(totals) / len(runs), f"{unit}_at_k": [k * of_one for k in counts]}
    return costs


def _changes(answers: Answers, reference: Answers) -> tuple[int | None, int | None, int | None]:
    """How many answers changed, became right and became wrong."""
    if not (answers and reference):
        return None, None, None
    pairs = list(zip(answers, reference, strict=True))
    return (
        sum(now != before for now, before in pairs),
        sum(now[1] is True and before[1] is False for now, before in pairs),
        sum(now[1] is False and before[1] is True for now, before in pairs),
    )
