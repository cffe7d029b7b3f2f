"""Prints the summaries of a sweep, as a table for each task."""

from collections.abc import Sequence

from rich.filesize import decimal

from loopserve.cli.terminal import Terminal
from loopserve.evaluation.summaries import by_task, compares_ranges, format_value, is_share, range_label
from loopserve.evaluation.workloads import Record


def show_tables(terminal: Terminal, summaries: Sequence[Record]) -> None:
    for task, of_task in by_task(summaries).items():
        header, *rows = _table(of_task)
        if task is not None:
            terminal.line(f"\n{task}", "bold")
        terminal.line(header, "bold")
        for row in rows:
            terminal.line(row)


def _table(summaries: Sequence[Record]) -> list[str]:
    has_ranges = compares_ranges(summaries)
    rows = [_cells(summary, has_ranges) for summary in summaries]
    if any(summary.get("truncated_contexts") for summary in summaries):
        for row, summary in zip(rows, summaries, strict=True):
            row["Contexts cut"] = f"{summary['truncated_contexts']:,}"
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines]


def _cells(summary: Record, has_ranges: bool) -> dict[str, str]:
    """Among ranges, the cost is in layers and the reference is the plain model."""
    metric, speed, interval = summary["metric"], summary["tokens_per_second"], summary["interval"]
    cells = {
        "Setting": range_label(summary) if has_ranges else summary["setting"],
        metric.capitalize() if metric in ("accuracy", "perplexity") else metric: format_value(
            summary, summary["value"]
        ),
        "95% interval": "-".join(format_value(summary, bound) for bound in interval).replace("%-", "-")
        if interval
        else "-",
    }
    if summary["accuracy"] is not None and not is_share(summary):
        cells["Top-1"] = f"{summary['accuracy']:.1%}"
    if "k" in summary:
        unit = "layers" if has_ranges else "loops"
        cells["Majority"], cells["Pass@n"] = f"{summary['majority_at_n']:.1%}", f"{summary['pass_at_n']:.1%}"
        cells[f"{unit.capitalize()}/prompt"] = f"{summary[f'{unit}_at_n']:,.0f}"
    cells["Mean loops"] = f"{summary['mean_loops']:.2f}"
    if has_ranges:
        cells["Layers/token"] = f"{summary['mean_layers']:.1f}"
    cells |= {
        "KV/token": decimal(round(summary["kv_bytes_per_token"])),
        "Tokens/s": "-" if speed is None else f"{speed:,.0f}",
    }
    if summary["changed"] is None:
        return cells
    if has_ranges:
        gained, lost = summary["gained_on_plain"], summary["lost_to_plain"]
        cells["Against plain"] = "-" if gained is None else f"+{gained:,} -{lost:,}"
    else:
        gained, lost = summary["became_right"], summary["became_wrong"]
        cells["Changed"] = f"{summary['changed']:,}" + (f" (+{gained:,} -{lost:,})" if gained or lost else "")
    return cells | {"Cut off": f"{summary['truncated']:,}"}
