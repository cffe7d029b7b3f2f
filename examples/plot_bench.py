"""Draw loopserve beside vLLM or its floor, from the files of `loopserve bench --output`. Needs matplotlib.

Results of the vllm suite become bars for each workload:

loopserve bench --suite vllm --output vllm.json
python examples/plot_bench.py vllm.json --output vllm.png

Without those, the `short` workload becomes curves:

loopserve bench --workload short --output short.json
python examples/plot_bench.py short.json --output short.png
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FLOOR, EARLY, FULL = "the floor, with early exit", "loopserve, early exit", "loopserve, full depth"
CURVES = {  # the label of each column. Only files of earlier releases have the last four.
    "tokens_per_s": EARLY,
    "floor_tokens_per_s": FLOOR,
    "early_exit_tokens_per_s": EARLY,
    "full_depth_tokens_per_s": FULL,
    "stand_in_tokens_per_s": "stand-in, full depth",
    "transformers_tokens_per_s": "transformers: {setting}",
}
VLLM, VLLM_OPTION = "vLLM, defaults", "vLLM, best option"
COLOURS = {
    VLLM: "#f0b95c",
    VLLM_OPTION: "#c46a00",
    FULL: "#56a5e8",
    EARLY: "#0b5cad",
    f"{FULL}, int8 KV": "#6fcfb0",
    f"{EARLY}, int8 KV": "#00795a",
}


def read_bars(runs: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Tokens per second, by workload and label. A workload that vLLM did not finish with its defaults is left out."""
    bars: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    options: dict[tuple[str, int], str] = {}
    for row in (row for run in runs for row in run.get("vllm", []) if row["tokens_per_s"] is not None):
        workload, setting = (row["workload"], row["concurrency"]), row["setting"]
        if row["engine"] == "loopserve":
            label = f"loopserve, {setting}"
        elif setting == "defaults":
            label = VLLM
        else:
            label, options[workload] = VLLM_OPTION, f"\n({setting})".replace(" attention", "")
        bars[workload][label] = row["tokens_per_s"]
    return {"{}\nat {}".format(*key) + options.get(key, ""): rates for key, rates in bars.items() if VLLM in rates}


def draw_bars(bars: dict[str, dict[str, float]], title: str) -> Figure:
    """The workloads' rates are far apart, so a bar's height is relative to vLLM's defaults."""
    places = sum(len(rates) + 1 for rates in bars.values())
    figure = Figure(figsize=(min(max(0.3 * places, 8), 12), 5), dpi=110, layout="constrained")
    axes, left, centres, handles = figure.subplots(), 0, [], {}
    for rates in bars.values():
        for at, label in enumerate([label for label in COLOURS if label in rates], left):
            bar = axes.bar(at, rates[label] / rates[VLLM], width=0.92, color=COLOURS[label])
            axes.bar_label(bar, [f"{rates[label]:,.0f}"], rotation=90, padding=3, fontsize=8)
            handles[label] = bar.patches[0]
        centres.append(left + (len(rates) - 1) / 2)
        left += len(rates) + 1
    axes.axhline(1, color="0.45", linestyle=":", zorder=0.7)
    axes.set_xticks(centres, list(bars), fontsize=9)
    axes.set(ylabel="times vLLM with its defaults; labels are tokens/s", axisbelow=True)
    axes.margins(x=0.01, y=0.14)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    labels = [label for label in COLOURS if label in handles]
    figure.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def read_curves(runs: Sequence[dict[str, Any]]) -> dict[str, dict[int, float]]:
    """Tokens per second, by label and concurrency. Where two runs have the same point, the later one counts."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in (
        row for run in runs for suite in ("transformers", "stand-in", "throughput") for row in run.get(suite, [])
    ):
        if "concurrency" in row and row.get("workload", "short") == "short":
            for column, label in CURVES.items():
                if row.get(column) is not None:
                    curves[label.format_map(row)][row["concurrency"]] = row[column]
    return dict(curves)


def draw_curves(curves: dict[str, dict[int, float]], title: str) -> Figure:
    figure = Figure(figsize=(8, 5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, rates in curves.items():
        axes.plot(*zip(*sorted(rates.items()), strict=True), ":" if label == FLOOR else "o-", label=label)
    axes.set(xlabel="concurrent requests", ylabel="tokens/s", xticks=sorted(set().union(*curves.values())))
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def title_of(conditions: dict[str, Any]) -> str:
    title = "{device}: {model}, {dtype}, {weights} weights, {exits} exits".format_map(conditions)
    formats = {"kv_cache_dtype": "KV", "quantization": "weights"}  # older files have neither
    return title + "".join(f", int8 {part}" for name, part in formats.items() if conditions.get(name) == "int8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="such as short.png or short.svg")
    args = parser.parse_args(argv)

    runs = [json.loads(path.read_text(encoding="utf-8")) for path in args.files]
    titles = {title_of(run["conditions"]) for run in runs}
    if len(titles) > 1:
        parser.error(f"the runs cannot share a figure: {'; '.join(sorted(titles))}")
    if bars := read_bars(runs):
        draw_bars(bars, titles.pop()).savefig(args.output)
    elif curves := read_curves(runs):
        draw_curves(curves, titles.pop()).savefig(args.output)
    else:
        parser.error("the files hold no result of vLLM with its defaults, and none of the short workload")


if __name__ == "__main__":
    main()
