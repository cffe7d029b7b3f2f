"""Draw the speed-up of speculation from a file of `loopserve bench --output`. Needs matplotlib.

loopserve bench --suite speculation --output speculation.json
python examples/plot_speculation.py speculation.json --output speculation.png
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def job_of(row: dict[str, Any]) -> str:
    return f"{row.get('workload', 'short')}\nat {row['concurrency']}"


def drafts_of(row: dict[str, Any]) -> str:
    share, exits = row["share_arranged"], ", early exits" * (row.get("exits") == "replayed")
    return "the model's own" if share is None else f"{share:.0%} right (synthetic){exits}"


def draw(rows: Sequence[dict[str, Any]], title: str) -> Figure:
    figure = Figure(figsize=(8, 4.2), dpi=110, layout="constrained")
    jobs, kinds = (list(dict.fromkeys(map(label, rows))) for label in (job_of, drafts_of))
    axes, width = figure.subplots(), 0.8 / len(kinds)
    axes.axhline(1, color="0.45", linestyle=":")
    for rank, kind in enumerate(kinds):
        bars = [row for row in rows if drafts_of(row) == kind]
        places = [jobs.index(job_of(row)) + (rank + 0.5) * width - 0.4 for row in bars]
        axes.bar(places, [row["speed_up"] for row in bars], width, label=kind)
    axes.set_xticks(range(len(jobs)), jobs)
    axes.set_ylabel("times plain decoding")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="drafts", frameon=False)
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
