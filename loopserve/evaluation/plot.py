"""Draws a sweep's accuracy against its mean loops, with matplotlib."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from loopserve.errors import ConfigError
from loopserve.evaluation.workloads import Record
from loopserve.system.extras import missing_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".eps")
_MOST_PANELS = 12


def check_plot(path: Path, panels: int = 1) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--plot {path} must end in one of {', '.join(_SUFFIXES)}")
    if panels > _MOST_PANELS:
        raise ConfigError(f"--plot draws up to {_MOST_PANELS} tasks, and there are {panels}. Use --output instead")
    if find_spec("matplotlib") is None:
        raise ConfigError(missing_extra("--plot needs matplotlib", "plot"))


def draw(summaries: Sequence[Record], title: str) -> "Figure":
    """One panel for each task."""
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(summary.get("task") for summary in summaries))
    figure = Figure(figsize=(6.4, 3.9 * len(tasks)), dpi=120, layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(len(tasks), 1, place)
        _draw_panel(axes, [summary for summary in summaries if summary.get("task") == task])
        axes.set_title(title if task is None else f"{title} on {task}", loc="left", parse_math=False)
    return figure


def _draw_panel(axes: "Axes", summaries: Sequence[Record]) -> None:
    from matplotlib.ticker import MaxNLocator

    full = next(summary for summary in summaries if summary["full_depth"])
    scale = 100 if is_share(full) else 1
    fixed = [summary for summary in summaries if not summary["early_exit"]]
    curves: dict[str, list[Record]] = {}
    for summary in (summary for summary in summaries if summary["early_exit"]):
        cap = "" if summary["max_loops"] == full["max_loops"] else f", max_loops={summary['max_loops']}"
        curves.setdefault(f"{summary['exit_rule']}{cap}, by threshold", []).append(summary)
    for number, (label, points) in enumerate(curves.items()):
        ends = [summary for summary in fixed if summary["max_loops"] == points[0]["max_loops"]]
        _draw_curve(axes, points + ends, scale, label, "o-", f"C{number % 10}", 8 if number % 2 == 0 else -14)
    _draw_curve(axes, fixed, scale, "The same loops for every token", "s--", "gray", 0)
    name = full["metric"][:1].upper() + full["metric"][1:]
    axes.set_xlabel("Mean loops per token")
    axes.set_ylabel(f"{name} (%)" if scale == 100 else name, parse_math=False)
    values = [summary["value"] for summary in summaries if summary["value"] is not None]
    if scale == 1 and values and min(values) > 0 and max(values) > 10 * min(values):
        axes.set_yscale("log")
    axes.margins(0.06, 0.14)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=3))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False, fontsize="small")


def _draw_curve(
    axes: "Axes", points: Sequence[Record], scale: int, label: str, style: str, color: str, text_offset: int
) -> None:
    """The bars are the confidence intervals."""
    points = sorted((point for point in points if point["value"] is not None), key=lambda point: point["mean_loops"])
    loops, values = [point["mean_loops"] for point in points], [scale * point["value"] for point in points]
    axes.plot(loops, values, style, color=color, label=label, markersize=5)
    thresholds: dict[tuple[float, float], list[str]] = {}
    for point, place in zip(points, zip(loops, values, strict=True), strict=True):
        if point["interval"] and None not in point["interval"]:
            axes.vlines(place[0], *(scale * bound for bound in point["interval"]), color=color, alpha=0.5)
        if point["early_exit"]:
            thresholds.setdefault(place, []).append(f"{point['exit_threshold']:g}")
    for place, names in thresholds.items():
        text = ", ".join(names)
        axes.annotate(text, place, (0, text_offset), textcoords="offset points", ha="center", color=color, size="small")


def is_share(summary: Record) -> bool:
    """Whether its metric is an accuracy, and so is shown in percent."""
    return summary["accuracy"] is not None and summary["metric"] != "perplexity"
