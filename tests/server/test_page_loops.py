"""The page's view of one token's loops, and its choice of exit rule."""

import math

import numpy as np
import pytest

from loopserve.sampling_params import EXIT_RULES
from tests.families import write_family
from tests.server.harness import SUM
from tests.server.test_page import Page

webdriver = pytest.importorskip("selenium.webdriver")
select = pytest.importorskip("selenium.webdriver.support.select")

ROWS = """return [...document.querySelectorAll("#loop-rows tr")].map(
    row => [...[...row.cells].map(cell => cell.textContent), Boolean(row.querySelector(".met"))])"""
ABOVE_THE_LINE = """return [...document.querySelectorAll("#chart circle:not(.exit)")].map(
    dot => dot.cy.baseVal.value < document.querySelector("#chart .threshold").y1.baseVal.value)"""


def test_choosing_a_token_shows_its_loops(browser, demo):
    browser.get_log("browser")
    page, keys = Page(browser, demo), webdriver.Keys
    page.fill(prompt=SUM)
    page.run()
    sent = demo.complete(SUM, extra_body={"loop_logprobs": 3}).choices[0].loop_outputs
    page.find("#answer span:nth-child(2)").click()
    assert page["loops-title"].text == "Token 1: 4" and "when its signal was at least 0.5" in page["loops"].text
    rows = browser.execute_script(ROWS)
    assert [(row[0], is_met) for *row, is_met in rows] == [("1", False), ("2", False), ("3 exit", True)]
    for (_, signal, share, likeliest, _), loop in zip(rows, sent[1], strict=True):
        assert float(signal) == pytest.approx(loop["exit_signal"], rel=0.05)
        assert float(share[:-1]) == pytest.approx(100 * math.exp(loop["logprobs"][0]["logprob"]), abs=0.1)
        assert likeliest.startswith(min(loop["logprobs"], key=lambda entry: entry["rank"])["token"])
    assert browser.execute_script(ABOVE_THE_LINE) == [False, False, True]

    page["output"].send_keys(keys.END, keys.ARROW_RIGHT, keys.ARROW_LEFT)
    assert page["loops-title"].text == "Token 8: 1" and page.find(".chosen").text == "1"
    page["output"].send_keys(keys.HOME)
    assert "comes from the prompt" in page["loops-why"].text
    page["next"].click()
    page["next"].send_keys(keys.ENTER)
    assert page["loops-title"].text == "Token 2: 5" and "never at least 0.5" in page["loops-why"].text
    page["next"].send_keys(keys.ESCAPE)
    assert not browser.find_elements("css selector", "#loops, .chosen") and browser.get_log("browser") == []


def test_a_signal_is_shown_on_its_side_of_the_threshold(browser, demo):
    Page(browser, demo)
    cases = [
        (0.64412, 0.5, "0.644"),
        (0.49996, 0.5, "0.49996"),
        (0.50004, 0.5, "0.50004"),
        (0.5, 0.5, "0.5"),
        (0.99987, 0.9999, "0.99987"),
        (0.99998, 0.5, "0.99998"),
        (0.00099996, 0.001, "0.00099996"),
        (9.512e-7, 0.5, "9.51e-7"),
        (np.float32(0.9999).item(), 0.9999, "0.9999"),  # below 0.9999, but equal to it for the engine
    ]
    shown = browser.execute_script("return arguments[0].map(each => signalText(...each))", cases)
    assert shown == [text for _, _, text in cases]
    assert browser.execute_script("return meets(RULES.confidence, 0.9999, arguments[0])", cases[-1][0])


def test_a_rule_gives_early_exit_to_a_model_without_a_gate(browser, serve, tmp_path):
    page = Page(browser, serve(write_family("nanbeige", tmp_path)))
    rules = select.Select(page["rule"])
    assert {option.get_attribute("value") for option in rules.options} == {*EXIT_RULES, "none"} - {"gate"}
    page.fill(prompt="Why?", length="3")
    rules.select_by_value("entropy")
    assert "Higher" in page["threshold-help"].text and "not tuned" in page["threshold-help"].text
    page["threshold"].send_keys(webdriver.Keys.END)
    assert page["shown"].text == "5.00"
    rules.select_by_value("confidence")
    assert "Lower" in page["threshold-help"].text and page["shown"].text == "0.9999"
    page["threshold"].send_keys(webdriver.Keys.HOME)
    assert [depth for _, depth, _ in page.run()] == [2, 1, 1]
    rules.select_by_value("none")
    assert [depth for _, depth, _ in page.run()] == [2, 2, 2]
    page["output"].send_keys(webdriver.Keys.END)
    assert "no exit rule" in page["loops-why"].text and not page["chart"].is_displayed()


def test_on_a_phone_32_loops_fit_and_the_budget_is_kept(phone, serve, tmp_path):
    server = serve(write_family("huginn", tmp_path, mean_recurrence=32), max_open_logprobs=2 * 2 * (1 + 32 * 2))
    server.engine.tokenizer._all_pieces.update(dict.fromkeys(range(264), b"<img src=x>" * 5 + b"\n"))
    page = Page(phone, server)
    page.fill(prompt="Why?", length="2")
    select.Select(page["rule"]).select_by_value("kl")
    page.run()
    page["output"].send_keys(webdriver.Keys.ARROW_RIGHT)
    rows = phone.execute_script(ROWS)
    assert len(rows) == 32 and rows[0][1] == "\u2013" and len(phone.execute_script(ABOVE_THE_LINE)) == 31
    assert all(row[3].count("%") == 1 and "<img\u2423src=x>\\n" in row[3] for row in rows)
    assert not phone.find_elements("css selector", "img") and page.shows(page["next"])
    assert phone.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    assert min(min(page[name].size.values()) for name in ("previous", "next", "close", "rule")) >= 44
    page.fill(length="4")
    page.run()
    assert page["summary"].text.startswith("4 tokens") and "lower Max tokens" in page["choose-help"].text


def test_the_page_asks_for_no_more_likely_tokens_than_the_engine_allows(browser, serve):
    page = Page(browser, serve(engine={"max_logprobs": 1}))
    page.fill(prompt="2+2")
    page.run()
    page["output"].send_keys(webdriver.Keys.END)
    assert [row[3].count("%") for row in browser.execute_script(ROWS)] == [1] * 4


def test_a_model_of_one_loop_shows_one_prediction(browser, serve, byte_model):
    page = Page(browser, serve(byte_model))
    page.fill(prompt="Why?", length="2")
    page.run()
    page["output"].send_keys(webdriver.Keys.END)
    assert [row[0] for row in browser.execute_script(ROWS)] == ["1"] and "does not loop" in page["loops-why"].text
    assert not (page["rule"].is_enabled() or page["chart"].is_displayed())
