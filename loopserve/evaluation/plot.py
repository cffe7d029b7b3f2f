"""Draws a sweep with matplotlib: its metric against loops or over the ranges, and what more samples give."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from loopserve.errors import ConfigError
from loopserve.evaluation.range_plot import draw_against_layers, draw_heat_map, heat_maps
from loopserve.evaluation.summaries import (
    best_ranges,
    by_task,
    compares_ranges,
    is_share,
    metric_label,
    plain_model,
    range_label,
)
from loopserve.evaluation.workloads import Record
from loopserve.system.extras import missing_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".eps")
_MOST_PANELS = 12
_MOST_RANGE_CURVES = 7


def check_plot(path: Path, panels: int = 1) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--plot {path} must end in one of {', '.join(_SUFFIXES)}")
    if panels > _MOST_PANELS:
        raise ConfigError(f"--plot draws up to {_MOST_PANELS} tasks, and there are {panels}. Use --output instead")
    if find_spec("matplotlib") is None:
        raise ConfigError(missing_extra("--plot needs matplotlib", "plot"))


def draw(summaries: Sequence[Record], title: str) -> "Figure":
    from matplotlib.figure import Figure

    panels = [
        (title if task is None else f"{title} on {task}", *panel)
        for task, of_task in by_task(summaries).items()
        for panel in _panels(of_task)
    ]
    columns = 2 if compares_ranges(summaries) else 1
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6.4 * columns, (3.9 if columns == 1 else 4.8) * rows), dpi=120, layout="constrained")
    for place, (heading, detail, draw_panel) in enumerate(panels, 1):
        draw_panel(axes := figure.add_subplot(rows, columns, place))
        axes.set_title(f"{heading}\n{detail}" if detail else heading, loc="left", parse_math=False)
    return figure


def _panels(summaries: Sequence[Record]) -> Iterator[tuple[str, Callable[["Axes"], None]]]:
    """Those of one task, each with the second line of its title."""
    if has_ranges := compares_ranges(summaries):
        maps = heat_maps(summaries)
        yield from ((name, partial(draw_heat_map, cells, summaries)) for name, cells in maps.items())
        yield "Each range against its cost", partial(draw_against_layers, maps, summaries)
    else:
        yield "", partial(_draw_against_loops, summaries)
    if "k" not in summaries[0]:
        return
    curves, unit, detail = {summary["setting"]: summary for summary in summaries}, "loops", ""
    if has_ranges:
        ranked, unit = best_ranges(summaries), "layers"
        curves = {range_label(each): each for each in (plain_model(summaries), *ranked[:_MOST_RANGE_CURVES]) if each}
        detail = f", for the {_MOST_RANGE_CURVES} most accurate ranges" if ranked[_MOST_RANGE_CURVES:] else ""
    for field, name in ("majority_at_k", "Majority vote of k samples"), ("pass_at_k", "pass@k"):
        yield name + detail, partial(_draw_against_samples, curves, field, unit)


def _draw_against_samples(curves: dict[str, Record], field: str, unit: str, axes: "Axes") -> None:
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    for label, summary in curves.items():
        style = "o-" if summary["early_exit"] or summary["loop_layers"] else "s--"
        axes.plot(summary[f"{unit}_at_k"], [100 * share for share in summary[field]], style, label=label, markersize=4)
    counts = ", ".join(map(str, next(iter(curves.values()))["k"]))
    axes.set_xlabel(f"{unit.capitalize()} run per prompt, for k = {counts}")
    axes.set_ylabel("Prompts solved (%)")
    axes.set_xscale("log")
    top = max(1.0, *(100 * share for summary in curves.values() for share in summary[field]))
    axes.set_ylim(-0.05 * top, 1.05 * top)
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:,.10g}"),
        minor_formatter=NullFormatter(),
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, frameon=False, fontsize="small")


def _draw_against_loops(summaries: Sequence[Record], axes: "Axes") -> None:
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
    axes.set_xlabel("Mean loops per token")
    axes.set_ylabel(metric_label(full), parse_math=False)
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
