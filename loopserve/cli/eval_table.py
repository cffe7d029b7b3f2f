"""Prints the summaries of a sweep, as a table for each task."""

from collections.abc import Sequence

from rich.filesize import decimal

from loopserve.cli.terminal import Terminal
from loopserve.evaluation.plot import is_share
from loopserve.evaluation.report import format_value
from loopserve.evaluation.workloads import Record


def show_tables(terminal: Terminal, summaries: Sequence[Record]) -> None:
    for task in dict.fromkeys(summary.get("task") for summary in summaries):
        header, *rows = _table([summary for summary in summaries if summary.get("task") == task])
        if task is not None:
            terminal.line(f"\n{task}", "bold")
        terminal.line(header, "bold")
        for row in rows:
            terminal.line(row)


def _table(summaries: Sequence[Record]) -> list[str]:
    rows = list(map(_cells, summaries))
    if any(summary.get("truncated_contexts") for summary in summaries):
        for row, summary in zip(rows, summaries, strict=True):
            row["Contexts cut"] = f"{summary['truncated_contexts']:,}"
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines]


def _cells(summary: Record) -> dict[str, str]:
    metric, speed, interval = summary["metric"], summary["tokens_per_second"], summary["interval"]
    cells = {
        "Setting": summary["setting"],
        metric.capitalize() if metric in ("accuracy", "perplexity") else metric: format_value(
            summary, summary["value"]
        ),
        "95% interval": "-".join(format_value(summary, bound) for bound in interval).replace("%-", "-")
        if interval
        else "-",
    }
    if summary["accuracy"] is not None and not is_share(summary):
        cells["Top-1"] = f"{summary['accuracy']:.1%}"
    cells |= {
        "Mean loops": f"{summary['mean_loops']:.2f}",
        "KV/token": decimal(round(summary["kv_bytes_per_token"])),
        "Tokens/s": "-" if speed is None else f"{speed:,.0f}",
    }
    if summary["changed"] is not None:
        gained, lost = summary["became_right"], summary["became_wrong"]
        moves = f" (+{gained:,} -{lost:,})" if gained or lost else ""
        cells |= {"Changed": f"{summary['changed']:,}{moves}", "Cut off": f"{summary['truncated']:,}"}
    return cells
