"""Draw the speed-up of speculation from a file of `loopserve bench --output`. Needs matplotlib.

loopserve bench --suite speculation --output speculation.json
python examples/plot_speculation.py speculation.json --output speculation.png
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure


def draw(rows: Sequence[dict[str, Any]], title: str) -> Figure:
    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes, concurrencies = figure.subplots(), sorted({row["concurrency"] for row in rows})
    axes.axhline(1, color="0.45", linestyle=":")
    for rank, concurrency in enumerate(concurrencies):
        points = sorted((row["share_arranged"], row["speed_up"]) for row in rows if row["concurrency"] == concurrency)
        colour = colormaps["viridis"](0.85 * rank / max(len(concurrencies) - 1, 1))
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, color=colour, label=str(concurrency))
    axes.set(
        xlabel="acceptance rate of drafts after two loops (synthetic)", ylabel="times plain decoding, at full depth"
    )
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="concurrent requests", frameon=False)
    figure.suptitle(title, fontsize=11)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="such as speculation.png")
    args = parser.parse_args(argv)
    run = json.loads(args.file.read_text(encoding="utf-8"))
    if not run.get("speculation"):
        parser.error("the file holds no result of the speculation suite")
    draw(run["speculation"], "{device}: {model}, {dtype}".format_map(run["conditions"])).savefig(args.output)


if __name__ == "__main__":
    main()
