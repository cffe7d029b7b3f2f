"""Measure the demo's range: how often it reaches the right total, for sums of several kinds.

python examples/demo_range.py
"""

import random
from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice

from loopserve import LLM, SamplingParams

SUMS_OF_EACH_KIND = 500
BANDS = [(0, 999), (1000, 2499), (2500, 3999), (4000, 4999), (5000, 5994)]

Terms = list[int]


def any_terms(rng: random.Random, least_terms: int = 2, most_terms: int = 6) -> Terms:
    """Large numbers and long runs of additions are more common than in training, so that every total occurs."""
    least, minus_share = rng.choice((0, rng.randrange(1000))), rng.choice((0, 0.5))
    first, *rest = (rng.randrange(least, 1000) for _ in range(rng.randint(least_terms, most_terms)))
    return [first, *(-number if rng.random() < minus_share else number for number in rest)]


def within(low: int, high: int, draw: Callable[[random.Random], Terms] = any_terms) -> Iterator[Terms]:
    """Sums whose running total is never negative, and at its highest lies from `low` to `high`."""
    rng = random.Random(0)
    while True:
        totals = list(accumulate(terms := draw(rng)))
        if min(totals) >= 0 and low <= max(totals) <= high:
            yield terms


def kinds() -> dict[str, Iterator[Terms]]:
    rng = random.Random(0)
    return {f"Highest total from {low} to {high}": within(low, high) for low, high in BANDS} | {
        "One number repeated, up to 3999": within(0, 3999, lambda rng: [rng.randrange(1000)] * rng.randint(2, 6)),
        "Whole hundreds, up to 3999": within(0, 3999, lambda rng: [int(term / 100) * 100 for term in any_terms(rng)]),
        "Seven numbers, up to 3999": within(0, 3999, lambda rng: any_terms(rng, 7, 7)),
        "A number of four digits": ([rng.randrange(1000, 1500), rng.randrange(1000)] for _ in count()),
        "A negative total": (terms for terms in (any_terms(rng) for _ in count()) if sum(terms) < 0),
    }


def share_right(llm: LLM, sums: list[Terms], params: SamplingParams) -> float:
    prompts = ["".join(f"{term:+}" for term in terms).removeprefix("+") + "=" for terms in sums]
    totals = [output.outputs[0].text.split("=")[-1] for output in llm.generate(prompts, params, use_tqdm=False)]
    return sum(total == str(sum(terms)) for total, terms in zip(totals, sums, strict=True)) / len(sums)


def main() -> None:
    settings = [SamplingParams(temperature=0, max_tokens=100, exit_threshold=threshold) for threshold in (0.5, 1)]
    print("| Sums | Threshold 0.5 | Full depth |\n|---|---:|---:|")
    with LLM("demo") as llm:
        for name, drawn in kinds().items():
            sums = list(islice(drawn, SUMS_OF_EACH_KIND))
            print(f"| {name} |", *(f"{share_right(llm, sums, params):.1%} |" for params in settings), flush=True)


if __name__ == "__main__":
    main()
