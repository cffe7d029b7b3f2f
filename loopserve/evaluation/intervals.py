"""95% confidence intervals. Samples of one prompt, or tokens of one text, are not taken to be independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(right: Sequence[float], totals: Sequence[int]) -> Interval:
    """For `right[i]` of `totals[i]` in each group. With one trial a group, this is the plain Wilson interval.

    Otherwise the number of trials is lowered to the effective one, which the spread between the groups gives.
    """
    share, variance = _ratio(right, totals)
    trials: float = len(totals)
    if variance > 0:
        trials = min(max(share * (1 - share) / variance, trials), sum(totals))
    centre = share + _Z**2 / (2 * trials)
    half = _Z * math.sqrt(share * (1 - share) / trials + _Z**2 / (4 * trials**2))
    low, high = ((centre + sign * half) / (1 + _Z**2 / trials) for sign in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def normal_interval(sums: Sequence[float], totals: Sequence[int]) -> Interval | None:
    """For the mean over all groups, of which group `i` has `totals[i]` values. None for a single group."""
    if len(totals) < 2:
        return None
    mean, variance = _ratio(sums, totals)
    half = _Z * math.sqrt(variance * len(totals) / (len(totals) - 1))
    return mean - half, mean + half


def _ratio(sums: Sequence[float], totals: Sequence[int]) -> tuple[float, float]:
    """The pooled mean, and its variance if groups are drawn independently."""
    mean = sum(sums) / sum(totals)
    return mean, sum((part - mean * total) ** 2 for part, total in zip(sums, totals, strict=True)) / sum(totals) ** 2
