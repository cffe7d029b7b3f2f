"""Reads the summaries of a sweep, for its table and its plot. Those of earlier releases lack some fields."""

from collections.abc import Sequence

from loopserve.batch.messages import count
from loopserve.evaluation.ranges import PLAIN, Loops
from loopserve.evaluation.workloads import Record


def by_task(summaries: Sequence[Record]) -> dict[str | None, list[Record]]:
    tasks: dict[str | None, list[Record]] = {}
    for summary in summaries:
        tasks.setdefault(summary.get("task"), []).append(summary)
    return tasks


def is_share(summary: Record) -> bool:
    """Whether its metric is an accuracy, and so is shown in percent."""
    return summary["accuracy"] is not None and summary["metric"] != "perplexity"


def format_value(summary: Record, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if is_share(summary) else f"{value:,.3f}" if abs(value) < 1e6 else f"{value:.3e}"


def metric_label(summary: Record) -> str:
    name: str = summary["metric"][:1].upper() + summary["metric"][1:]
    return f"{name} (%)" if is_share(summary) else name


def compares_ranges(summaries: Sequence[Record]) -> bool:
    return len(set(map(Loops.of, summaries))) > 1


def loops_label(summary: Record) -> str:
    """Its `setting`, with the number of loops in place of "full depth", which may differ between ranges."""
    loops = count(summary["max_loops"], "loop")
    if not summary["early_exit"]:
        return loops
    return f"{summary['exit_rule']} {summary['exit_threshold']:g}, max {loops}"


def range_label(summary: Record) -> str:
    """Its name among other ranges."""
    loops = Loops.of(summary)
    return loops.label() if loops == PLAIN else f"{loops.label()}, {loops_label(summary)}"


def plain_model(summaries: Sequence[Record]) -> Record | None:
    return next((summary for summary in summaries if Loops.of(summary) == PLAIN), None)


def best_ranges(summaries: Sequence[Record]) -> list[Record]:
    """Those with a range and a value, the best first. Of equal ones, that which runs fewer layers comes first."""
    ranged = (summary for summary in summaries if summary.get("loop_layers") and summary["value"] is not None)
    return sorted(
        ranged, key=lambda each: (-each["value"] if each["higher_is_better"] else each["value"], each["mean_layers"])
    )
