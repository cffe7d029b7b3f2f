"""The page's conversation."""

import pytest

from tests.server.test_page import Page

webdriver = pytest.importorskip("selenium.webdriver")


def record_prompts(server):
    """A list that gains each prompt that the engine gets. A chat's is a list of (role, content)."""
    prompts, prepare = [], server.engine.prepare_request

    def recording(name, prompt, *arguments, **keywords):
        messages = prompt.get("messages")
        prompts.append([(each["role"], each["content"]) for each in messages] if messages else prompt["prompt"])
        return prepare(name, prompt, *arguments, **keywords)

    server.engine.prepare_request = recording
    return prompts


def say(page, message):
    page.fill(prompt=message + webdriver.Keys.ENTER)
    return page.wait()


def texts(page, selector):
    return [each.text for each in page.browser.find_elements("css selector", selector) if each.text]


def test_a_chat_keeps_and_shows_its_turns_until_a_new_one(browser, demo):
    page, prompts = Page(browser, demo), record_prompts(demo)
    page["chat"].click()
    say(page, "12+34")
    say(page, "<b>5+5</b>")
    second = page["answer"].text
    say(page, "2+2")
    turns = [("user", "12+34"), ("assistant", "46"), ("user", "<b>5+5</b>"), ("assistant", second), ("user", "2+2")]
    assert prompts[-1] == turns and texts(page, ".question, .answer") == [*(text for _, text in turns), "4"]
    assert page["prompt"].get_attribute("value") == ""

    page.find("#earlier .answer span:nth-child(2)").click()
    assert page["loops-title"].text == "Token 1: 6"
    page["new-chat"].click()
    assert page["output"].text == page["loop-place"].text == "" and not page["new-chat"].is_displayed()
    say(page, "1+1")
    assert prompts[-1] == [("user", "1+1")] and texts(page, ".question, .answer") == ["1+1", "2"]


def test_an_empty_message_runs_the_last_one_again(browser, demo):
    page, prompts = Page(browser, demo), record_prompts(demo)
    page["chat"].click()
    say(page, "2+2")
    assert min(depth for _, depth, _ in say(page, "96+149-30")) < 4
    page["threshold"].send_keys(webdriver.Keys.END)
    assert {depth for _, depth, _ in page.run()} == {4} and prompts[-1] == prompts[-2]
    assert texts(page, ".question, .answer") == ["2+2", "4", "96+149-30", "245-30=215"]
    page["output"].send_keys(webdriver.Keys.ENTER, webdriver.Keys.ARROW_LEFT)
    assert page["loops-title"].text == "Token 0: 4"

    page["chat"].click()
    page.run()
    assert prompts[-1] == page["prompt"].get_attribute("value") == "96+149-30"
    assert texts(page, ".question, .answer") == ["245-30=215"]


def test_a_refused_message_and_the_conversation_are_kept(browser, serve, byte_model):
    server = serve(byte_model, engine={"max_model_len": 64})
    page = Page(browser, server)
    page.fill(length="2")
    first = say(page, "Why?")
    assert say(page, "x" * 30) == first and "start a new chat" in page["error"].text
    assert page["prompt"].get_attribute("value") == "x" * 30 and texts(page, ".question") == ["Why?"]
    page["new-chat"].click()
    page.run()
    assert texts(page, ".question") == ["x" * 30] and page["error"].text == ""
