"""The page, in headless Chromium."""

import os
import shutil

import pytest

from tests.server.harness import SUM, WORKING, Brake, until

webdriver = pytest.importorskip("selenium.webdriver")

SPANS = """return [...document.querySelectorAll(arguments[0])].map(
    span => [span.textContent, Number(span.dataset.loops), getComputedStyle(span).backgroundColor])"""


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for argument in ("--headless", "--disable-dev-shm-usage", "--disable-background-networking", "--no-proxy-server"):
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


class Page:
    def __init__(self, browser, server):
        self.browser = browser
        browser.get(server.url)
        until(lambda: self["legend"].text or self["error"].text)

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def fill(self, **values):
        for name, value in values.items():
            self[name].clear()
            self[name].send_keys(value)

    def run(self):
        self["run"].click()
        until(lambda: self["run"].text == "Run")
        return self.browser.execute_script(SPANS, "#answer span")


@pytest.mark.parametrize("chat", [False, True])
def test_each_token_has_the_colour_of_its_loops(browser, demo, chat):
    browser.get_log("browser")
    page = Page(browser, demo)
    colours = {depth: colour for _, depth, colour in browser.execute_script(SPANS, "#legend span")}
    assert list(colours) == [1, 2, 3, 4] and len(set(colours.values())) == 4
    page.fill(prompt=SUM.replace("+", " + ") if chat else SUM)
    if chat:
        page["chat"].click()
    depths = demo.complete(SUM).choices[0].exit_depths
    assert page.run() == [[text, depth, colours[depth]] for text, depth in zip(WORKING, depths[:-1], strict=True)]
    assert page["summary"].text == f"11 tokens, mean loops {sum(depths[1:]) / 10:.2f} of 4"

    page["threshold"].send_keys(webdriver.Keys.END)
    assert page["shown"].text == "1.00" and {depth for _, depth, _ in page.run()} == {4}
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert loaded and all(name.startswith(demo.url) for name in loaded)
    assert browser.get_log("browser") == []


@pytest.mark.parametrize("chat", [False, True])
def test_the_models_text_stays_text(browser, serve, chat):
    """Each digit is spelt as markup, and two of them together as one character."""
    markup = '<img src=x onerror="document.title=1"></span>&amp;'
    server = serve(served_model_name="<b>name</b>")
    for pieces in (server.engine.tokenizer._plain_pieces, server.engine.tokenizer._all_pieces):
        pieces.update({ord("4"): markup.encode() + b"\xf0\x9f", ord("6"): b"\x98\x80!"})
    page = Page(browser, server)
    page.fill(prompt="12+34=")
    if chat:
        page["chat"].click()
    assert [text for text, _, _ in page.run()] == [markup, "\U0001f600!"]
    assert page["model"].text == "<b>name</b>" and not browser.find_elements("css selector", "img, b")


def test_the_page_asks_for_the_key_and_shows_errors(browser, serve):
    page = Page(browser, serve(api_key="secret", engine={"max_model_len": 24}))
    assert "API key" in page["error"].text
    page.fill(key="secret", prompt="1" * 24)
    assert page.run() == [] and "too long" in page["error"].text
    page.fill(prompt="12+34=")
    assert len(page.run()) == 2 and page["error"].text == ""


def test_stop_frees_the_request(browser, demo):
    Brake(demo.engine)
    page = Page(browser, demo)
    page.fill(prompt="731+208-654+99-17+500=")
    page["run"].click()
    until(lambda: page["answer"].text)
    page.run()
    demo.wait_until_idle()
    assert demo.metrics()["samples_finished_total:abort"] == 1 and page["error"].text == ""


def test_a_page_of_another_origin_cannot_put_the_server_to_sleep(browser, serve):
    server, other = serve(enable_control=True), serve()
    browser.get(f"{other.url}/health")
    before = server.server.server_state.total_requests
    browser.execute_script("return fetch(arguments[0], {method: 'POST', mode: 'no-cors'})", f"{server.url}/sleep")
    until(lambda: server.server.server_state.total_requests > before)
    assert server.get("/is_sleeping").json == {"is_sleeping": False}
