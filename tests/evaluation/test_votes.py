"""Majority vote and pass@k, against a count over every choice of samples."""

import random
import re
from collections import Counter
from itertools import combinations
from statistics import fmean

import pytest

from loopserve.evaluation.answers import Matcher
from loopserve.evaluation.votes import majority_at, pass_at, sample_counts


def vote(answers, right):
    counts = Counter(answer for answer in answers if answer is not None)
    winners = [answer for answer, count in counts.items() if count == max(counts.values())]
    return fmean(answer in right for answer in winners) if winners else 0


def test_both_estimators_are_the_mean_over_all_choices_of_k_samples():
    rng = random.Random(0)
    for _ in range(40):
        answers, right = rng.choices([None, *"abcd"], k=rng.randint(1, 8)), rng.choice(["a", "ab"])
        groups = [[answer in right] * count for answer, count in Counter(filter(None, answers)).items()]
        n, hits = len(answers), sum(map(sum, groups))
        for k in range(1, n + 1):
            choices = list(combinations(answers, k))
            assert majority_at(k, groups, n) == pytest.approx(fmean(vote(choice, right) for choice in choices))
            assert pass_at(k, hits, n) == pytest.approx(fmean(not set(right).isdisjoint(each) for each in choices))


def test_the_most_samples_that_a_request_takes_do_not_overflow():
    assert sample_counts(6) == [1, 2, 4, 6] and sample_counts(4096)[-2:] == [128, 4096]
    assert majority_at(128, [[True] * 2048, [False] * 2048], 4096) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("matcher", "references", "replies", "groups"),
    [
        (
            Matcher("auto"),
            ["7", "0.5"],
            ["It is 1/2.", "1,200", "0.50", "No idea", r"\boxed{\frac{2}{4}}", None, "$1200.00", "7"],
            [[0, 2, 4], [1, 6], [7]],
        ),
        (Matcher("auto"), ["7", "x+1"], [r"\boxed{1+x}", r"\boxed{x+1}", r"\boxed{x}"], [[0, 1], [2]]),
        (Matcher("auto"), ["Rome", "Oslo"], ["Rome", "The answer is **Rome**.", "rome", " "], [[0, 1], [2]]),
        (Matcher("exact"), ["12", "13"], ["12", " 12\n", "12.0"], [[0, 1], [2]]),
        (Matcher("pattern", re.compile(r"<(.*)>")), ["3", "4"], ["<3>", "a <3.0>", "<b>", "3"], [[0, 1], [2]]),
    ],
)
def test_answers_vote_together_if_the_grader_finds_them_equal_whichever_is_right(matcher, references, replies, groups):
    assert [matcher.equal_answers(replies, [reference]) for reference in references] == [groups, groups]
