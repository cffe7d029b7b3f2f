"""The demo model's accuracy and mean loops per token on freshly drawn sums, by exit threshold and at fixed depths."""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from sums import Grade, draw_sums, grade, print_grades, print_row

from loopserve import LLM
from loopserve.evaluation.plot import draw


def point(result: Grade, max_loops: int, threshold: float, num_loops: int) -> dict[str, object]:
    """As `loopserve eval --output` would write it."""
    setting = {"exit_rule": "gate", "exit_threshold": threshold, "max_loops": max_loops, "early_exit": threshold < 1}
    score = {"metric": "accuracy", "value": result.accuracy, "interval": None, **result._asdict()}
    return {**setting, **score, "full_depth": (threshold, max_loops) == (1, num_loops)}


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
        loops = llm.engine.num_loops
        points = [point(result, loops, threshold, loops) for threshold, result in print_grades(llm, sums).items()]
        for cap in range(1, loops):
            points.append(point(print_row(f"max_loops={cap}", grade(llm, sums, 1.0, cap)), cap, 1.0, loops))
    if args.plot:
        draw(points, f"{Path(args.model).name} on {args.sums:,} sums").savefig(args.plot)


if __name__ == "__main__":
    main()
