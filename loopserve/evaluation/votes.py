"""What k of a prompt's n samples are worth. Each figure is the exact mean over all ways to choose the k."""

from collections.abc import Sequence
from math import comb

import numpy as np

_LARGEST_PART = 128  # the ways to choose more of 4,096 samples would not fit a float


def sample_counts(n: int) -> list[int]:
    """The values of k to report: powers of two, and n."""
    return [*(k for power in range(_LARGEST_PART.bit_length()) if (k := 2**power) < n), n]


def pass_at(k: int, right: int, n: int) -> float:
    """The chance that one of the k is right. This is the unbiased estimator of pass@k."""
    return 1 - comb(n - right, k) / comb(n, k)


def majority_at(k: int, groups: Sequence[Sequence[bool]], n: int) -> float:
    """The chance that the commonest answer among the k is right, if a tie is settled by lot.

    A group has the samples that give one answer, and says which of them were graded as right. The rest of the n have no
    answer. They count among the k, and do not vote.
    """
    sizes = list(map(len, groups))
    return sum(
        sum(group) / len(group) * _chance_to_win(k, len(group), sizes[:at] + sizes[at + 1 :], n)
        for at, group in enumerate(groups)
        if any(group)
    )


def _chance_to_win(k: int, size: int, others: Sequence[int], n: int) -> float:
    if k == n:
        return (size >= max(others, default=0)) / (1 + others.count(size))
    wins = 0.0
    for votes in range(1, min(size, k) + 1):
        rivals, rest = [other for other in others if other >= votes], k - votes
        # ways[tied, drawn] counts the choices of `drawn` other samples in which `tied` answers have as many votes as
        # this one, and none has more.
        ways = np.zeros((len(rivals) + 1, rest + 1))
        ways[0] = [float(comb(n - size - sum(rivals), drawn)) for drawn in range(rest + 1)]
        for rival in rivals:
            before, ways = ways, np.zeros_like(ways)
            for drawn in range(min(votes, rest) + 1):
                ties = int(drawn == votes)
                ways[ties:, drawn:] += float(comb(rival, drawn)) * before[: len(ways) - ties, : rest + 1 - drawn]
        wins += comb(size, votes) * float(ways[:, rest] @ (1 / np.arange(1, len(ways) + 1)))
    return wins / comb(n, k)
