"""The page with the demo: its range, its wrong sums, and the thresholds at which the rules start."""

from statistics import mean

import pytest

from loopserve import LLM, SamplingParams
from loopserve.evaluation.sums import MAX_ANSWER_TOKENS, evaluation_sums
from loopserve.sampling_params import EXIT_RULES
from tests.server.harness import SUM, WORKING
from tests.server.test_page import Page

webdriver = pytest.importorskip("selenium.webdriver")
select = pytest.importorskip("selenium.webdriver.support.select")

MISTAKE = """const [prompt, text, finishReason] = arguments;
    return findMistake({prompt, text, finishReason, firstEarlyExit: Infinity})"""


@pytest.mark.parametrize("typed", ["2 + 2 =", "2+2"])
def test_the_demo_answers_a_typed_sum_on_enter(browser, demo, typed):
    page = Page(browser, demo)
    page.fill(prompt=typed + webdriver.Keys.ENTER)
    assert [text for text, _, _ in page.wait()] == ["4"]


def test_the_demo_says_which_prompts_it_cannot_do(browser, demo):
    page = Page(browser, demo)
    for typed, warned in (("5 - 9", True), ("5 - 4", False), (SUM + WORKING, True)):
        page.fill(prompt=typed)
        page.run()
        assert ("means nothing" in page["notice"].text) == warned
    assert page["ending"].text == "[the model wrote nothing]"
    suits = dict.fromkeys(["What's 12 \u2212 5?", "999+0-999 = ", "1+1+1+1+1+1"], True)
    suits |= dict.fromkeys(["2*3", "hello", "5", "1000+1", "007+1", "1.5+2", "1-2+3", "1+1+1+1+1+1+1"], False)
    assert browser.execute_script("return arguments[0].map(suitsDemo)", [*suits]) == [*suits.values()]


def test_a_wrong_sum_is_marked_under_any_name(browser, serve):
    page = Page(browser, serve(served_model_name="calculator"))
    assert page["model"].text.startswith("calculator: ") and "from 0 to 3999" in page["model"].text
    assert page.run() and not page["verdict"].text and not page.spans(".wrong")
    page.fill(prompt="800+800+800+800+800")
    page.run()
    assert page["answer"].text.endswith("=4900") and [text for text, _, _ in page.spans(".wrong")] == ["9"]
    assert page["verdict"].text == "Wrong: the sum is 4000. It is outside the demo's range."
    page.fill(prompt=SUM, length="5")
    page["threshold"].send_keys(webdriver.Keys.HOME)
    page.run()
    assert page["verdict"].text.startswith("Wrong: the sum is 215.") and "a higher threshold" in page["verdict"].text
    page.fill(prompt="200-200+300+900")  # its first token is wrong, and that runs every loop
    page.run()
    assert page["verdict"].text.endswith("even with every loop.")


def test_an_answer_is_checked_as_far_as_it_goes(browser, demo):
    Page(browser, demo)
    for answer in ((WORKING, "stop"), ("245-3", "length"), ("245", None)):
        assert browser.execute_script(MISTAKE, SUM, *answer) is None
    mistakes = [
        (SUM, "246", "length", 2, "Wrong: the sum is 215."),
        (SUM, "245-30=21", "stop", 9, "Wrong: the sum is 215."),
        (SUM, WORKING + "0", "stop", 10, "Wrong: the sum is 215."),
        (SUM, "244-30=215", "stop", 2, "The total is right, but the working is wrong."),
        ("5 \u2212 9", "4", "stop", 0, "Wrong: the sum is -4. It is outside"),
        (f"{2**70}+1", "2", "stop", 0, f"Wrong: the sum is {2**70 + 1}."),
    ]
    for *answer, position, words in mistakes:
        found = browser.execute_script(MISTAKE, *answer)
        assert found["position"] == position and found["message"].startswith(words)


def test_every_rule_starts_where_tokens_leave_early_and_sums_are_right(browser, demo):
    page, starts = Page(browser, demo), {}
    for rule in EXIT_RULES:
        select.Select(page["rule"]).select_by_value(rule)
        assert "risks wrong answers" in page["threshold-help"].text
        starts[rule] = float(page["shown"].text)
    prompts, workings = zip(*evaluation_sums(20), strict=True)
    greedy = {"temperature": 0, "max_tokens": MAX_ANSWER_TOKENS}
    params = [SamplingParams(**greedy, exit_rule=rule, exit_threshold=starts[rule]) for rule in starts for _ in prompts]
    with LLM("demo", device="cpu", kv_cache_memory_bytes=2**25) as llm:
        outputs = iter(llm.generate(prompts * len(starts), params))
    for rule in starts:
        samples = [next(outputs).outputs[0] for _ in prompts]
        assert tuple(sample.text for sample in samples) == workings, rule
        assert mean(depth for sample in samples for depth in sample.exit_depths) < 3.9, rule
