"""Draw the `short` workload from the files of `loopserve bench --output`. Needs matplotlib.

loopserve bench --workload short --suite throughput --suite stand-in --suite transformers --output short.json
python examples/plot_bench.py short.json --output short.png
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FLOOR, EARLY, FULL, STAND_IN = (
    "the floor, with early exit",
    "loopserve, early exit",
    "loopserve, full depth",
    "stand-in for a mainstream engine, full depth",
)
STYLES: dict[str, dict[str, Any]] = {
    FLOOR: {"color": "0.45", "linestyle": ":"},
    EARLY: {"color": "#0b5cad", "marker": "o", "linewidth": 2.4},
    FULL: {"color": "#56a5e8", "marker": "o", "linewidth": 2.4},
    STAND_IN: {"color": "#e08a00", "marker": "s"},
}
TRANSFORMERS_STYLES: list[dict[str, Any]] = [{"color": "#b0508f", "marker": "v"}, {"color": "#00926b", "marker": "^"}]
ENGINE_COLUMNS = {"early_exit_tokens_per_s": EARLY, "full_depth_tokens_per_s": FULL}


def read_curves(runs: Sequence[dict[str, Any]]) -> dict[str, dict[int, float]]:
    """Tokens per second, by label and concurrency. Where two runs have the same point, the later one counts."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)

    def take(row: dict[str, Any], labels: dict[str, str]) -> None:
        for column, label in labels.items():
            if row[column] is not None:
                curves[label][row["concurrency"]] = row[column]

    for run in runs:
        for row in run.get("transformers", []):
            if "setting" in row:  # the others are not of `short`
                take(row, ENGINE_COLUMNS | {"transformers_tokens_per_s": f"transformers: {row['setting']}"})
        for row in run.get("stand-in", []):
            take(row, ENGINE_COLUMNS | {"stand_in_tokens_per_s": STAND_IN})
        for row in run.get("throughput", []):
            if row["workload"] == "short":
                take(row, {"tokens_per_s": EARLY, "floor_tokens_per_s": FLOOR})
    return dict(curves)


def draw(curves: dict[str, dict[int, float]], title: str) -> Figure:
    """The rates, and beside them each as a multiple of the engine's at full depth, which shows the small batches."""
    figure = Figure(figsize=(9, 5), dpi=110, layout="constrained")
    base = curves.get(FULL, {})
    panels = figure.subplots(1, 2 if base else 1, squeeze=False)[0]
    others = cycle(TRANSFORMERS_STYLES)
    styles = {label: STYLES.get(label) or next(others) for label in curves}
    for label in sorted(curves, key=lambda label: -max(curves[label].values())):
        points = sorted(curves[label].items())
        panels[0].plot(*zip(*points, strict=True), label=label, markersize=5, **styles[label])
        if ratios := [(at, rate / base[at]) for at, rate in points if at in base]:
            panels[1].plot(*zip(*ratios, strict=True), markersize=5, **styles[label])
    for axes, label in zip(panels, ("tokens/s", "times loopserve at full depth"), strict=False):
        axes.set(xlabel="concurrent requests", ylabel=label, xticks=sorted(set().union(*curves.values())))
        axes.set_ylim(bottom=0)
        axes.grid(axis="y", color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].yaxis.set_major_formatter("{x:,.0f}")
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="such as short.png or short.svg")
    args = parser.parse_args(argv)

    runs = [json.loads(path.read_text(encoding="utf-8")) for path in args.files]
    title = "{device}: {model}, {dtype}, {weights} weights, {exits} exits"
    titles = {title.format_map(run["conditions"]) for run in runs}
    if len(titles) > 1:
        parser.error(f"the runs cannot share a figure: {'; '.join(sorted(titles))}")
    if not (curves := read_curves(runs)):
        parser.error("the files hold no result of the short workload")
    draw(curves, titles.pop()).savefig(args.output)


if __name__ == "__main__":
    main()
