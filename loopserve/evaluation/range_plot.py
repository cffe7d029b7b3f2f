"""The panels of a sweep over looped ranges: heat maps, and each range against the layers that it runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from loopserve.evaluation.summaries import best_ranges, is_share, loops_label, metric_label, plain_model
from loopserve.evaluation.workloads import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize

_MOST_LABELLED = 12  # columns or rows. With more, a cell has no room for its value.


def heat_maps(summaries: Sequence[Record]) -> dict[str, list[Record]]:
    """The ranges of each step and setting, by the title of their map."""
    maps: dict[str, list[Record]] = {}
    for summary in summaries:
        if summary["loop_layers"]:
            maps.setdefault(f"Step {summary['loop_step']:g}, {loops_label(summary)}", []).append(summary)
    return maps


def draw_heat_map(cells: Sequence[Record], summaries: Sequence[Record], axes: "Axes") -> None:
    """Blue is better than the plain model, and red worse. All maps of a task have one scale."""
    from matplotlib.patches import Rectangle

    spans = [summary["loop_layers"] for summary in summaries if summary["loop_layers"]]
    starts, lengths = sorted({first for first, _ in spans}), sorted({end - first for first, end in spans})
    values, best = np.full((len(lengths), len(starts)), np.nan), best_ranges(summaries)[:1]
    norm, plain, ceiling = _colour_scale(summaries), _plain_value(summaries), _ceiling(summaries)
    for cell in cells:
        first, end = cell["loop_layers"]
        column, row = starts.index(first), lengths.index(end - first)
        if cell["value"] is None:  # it failed, or is infinite
            axes.plot(column, row, "x", color="black")
            continue
        values[row, column] = value = _shown(cell)
        if max(values.shape) <= _MOST_LABELLED:
            colour = "white" if abs(norm(value) - 0.5) > 0.3 else "black"
            axes.text(
                column, row, f"{value:.3g}".replace("e+0", "e"), ha="center", va="center", color=colour, size="small"
            )
        if cell in best:
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, linewidth=2, clip_on=False))
    colours = "RdBu" if cells[0]["higher_is_better"] else "RdBu_r"
    image = axes.imshow(values, colours, norm, origin="lower", aspect="auto", interpolation="nearest")
    axes.set_facecolor("0.8")
    for axis, numbers in (axes.xaxis, starts), (axes.yaxis, lengths):
        apart = -(-len(numbers) // 16)
        axis.set_ticks(range(0, len(numbers), apart), map(str, numbers[::apart]))
    axes.set(xlabel="First layer of the loop", ylabel="Layers in the loop")
    is_cut = any(_shown(summary) > ceiling for summary in best_ranges(summaries))
    bar = axes.figure.colorbar(image, ax=axes, extend="max" if is_cut else "neither")
    bar.set_label(metric_label(cells[0]), parse_math=False)
    if plain is not None:
        ends = np.clip(bar.ax.get_ylim(), 0, 100) if is_share(cells[0]) else bar.ax.get_ylim()
        bar.ax.set_ylim(*ends)
        ticks = {end: f"{end:.4g}" for end in ends} | {plain: f"{plain:.4g}\nplain"}
        bar.set_ticks(list(ticks), labels=list(ticks.values()))


def draw_against_layers(maps: Mapping[str, Sequence[Record]], summaries: Sequence[Record], axes: "Axes") -> None:
    """A triangle at the top stands for a value beyond the scale."""
    plain, ceiling = plain_model(summaries), _ceiling(summaries)
    for number, (name, cells) in enumerate(maps.items()):
        points = [(cell["mean_layers"], _shown(cell)) for cell in cells if cell["value"] is not None]
        layers, values = np.reshape(points, (-1, 2)).T
        is_cut, scatter = values > ceiling, partial(axes.scatter, s=16, color=f"C{number % 10}", alpha=0.7)
        scatter(layers[~is_cut], values[~is_cut], label=name)
        scatter(layers[is_cut], np.full(is_cut.sum(), ceiling), marker="^")
    for best in best_ranges(summaries)[:1]:
        name, place = "{}:{}".format(*best["loop_layers"]), (best["mean_layers"], _shown(best))
        offset = (0, 6 if best["higher_is_better"] else -13)  # on the side that has no other point
        axes.annotate(name, place, offset, textcoords="offset points", ha="center", size="small")
    if plain is not None and plain["value"] is not None:
        axes.plot(plain["mean_layers"], _shown(plain), "s", color="black", label="The plain model")
        axes.axhline(_shown(plain), color="black", linestyle="--", linewidth=1)
        if plain["interval"] and None not in plain["interval"]:
            low, high = (min(bound * (100 if is_share(plain) else 1), ceiling) for bound in plain["interval"])
            axes.axhspan(low, high, color="black", alpha=0.07, label="The plain model's 95% interval")
    axes.margins(0.06, 0.1)
    axes.set_xlabel("Layers run per token")
    axes.set_ylabel(metric_label(summaries[0]), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False, fontsize="small")


def _shown(summary: Record) -> float:
    return float(summary["value"] * (100 if is_share(summary) else 1))


def _plain_value(summaries: Sequence[Record]) -> float | None:
    plain = plain_model(summaries)
    return None if plain is None or plain["value"] is None else _shown(plain)


def _ceiling(summaries: Sequence[Record]) -> float:
    """A few ranges ruin a model and would flatten the others, so a loss's scale ends at twice the plain model's."""
    plain = _plain_value(summaries)
    return np.inf if summaries[0]["higher_is_better"] or plain is None or plain <= 0 else 2 * plain


def _colour_scale(summaries: Sequence[Record]) -> "Normalize":
    """White is the plain model."""
    from matplotlib.colors import TwoSlopeNorm

    values = list(map(_shown, best_ranges(summaries))) or [0.0]
    centre = _plain_value(summaries)
    centre = float(np.median(values)) if centre is None else centre
    below, above = centre - min(values), min(max(values), _ceiling(summaries)) - centre
    # The shorter side is stretched at most fourfold, so that a small difference does not look like a large one.
    least = max(below, above) / 4 or 1.0
    return TwoSlopeNorm(centre, centre - max(below, least), centre + max(above, least))
