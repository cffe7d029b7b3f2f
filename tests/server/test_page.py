"""The page, in headless Chromium."""

import http.server
import json
import threading

import pytest

from loopserve.server.chat import ConversationCall
from loopserve.text.markers import END, MODEL, TEXT, THOUGHT, TURN_END
from tests.families import write_family
from tests.server.harness import SUM, WORKING, Brake, ask, mounted, until
from tests.tool_samples import BLOCK_TAGS, BLOCK_TEMPLATE, with_tags

webdriver = pytest.importorskip("selenium.webdriver")

SPANS = """return [...document.querySelectorAll(arguments[0])].map(
    span => [span.textContent, Number(span.dataset.loops), getComputedStyle(span).backgroundColor])"""
IN_VIEW = """const box = arguments[0].getBoundingClientRect();
    return arguments[0].contains(document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2))"""
RUN_ENDS = """const check = () => document.getElementById("run").textContent === "Run"
    ? arguments[0]() : setTimeout(check, 20); check()"""
CARD = {"id": "m", "num_loops": 4, "exit_threshold": 1.0, "exit_rule": "gate", "has_chat_template": True}
STREAM = "text/event-stream"


class Proxy(http.server.ThreadingHTTPServer):
    """Stands between the page and a server. It gives its own `replies` by path, and passes other requests on."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.upstream, self.replies, self.url = upstream, {}, f"http://127.0.0.1:{self.server_port}"

    def script_chat(self, *deltas, finish_reason="stop", line_end="\n"):
        """Each delta is a token, and the field in which the server would put it."""
        choices = [
            {"delta": {field: text} if field else {}, "exit_depths": [2], "finish_reason": None}
            | {"logprobs": {"content": [{"bytes": list(text.encode())}]}}
            for text, field in deltas
        ]
        choices[-1]["finish_reason"] = finish_reason
        lines = [": keep-alive", *(f"data: {json.dumps({'choices': [each]})}" for each in choices), "data: [DONE]"]
        stream = (2 * line_end).join(lines if finish_reason else lines[:-1]) + 2 * line_end
        self.replies["/v1/models"] = 200, "application/json", json.dumps({"data": [CARD]})
        self.replies["/v1/chat/completions"] = 200, STREAM, stream


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path in self.server.replies:
            status, kind, text = self.server.replies[self.path]
            if status is None:
                return  # closes the connection without a reply
        else:
            answer = ask(self.server.upstream.port, self.command, self.path, body, {"content-type": "application/json"})
            status, kind, text = answer.status, answer.headers["content-type"], answer.data.decode()
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = answer


@pytest.fixture
def proxy(demo):
    with Proxy(demo) as started:
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()


class Page:
    def __init__(self, browser, server, path=""):
        self.browser = browser
        browser.get(server.url + path)
        until(lambda: self["legend"].text or self["error"].text)

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def fill(self, **values):
        for name, value in values.items():
            self[name].clear()
            self[name].send_keys(value)

    def run(self):
        self["run"].click()
        return self.wait()

    def wait(self):
        self.browser.execute_async_script(RUN_ENDS)
        return self.spans("#answer span")

    def spans(self, selector):
        return self.browser.execute_script(SPANS, selector)

    def shows(self, element):
        return self.browser.execute_script(IN_VIEW, element)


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
    assert page["summary"].text == f"10 tokens, mean loops {sum(depths[:-1]) / 10:.2f} of 4" and not page["ending"].text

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
    assert page["model"].text.startswith("<b>name</b>: ") and not browser.find_elements("css selector", "img, b")


def test_the_page_asks_for_the_key_and_shows_errors(browser, serve):
    page = Page(browser, serve(api_key="secret", engine={"max_model_len": 24}))
    assert "API key" in page["error"].text
    page.fill(key="secret", prompt="1" * 24)
    assert page.run() == [] and "too long for this model, which holds 24 tokens" in page["error"].text
    assert "max_model_len" not in page["error"].text
    page.find("#error summary").click()
    assert "max_model_len" in page["error"].text
    page.fill(prompt="12+34=")
    assert len(page.run()) == 2 and page["error"].text == ""


def test_stop_frees_the_request(browser, demo):
    Brake(demo.engine)
    page = Page(browser, demo)
    page.fill(prompt="731+208-654+99-17+500=")
    page["run"].click()
    until(lambda: len(page["answer"].text) > 3)  # with the brake on, by now a click is no longer half of a double tap
    page.run()
    demo.wait_until_idle()
    assert demo.metrics()["samples_finished_total:abort"] == 1 and page["error"].text == ""
    assert "stopped before the end" in page["summary"].text and "stopped" in page["ending"].text


@pytest.mark.parametrize("device", ["mouse", "finger"])
def test_a_double_click_on_run_does_not_stop_the_answer(browser, demo, device):
    brake, page = Brake(demo.engine), Page(browser, demo)
    if device == "mouse":
        webdriver.ActionChains(browser, duration=0).double_click(page["run"]).perform()
    else:  # a phone may report each tap as a first click
        browser.execute_script("arguments[0].click(); arguments[0].click()", page["run"])
    brake.release()
    page.wait()
    assert page["answer"].text.endswith("=367") and not page["ending"].text


def test_a_page_of_another_origin_cannot_put_the_server_to_sleep(browser, serve):
    server, other = serve(enable_control=True), serve()
    browser.get(f"{other.url}/health")
    before = server.server.server_state.total_requests
    browser.execute_script("return fetch(arguments[0], {method: 'POST', mode: 'no-cors'})", f"{server.url}/sleep")
    until(lambda: server.server.server_state.total_requests > before)
    assert server.get("/is_sleeping").json == {"is_sleeping": False}


def test_chat_starts_on_if_the_model_has_a_template(browser, serve, byte_model, tmp_path):
    server = serve(byte_model)
    page = Page(browser, server)
    page.fill(prompt="Why?", length="12")
    (choice,) = server.chat("Why?", max_tokens=12, logprobs=True).choices
    shown = "".join(text for text, _, _ in page.run())
    assert page["chat"].is_selected() and shown and choice.message.content.startswith(shown)
    assert page["summary"].text == "12 tokens, cut off at the length limit, which Max tokens sets"
    assert len(page.spans("#output span")) == 12  # those that are part of a character too

    (write_family("nanbeige", tmp_path) / "tokenizer_config.json").write_text("{}")
    page = Page(browser, serve(tmp_path))
    assert not (page["chat"].is_selected() or page["chat"].is_enabled() or page["threshold"].is_enabled())
    assert "no chat template" in page["chat-help"].text and "no early exit" in page["threshold-help"].text


def test_an_empty_answer_is_explained(browser, proxy):
    proxy.replies["/v1/models"] = 200, "application/json", json.dumps({"data": [CARD | {"id": "demo"}]})
    page = Page(browser, proxy)
    page["chat"].click()
    page.fill(prompt=SUM + WORKING)
    assert page.run() == [] and "wrote nothing, so try turning Chat on" in page["ending"].text


def test_enter_in_the_key_field_connects_and_keeps_the_settings(browser, serve):
    server = serve(api_key="secret")
    page = Page(browser, server)
    for wrong in ("guess", "\u201csecret\u201d"):
        page.fill(key=wrong + webdriver.Keys.ENTER)
        until(lambda: page["error"].text)
        assert page["error"].text.startswith("The API key is wrong.")
    page.fill(key=" secret " + webdriver.Keys.ENTER)
    until(lambda: page["legend"].text)
    assert page["error"].text == "" and page["shown"].text == "0.50"

    page = Page(browser, server)
    page["threshold"].send_keys(webdriver.Keys.END)
    page.fill(prompt=SUM, key="secret" + webdriver.Keys.ENTER)
    assert [depth for _, depth, _ in page.wait()] == [4] * len(WORKING) and page["shown"].text == "1.00"


def test_the_page_follows_a_restart_with_a_model_of_32_loops(browser, proxy, serve, tmp_path):
    page = Page(browser, proxy)
    assert "Lower" in page["threshold-help"].text and page.run()
    proxy.upstream = serve(write_family("huginn", tmp_path, mean_recurrence=32), served_model_name="deep")
    page.fill(length="3")
    assert {depth for _, depth, _ in page.run()} == {32} and "mean loops 32.00 of 32" in page["summary"].text
    assert page["model"].text == "deep" and "deep" in page["notice"].text
    assert "Higher" in page["threshold-help"].text and page["shown"].text == "0.00"
    _, depths, colours = zip(*page.spans("#legend span"), strict=True)
    assert (depths[0], depths[-1], len(set(colours))) == (1, 32, 8)
    page["numbered"].click()
    number = "return getComputedStyle(document.querySelector('#answer span'), '::after').content"
    assert "32" in browser.execute_script(number)


@pytest.mark.parametrize("opening", [[], ["<think>"], ["<", "think", ">"]], ids=["in the prompt", "whole", "split"])
def test_reasoning_is_set_apart(browser, proxy, opening):
    thought = [*((text, None) for text in opening), ("hm", "reasoning_content")]
    proxy.script_chat(*thought, ("</think>", None), ("4 <think>", "content"), ("<eos>", None), line_end="\r\n")
    page = Page(browser, proxy)
    page.fill(prompt="Why?")
    page.run()
    assert (page["reasoning"].text, page["answer"].text) == ("".join(opening) + "hm</think>", "4 <think>")
    proxy.script_chat(*thought, finish_reason="length")
    assert page.run() == [] and "cut off while reasoning" in page["ending"].text


def test_blocks_are_shown_as_reasoning_and_answer_and_spelt_markers_as_text(browser, serve, tmp_path, monkeypatch):
    server = serve(with_tags(write_family("inkling", tmp_path), BLOCK_TAGS, BLOCK_TEMPLATE))
    encode, spelt = server.engine.tokenizer.encode, f"<b>{END}"
    tokens = encode(f"{MODEL}{THOUGHT}a</think>é{END}{MODEL}header{TEXT}") + list(spelt.encode())
    tokens += encode(f"{END}{MODEL}{THOUGHT}c{END}{MODEL}{TEXT}d{END}{TURN_END}")
    monkeypatch.setattr(ConversationCall, "_with_completions", lambda _, given: [given[0] | {"completion": tokens}])
    page = Page(browser, server)
    page.fill(prompt=f"{THOUGHT}<i>Why?")
    page.run()
    assert (page["reasoning"].text, page["answer"].text) == ("<think>a</think>é</think><think>c</think>", f"{spelt}d")
    assert page["question"].text == f"{THOUGHT}<i>Why?" and page["error"].text == page["ending"].text == ""
    assert page["summary"].text.startswith(f"{len(tokens) - 1} tokens")
    del tokens[4:]
    page.run()
    assert page["reasoning"].text == "<think>a<" and "cut off while reasoning" in page["ending"].text


def test_the_notice_of_a_changed_model_stays_beside_others(browser, proxy):
    proxy.script_chat(("Hi", "content"), ("<eos>", None))
    page = Page(browser, proxy)
    proxy.replies = {}
    page.fill(prompt="Why?")
    page.run()
    assert "now runs demo" in page["notice"].text and "means nothing" in page["notice"].text


def test_failures_are_told_in_plain_words(browser, proxy):
    def refusal(status, **fields):
        return status, "application/json", json.dumps({"error": {"message": "<raw_text>"} | fields})

    page = Page(browser, proxy)
    refusals = [
        (refusal(400, code="reply_too_large"), "Max tokens is more"),
        (refusal(400), "cannot take this prompt"),
        (refusal(429), "busy"),
        (refusal(503), "cannot run its model"),
        ((200, STREAM, f"data: {refusal(500)[2]}\n\n"), "could not finish"),
    ]
    for reply, words in refusals:
        proxy.replies = {"/v1/completions": reply}
        assert page.run() == [] and words in page["error"].text and "raw_text" not in page["error"].text
    failures = [
        ((502, "text/html", "<html><h1>Bad Gateway</h1></html>"), "answered 502 Bad Gateway"),
        ((503, "application/json", '{"detail": "no upstream"}'), "answered 503"),
        ((200, "text/html", "<html>Sign in</html>"), "login page"),
        ((None, None, None), "cannot be reached"),
    ]
    for path in ("/v1/models", "/v1/completions"):
        for reply, words in failures:
            proxy.replies = {path: reply}
            assert page.run() == [] and words in page["error"].text and not set("<{") & set(page["error"].text)
            assert page["summary"].text == ""
    proxy.script_chat(("half", "content"), finish_reason=None)
    assert page.run() and "connection ended" in page["error"].text and "broken off" in page["ending"].text
    proxy.replies = {}
    assert page.run() and page["error"].text == page["ending"].text == ""


def test_on_a_phone_new_text_and_errors_are_in_view(phone, proxy):
    proxy.script_chat(*[("line\n", "content")] * 80, ("last", "content"), ("<eos>", None))
    page = Page(phone, proxy)
    page.fill(prompt="Why?" + webdriver.Keys.CONTROL + webdriver.Keys.ENTER)
    page.wait()
    assert page.shows(phone.find_element("css selector", "#answer span:last-child")) and page.shows(page["run"])
    proxy.replies["/v1/models"] = 502, "text/html", ""
    phone.execute_script("scrollTo(0, 9999); document.getElementById('form').requestSubmit()")
    page.wait()
    assert page.shows(page["error"])


def test_on_a_phone_controls_are_large_and_explained(phone, serve):
    page = Page(phone, serve(api_key="secret", served_model_name="long/" + "name" * 30))
    page.fill(key="secret" + webdriver.Keys.ENTER)
    until(lambda: page["legend"].text)
    page["chat"].click()
    page.run()
    assert phone.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    for control in phone.find_elements("css selector", "label, button, textarea, input:not([type=checkbox])"):
        assert min(control.size.values()) >= 44, control.get_attribute("outerHTML")
    assert all(page[f"{name}-help"].text for name in ("threshold", "length", "chat", "legend"))


def test_the_page_starts_at_the_servers_defaults_below_its_root_path(browser, serve):
    server = serve(root_path="/llm", engine={"exit_rule": "kl", "exit_threshold": 3, "max_loops": 3})
    page = Page(browser, server, "/llm")
    assert (page["rule"].get_attribute("value"), page["shown"].text) == ("kl", "3.00")
    page.fill(prompt="12+34=")
    assert [depth for _, depth, _ in page.run()] == server.complete("12+34=").choices[0].exit_depths[:-1]
    assert page["summary"].text.endswith(" of 3")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert loaded and all(name.startswith(f"{server.url}/llm/v1/") for name in loaded)


def test_the_page_works_under_a_prefix(browser, make_llm):
    with mounted(make_llm().engine) as server:
        assert "".join(text for text, _, _ in Page(browser, server, "/llm").run()).endswith("=367")
