"""The built-in prompts."""

from collections.abc import Callable
from random import Random

from loopserve.ops.limits import MIN_SPAN
from loopserve.text import Tokenizer

SHORT = 24  # tokens; prompts up to this length are repeated to fill a batch
SHORT_PROMPTS = 9

# Decode attention splits a row at multiples of MIN_SPAN. One output crosses the first, and one starts past the second.
LONG = (70, MIN_SPAN - 4, 2 * MIN_SPAN + 19)

Draw = Callable[[Random], list[int]]
"""Makes one short prompt."""


def sums(tokenizer: Tokenizer) -> Draw:
    def draw(random: Random) -> list[int]:
        terms = [f"{random.choice('+-')}{random.randrange(1000)}" for _ in range(random.randint(1, 3))]
        return tokenizer.encode(f"{random.randrange(1000)}{''.join(terms)}=")

    return draw


def noise(vocab_size: int) -> Draw:
    return lambda random: random.choices(range(vocab_size), k=random.randint(3, SHORT))


def built_in(draw: Draw, random: Random, room: int) -> list[list[int]]:
    """Short prompts, then long ones, cut to `room` tokens. Some begin alike and part ways in mid-prompt."""
    short = [draw(random) for _ in range(SHORT_PROMPTS)]
    short[-1] = [*short[0][:-1], *short[-1]][:SHORT]
    long: list[list[int]] = []
    for length in LONG:
        tokens = long[-1][: len(long[-1]) * 2 // 3] if long else []
        while len(tokens) < length:
            tokens += draw(random)
        long.append(tokens[:length])
    return [tokens[:room] for tokens in short + long]
