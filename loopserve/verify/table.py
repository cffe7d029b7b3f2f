"""A report as lines of text."""

from collections.abc import Iterator, Sequence

from loopserve.verify.report import ArmResult, Report

_NAME_WIDTH = 16
_COLUMNS = (
    ("", "requests"),
    ("", "tokens"),
    ("differing", "tokens"),
    ("", "exits"),
    ("", "logprobs"),
    ("largest", "gap"),
    ("most", "running"),
    ("", "rows"),
    ("graph", "replays"),
    ("eager", "ticks"),
    ("prefix", "hits"),
    ("pre-", "empted"),
)
_WIDTHS = [max(6, *map(len, column)) for column in _COLUMNS]


def _line(name: str, cells: Sequence[object], verdict: str = "") -> str:
    aligned = (f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))
    return " ".join([f"{name:<{_NAME_WIDTH}}", *aligned, "", verdict]).rstrip()


def opening(report: Report) -> Iterator[str]:
    rule = f"to within {report.tolerance:g}" if report.tolerance else "bit for bit"
    yield f"Comparing {rule} with {report.cases} requests run alone, in {report.dtype} on {report.device}."
    yield ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in report.details.items())
    depths = ", ".join(f"{depth}: {tokens}" for depth, tokens in sorted(report.depths.items()))
    yield f"Tokens by loops under the gate, at threshold {report.exit_threshold:g}: {depths}"
    yield ""
    for name, cells in zip(("", "arm"), zip(*_COLUMNS, strict=True), strict=True):
        yield _line(name, cells)


def row(arm: ArmResult) -> str:
    found, work = arm.differences, arm.work
    gap = f"{found.largest_gap:.1e}" if found.largest_gap else 0
    cells = (arm.requests, found.compared, found.tokens, found.exits, found.logprobs, gap, arm.most_running)
    counters = sum(work.rows_per_depth), work.graph_replays, work.eager_ticks, work.prefix_hit_tokens, work.preemptions
    return _line(arm.name, cells + counters, "ok" if arm.passed else "FAILED")


def closing(report: Report) -> Iterator[str]:
    yield ""
    for name, reason in report.skipped.items():
        yield f"{name}: not run, because {reason}"
    for arm in report.arms:
        yield from (f"{arm.name}: {remark}" for remark in _remarks(arm))
    if report.passed:
        yield f"Passed: no differences in {len(report.arms)} of {len(report.arms) + len(report.skipped)} arms."
    elif report.arms:
        yield f"Failed: {sum(not arm.passed for arm in report.arms)} of {len(report.arms)} arms."
    else:
        yield "Failed: no arm was run."


def _remarks(arm: ArmResult) -> Iterator[str]:
    found = arm.differences
    yield from arm.faults
    if found.cases:
        first, *others = found.cases
        yield f"differences in {first}" + (f" and {len(others)} more" if others else "")
    if found.endings:
        yield f"samples with another text or finish reason: {found.endings}"
    if found.ties:
        yield f"samples that diverged at a tie within the tolerance, and were compared up to there: {found.ties}"
