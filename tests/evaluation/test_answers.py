"""Finding and comparing answers, confidence intervals, and the settings of a sweep."""

import random
import re
from types import SimpleNamespace

import pytest

from loopserve.errors import InvalidRequestError
from loopserve.evaluation.answers import Matcher, last_number
from loopserve.evaluation.intervals import normal_interval, wilson_interval
from loopserve.evaluation.settings import Setting, plan_sweep


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("245-30=215", "215"),
        ("245-30", "30"),
        ("(3)-4", "4"),
        ("x = -7", "-7"),
        ("5-9=\u22124", "-4"),
        ("She owes -$1,250.50.", "-1250.5"),
        ("It costs $1,234,567.", "1234567"),
        (r"\boxed{12{,}000}", "12000"),
        ("1,2,3", "3"),
        ("12,3456", "3456"),
        ("about .50", "0.5"),
        ("so...5", "5"),
        ("18.00 dollars", "18"),
        ("-0.0", "0"),
        ("007", "7"),
        ("\uff14\uff16\uff0e\uff15 m\u00b2", "46.5"),
        ("1.5e3", "1500"),
        ("123456789012345678901234567890123", "123456789012345678901234567890123"),
        ("3 + 9\n#### 12\n\nQuestion: 5 pears\n#### 6", "12"),
        ("#### -1,200.", "-1200"),
        ("#### 1. Add them\nThat makes 9", "9"),
        ("no idea", None),
    ],
)
def test_the_last_number(text, number):
    assert last_number(text) == number


@pytest.mark.parametrize("answer", ["1200", " 1,200.0", "$1,200", "+1200", "1 200", "1'200", "1.2E+03", "a\n#### 1200"])
def test_an_expected_number_may_be_spelt_as_people_do(answer):
    assert Matcher("number").expected(answer) == "1200"


@pytest.mark.parametrize("answer", ["1,5", "1.234,5", "(12)", "3/4", "Paris"])
def test_an_answer_that_could_be_misread_is_refused(answer):
    with pytest.raises(InvalidRequestError, match="--match exact"):
        Matcher("number").expected(answer)


def test_exact_comparison_forgives_only_outer_spaces_and_unicode_form():
    exact = Matcher("exact")
    assert exact.extract(" cafe\u0301\n") == exact.expected("caf\u00e9")
    assert exact.extract("Café") != exact.expected("café")
    assert exact.extract("12.0") != exact.expected("12")


def test_a_pattern_takes_the_group_of_its_last_match():
    choice = Matcher("pattern", re.compile(r"\(([A-D])\)|Answer: (\S+)"))
    assert choice.extract("Not (A), but (C).") == choice.expected("C") == choice.expected("It is (C)")
    assert choice.extract("Answer: 1,000") == choice.expected("1000")
    assert choice.extract("C") is None
    assert Matcher("pattern", re.compile(r"\d*")).extract("a 12 b") == "12"


@pytest.mark.parametrize(
    ("right", "total", "bounds"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))]
)
def test_the_wilson_interval_has_its_textbook_values(right, total, bounds):
    assert wilson_interval([1] * right + [0] * (total - right), [1] * total) == pytest.approx(bounds, abs=1e-4)


def test_samples_that_always_agree_do_not_narrow_the_interval():
    right = [1] * 7 + [0] * 13
    assert wilson_interval([8 * each for each in right], [8] * 20) == pytest.approx(wilson_interval(right, [1] * 20))


def test_intervals_cover_the_truth_when_prompts_differ_in_difficulty():
    rng, covered = random.Random(0), [0, 0]
    for _ in range(400):
        chances = [rng.betavariate(0.6, 0.4) for _ in range(40)]
        right = [sum(rng.random() < chance for _ in range(8)) for chance in chances]
        for at, interval in enumerate((wilson_interval, normal_interval)):
            low, high = interval(right, [8] * 40)
            covered[at] += low <= 0.6 <= high
    assert all(0.92 <= count / 400 <= 0.98 for count in covered)


def info(loops, rule, rules=("state_change", "entropy", "confidence", "kl")):
    return SimpleNamespace(shape=SimpleNamespace(num_loops=loops), exit_rule=rule, exit_rules=rules)


def test_a_threshold_that_turns_the_rule_off_is_the_fixed_depth():
    huginn = info(32, "state_change")
    assert plan_sweep(huginn, {}, [0, 1], []) == [Setting(32), Setting(32, "state_change", 1)]
    assert plan_sweep(huginn, {}, [0], [8, 8]) == [Setting(8), Setting(32)]
    assert Setting(8).fields(huginn) == {"exit_rule": "state_change", "exit_threshold": 0, "max_loops": 8}


def test_a_model_without_a_rule_sweeps_depths_and_names_the_rules_it_could_use():
    assert plan_sweep(info(2, "none"), {}, [], []) == [Setting(1), Setting(2)]
    assert plan_sweep(info(1, "none", ()), {}, [], []) == [Setting(1)]
    with pytest.raises(InvalidRequestError, match="--exit-rule: state_change, entropy"):
        plan_sweep(info(2, "none"), {}, [0.5], [])
