"""The demo model's task: work through a sum from the left, as in `96+149-30=` -> `245-30=215`."""

import itertools
import random

MAX_ANSWER_TOKENS = 72  # the longest working has 64 characters, and EOS follows


def draw_working(rng: random.Random, max_numbers: int = 6) -> tuple[str, str]:
    """A prompt and its working. It has two or more numbers below 1000, whose running total is never negative."""
    terms: list[int] = []
    for digits in rng.choices((1, 2, 3), weights=(1, 2, 3), k=rng.randint(2, max_numbers)):
        number = rng.randrange(10**digits)
        terms.append(-number if number <= sum(terms) and rng.random() < 0.6 else number)
    signed = [f"{term:+}" for term in terms]
    first, *rest = (f"{total}{''.join(signed[done:])}" for done, total in enumerate(itertools.accumulate(terms), 1))
    return f"{first}=", "=".join(rest)


def evaluation_sums(count: int, seed: int = 0) -> list[tuple[str, str]]:
    rng = random.Random(f"accuracy {seed}")
    return [draw_working(rng) for _ in range(count)]
