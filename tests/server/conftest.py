"""Real servers on loopback. They run in this process, so that tests can look at their engines."""

import asyncio
import json
import os
import shutil
import warnings
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.checkpoints import write_tiny_llama

NEEDED = ("fastapi", "uvicorn", "prometheus_client", "openai")
collect_ignore_glob = [] if all(map(find_spec, NEEDED)) else ["test_*.py"]

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # the client's word on /v1/completions
    for name in ("LOOPSERVE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1,localhost")


@pytest.fixture
def serve(make_llm, monkeypatch):
    """Starts a server. When the test ends, it must have nothing left open."""
    from tests.server.harness import Served

    # uvicorn takes two sleeps of 0.1 s to stop, which is longer than most of these tests.
    hurried = vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 5)}
    monkeypatch.setattr("uvicorn.server.asyncio", SimpleNamespace(**hurried))
    started = []

    def start(model="demo", device="cpu", engine=None, **settings):
        options = {"kv_cache_memory_bytes": 2**25} | (engine or {})
        started.append(Served(make_llm(model, device, **options).engine, **settings))
        return started[-1]

    yield start
    for server in started:
        try:
            if server.thread.stepping and not server.server.should_exit:
                server.wait_until_idle()
        finally:
            server.stop()


@pytest.fixture
def demo(serve):
    return serve()


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """Random bytes, so its text is full of split and broken characters. Ids 257 and 258 are the thinking tags."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("byte_model"))
    text = (folder / "tokenizer.json").read_text(encoding="utf-8")
    text = text.replace("<|reserved_0|>", "<think>").replace("<|reserved_1|>", "</think>")
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def browser():
    from tests.server.harness import PATIENCE

    webdriver = pytest.importorskip("selenium.webdriver")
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
    service = webdriver.ChromeService(driver, env=os.environ | {"LD_PRELOAD": ""})  # Chromium has its own allocator
    with webdriver.Chrome(options, service) as started:
        started.set_script_timeout(PATIENCE)
        yield started


@pytest.fixture
def phone(browser):
    """A small phone's screen, half of it taken by the keyboard."""
    size = {"width": 320, "height": 330, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    yield browser
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
