"""Finding and comparing answers, confidence intervals, and the settings of a sweep."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from loopserve.errors import InvalidRequestError
from loopserve.evaluation import math_grader
from loopserve.evaluation.answers import Matcher
from loopserve.evaluation.intervals import normal_interval, wilson_interval
from loopserve.evaluation.settings import Setting, plan_sweep

AUTO = Matcher("auto")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("245-30=215", "215"),
        ("x = -7", "-7"),
        ("5-9=\u22124", "-4"),
        ("She owes -$1,250.50.", "-1250.5"),
        ("It costs $1,234,567.", "1234567"),
        ("The answer is $18 and she had $20", "18"),
        (r"That is \$40 each", "40"),
        (r"\boxed{12{,}000}", "12000"),
        (r"So $\boxed{41}$. Wait, no. It is $\boxed{42}$, after 2 steps.", "42"),
        ("about .50", "0.5"),
        ("so...5", "5"),
        ("18.00 dollars", "18"),
        ("007", "7"),
        ("\uff14\uff16\uff0e\uff15 m\u00b2", "46.5"),
        ("1.5e3", "1500"),
        ("It rose by 12.5%.", "12.5%"),
        ("123456789012345678901234567890123", "123456789012345678901234567890123"),
        ("3 + 9 = $<<3+9=12>>12\n#### 12\n\nThen 5 pears\n#### 6", "12"),
        ("#### -1,200.", "-1200"),
        ("#### 1. Add them\nThat makes 9", "9"),
        ("The answer is **72** (8 * 9), not 7.", "72"),
        ("The answer is 12.\n- 3 are red", "12"),
        ("To answer this, take 5 and 3, which makes 8.", "8"),
        ("Answer: She has 5 and buys 3, so 8 in all.", "8"),
        ("Step 1 is done. <answer>18</answer>", "18"),
        ('{"result":18}', "18"),
        ("He pays $192 for 16 glasses.", "192"),
        ("$190.00 - $10.00 = $180.00\n\nSo, he makes $180 if he sells 20 candles.", "180"),
        ("4600 - 2800 = 1800 miles.\nTherefore, he is 1800 miles away at the end of those 4 hours.", "1800"),
        ("4 * 2 = 8 apples.\nSo the 3 children leave 2 of them.", "2"),
        ("4 * 2 = 8 apples.\nSo 8 apples remain. He eats one, which leaves 7.", "7"),
        ("600 / 30 = $20/year\nSo, she gets $20/year after 30 years.", "20"),
        ("There are 92 - 35 = 57 seats left after the 2nd stop.", "57"),
        ("Adding 3 to 4 results in 7 apples.", "7"),
        ("It costs $1.5 million.", "1500000"),
        ("It is negative 3", "-3"),
        ("The answer is not 5, it is 6", "6"),
        ("The answer is found by adding 3 and 4, giving 7.", "7"),
        ("Let the answer be x. Then 2x is 10, so 5", "5"),
        ("Answer:\n\n18\n\nbecause 9 times 2", "18"),
        ("18\n\nExplanation: 9 eggs times 2", "18"),
        (r"\fbox{18}, with 2 left", "18"),
        ("What is 12 + 7? 12 + 7 = ?", None),
        ("no idea", None),
    ],
)
def test_the_number_in_a_reply(text, number):
    assert AUTO.grade(text, [number or "0"]) == (number, number is not None, False)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("The answer is 3/4", "0.75", "4"),
        (r"\boxed{\frac{1}{2}}", "1/2", "2"),
        ("It is 2^3", "8", "3"),
        ("It is 2³", "8", "2"),
        ("It is 2**3", "8", "2"),
        ("It is 1.5 x 10⁻³", "0.0015", "10"),
        ("It is -0.5", "-.5", ".5"),
        ("It takes 2 1/2 cups", "2.5", "0.5"),
        (r"It is 3\sqrt{2}.", r"\sqrt{18}", "3"),
        ("So it is 2π", r"2\pi", "2"),
        ("So $1 + x^2$", "x^2+1", "2"),
        ("12.5%", "0.125", "0.125%"),
        ("100%", "1", "10"),
        ("12.5", "12.5%", "0.125"),
        ("0.0000001", "1e-07", "2e-07"),
        (r"\boxed{2} or \boxed{3}", r"\{3, 2\}", "3"),
        ("1, 2, 3", "1, 2, 3", "3, 2, 1"),
        ("2024-01-05", "2024-01-05", "2024-02-04"),
        ("Apollo 11", "Apollo 11", "Soyuz 11"),
    ],
)
def test_the_whole_expression_is_the_answer(reply, right, wrong):
    assert AUTO.grade(reply, [right]).correct and not AUTO.grade(reply, [wrong]).correct


@pytest.mark.parametrize(
    "answer", ["1200", " 1,200.0", "$1,200", "+1200", "1 200", "1'200", "1.2E+03", "3 a\n#### 1200", r"\boxed{1200} 3"]
)
def test_an_expected_number_may_be_spelt_as_people_do(answer):
    AUTO.check(answer)
    assert AUTO.grade("It is 1200.", [answer]).correct and not AUTO.grade("It is 200.", [answer]).correct


@pytest.mark.parametrize("answer", ["1,5", "1.234,5", "(12)", "Paris"])
def test_an_answer_that_could_be_misread_is_refused(answer):
    with pytest.raises(InvalidRequestError, match="--match exact"):
        Matcher("number").check(answer)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("Paris.", "Paris", "paris"),
        ("It is not Rome.\nThe answer is **Paris**.", "Paris", "Rome"),
        ("**Answer:** (B)", "B", "A"),
        (r"Not A, so $\boxed{\text{B}}$", "B", "A"),
        (r"The roots are \boxed{3,5,7}", "3, 5, 7", "3, 5"),
        (r"So \boxed{2x}", "2x", "x"),
    ],
)
def test_a_text_answer_may_be_boxed_or_stated_unless_the_comparison_is_exact(reply, right, wrong):
    assert AUTO.grade(reply, [right]).correct and not AUTO.grade(reply, [wrong]).correct
    assert not Matcher("exact").grade(reply, [right]).correct


def test_each_alternative_is_compared_in_its_own_way():
    assert [AUTO.grade(reply, ["7", "seven"]).correct for reply in ("It is 7.", "seven", "8")] == [True, True, False]


def test_exact_comparison_forgives_only_outer_spaces_and_unicode_form():
    exact = Matcher("exact")
    assert exact.grade(" cafe\u0301\n", ["caf\u00e9"]).correct
    assert not exact.grade("Café", ["café"]).correct and not exact.grade("12.0", ["12"]).correct


def test_a_pattern_takes_the_group_of_its_last_match():
    choice = Matcher("pattern", re.compile(r"\(([A-D])\)|Answer: (\S+)"))
    assert choice.grade("Not (A), but (C).", ["C"]).correct and choice.grade("(C)", ["It is (C)"]).correct
    assert choice.grade("Answer: 1,000", ["1000"]).correct
    assert choice.grade("C", ["C"]) == (None, False, False)
    assert Matcher("pattern", re.compile(r"\d*")).grade("a 12 b", ["12"]).correct


def test_an_answer_that_never_finishes_is_wrong_on_any_thread_and_spoils_no_other(monkeypatch):
    monkeypatch.setattr(math_grader, "MAX_SECONDS", 0.5)
    replies = ["It makes 391", r"\boxed{10^{10^{10}}}", "That makes 391"]
    with ThreadPoolExecutor(3) as pool:
        verdicts = list(pool.map(lambda reply: AUTO.grade(reply, ["391"]), replies))
    assert verdicts == [("391", True, False), (None, False, True), ("391", True, False)]


def test_text_that_reaches_sympy_is_not_run_and_math_verify_is_imported_only_by_its_process(tmp_path):
    script = """
import sys
import loopserve.cli.eval
assert "math_verify" not in sys.modules and "sympy" not in sys.modules
from loopserve.evaluation import math_worker
math_worker._evaluate_only_arithmetic()
assert math_worker.sympy.sympify("1+2") == 3
math_worker.sympy.sympify("open('ran', 'w')")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "not arithmetic" in done.stderr and not (tmp_path / "ran").exists()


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
    shape = SimpleNamespace(num_loops=loops, has_fixed_loops=False, exits_early=True)
    return SimpleNamespace(shape=shape, exit_rule=rule, exit_rules=rules)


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
