"""The demo model's accuracy and mean loops per token on freshly drawn sums, by exit threshold and at fixed depths."""

import argparse
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from sums import Grade, draw_sums, grade, print_grades, print_row

from loopserve import LLM


def plot(gated: Mapping[float, Grade], fixed: Sequence[Grade], count: int, path: Path) -> None:
    from matplotlib.figure import Figure  # the table needs no matplotlib

    figure = Figure(figsize=(6.4, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for label, grades, style, color in (
        ("The same loops for every token", fixed, "s--", "gray"),
        ("The gate decides, at this threshold", list(gated.values()), "o-", "tab:blue"),
    ):
        percents = [100 * each.accuracy for each in grades]
        axes.plot([each.mean_loops for each in grades], percents, style, color=color, label=label)
    for threshold, (accuracy, loops) in gated.items():
        axes.text(loops, 100 * accuracy + 4, str(threshold), ha="center", color="tab:blue")
    axes.set(xlabel="Mean loops per token", ylabel="Whole working right (%)", ylim=(-5, 115), xticks=[1, 2, 3, 4])
    axes.set_title(f"Accuracy on {count:,} sums", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", frameon=False, reverse=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="demo", help="demo, or a folder from train_demo.py")
    parser.add_argument("--sums", type=int, default=1000, help="sums to grade")
    parser.add_argument("--seed", type=int, default=0, help="of the sums")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the table, with matplotlib")
    args = parser.parse_args(argv)

    sums = draw_sums(args.sums, random.Random(f"accuracy {args.seed}"))
    with LLM(args.model, device=args.device, kv_cache_memory_bytes=2**28) as llm:
        gated = print_grades(llm, sums)
        fixed = [print_row(f"max_loops={cap}", grade(llm, sums, 1.0, cap)) for cap in range(1, llm.engine.num_loops)]
    if args.plot:
        plot(gated, [*fixed, gated[1.0]], args.sums, args.plot)


if __name__ == "__main__":
    main()
