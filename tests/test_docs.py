"""Runs the Python examples of the README and docs/, and follows the links between the Markdown files.

The blocks of a page run in order, in one namespace. A comment after `print(...)` is what that line must print: exactly,
as in `# 46`, after a label, as in `# loops: [4, 3]`, or roughly, as in `# about 2, and any remark`.
"""

import inspect
import logging
import os
import re
from collections import defaultdict
from io import StringIO
from pathlib import Path

import pytest

from loopserve.config import EngineConfig
from loopserve.replicas import engine as replicated_engine
from tests.conftest import SMALL
from tests.replicas.doubles import InProcessActor, InProcessCluster

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKDOWN = sorted({*PAGES, *ROOT.glob("*.md")})

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
SHOWN_RESULT = re.compile(r"\s*print\(.*\)  # (?:[a-z ]+: )?(.+)")
LINK = re.compile(r"\]\(([^)\s]+)\)")
SMALL_ENGINE = SMALL | {"device": "cpu", "kv_cache_memory_bytes": 2**24}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def python_blocks(page):
    """Each is padded with empty lines, so that a traceback names the line of the page."""
    text = page.read_text(encoding="utf-8")
    blocks = [match for match in FENCE.finditer(text) if match[2] == "python"]
    assert len(blocks) == text.count("```python"), f"{name_of(page)} has a block that would not be run"
    return ["\n" * text.count("\n", 0, match.start(3)) + re.sub(f"(?m)^{match[1]}", "", match[3]) for match in blocks]


def run_page(page, replacements=None):
    """Returns the page's namespace. `replacements` maps texts in its code to those that the test uses instead."""
    blocks = python_blocks(page)
    for old, new in (replacements or {}).items():
        assert any(old in block for block in blocks), f"{name_of(page)} no longer has {old}"
        blocks = [block.replace(old, new) for block in blocks]
    printed = defaultdict(StringIO)

    def record(*values, **options):
        print(*values, **options, file=printed[inspect.currentframe().f_back.f_lineno])

    namespace = {"__name__": "__main__", "print": record}
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)
        for number, line in enumerate(block.split("\n"), 1):
            if shown := SHOWN_RESULT.fullmatch(line):
                found, place = printed[number].getvalue().strip(), f"{name_of(page)}:{number}"
                if roughly := re.match(r"about ([\d.]+)", shown[1]):
                    assert float(found) == pytest.approx(float(roughly[1]), rel=0.25), place
                else:
                    assert found == shown[1], place
    return namespace


@pytest.fixture
def sandbox(monkeypatch, tmp_path):
    """An empty folder, engines that are small and on the CPU unless an example says otherwise, and logging restored."""
    monkeypatch.chdir(tmp_path)
    start = EngineConfig.__init__
    monkeypatch.setattr(
        EngineConfig, "__init__", lambda self, *model, **options: start(self, *model, **SMALL_ENGINE | options)
    )
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    logger = logging.getLogger("loopserve")
    level = logger.level
    yield
    logger.setLevel(level)


SERVER, PARALLEL, TRAINING = (ROOT / "docs" / f"{name}.md" for name in ("server", "parallel", "training"))
PLAIN = [page for page in PAGES if page not in (SERVER, PARALLEL, TRAINING) and python_blocks(page)]


@pytest.mark.parametrize("page", PLAIN, ids=name_of)
def test_examples_run_and_print_what_they_show(sandbox, page):
    run_page(page)


def test_the_server_examples_run_on_loopback(sandbox, make_llm):
    pytest.importorskip("fastapi")
    from fastapi.testclient import TestClient

    from tests.server.harness import Served

    served = Served(make_llm().engine)
    try:
        namespace = run_page(SERVER, {"http://127.0.0.1:8000": served.url})
        namespace["client"].close()
    finally:
        served.stop()
    with TestClient(namespace["app"]) as client:
        assert client.get("/add", params={"a": 12, "b": 34}).json() == "46"
        answer = client.post("/llm/v1/completions", json={"model": "sums", "prompt": "12+34=", "temperature": 0})
        assert answer.json()["choices"][0]["text"] == "46"
    assert "closed" in namespace["llm"].failure


def test_the_parallel_examples_run_with_replicas_in_this_process(sandbox, monkeypatch):
    """Ray is slow to start, and tests/replicas/ covers it."""

    def open_cluster(config, replicas, address):
        return InProcessCluster([InProcessActor() for _ in range(replicas)])

    monkeypatch.setattr(replicated_engine, "_open_cluster", open_cluster)
    assert [len(output.outputs) for output in run_page(PARALLEL)["rollouts"]] == [8, 8]


def test_the_training_examples_run_with_a_tiny_llama_for_trl(sandbox, monkeypatch, tiny_llama):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    pytest.importorskip("trl")
    run_page(TRAINING, {'"HuggingFaceTB/SmolLM2-135M-Instruct"': repr(os.fspath(tiny_llama))})


def test_a_wrong_result_in_a_comment_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "ROOT", tmp_path)
    (page := tmp_path / "page.md").write_text("Text\n\n```python\nprint(1 + 1)  # 2\nprint(2 + 2)  # sum: 5\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:5"):
        run_page(page)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings. A heading that repeats gets -1, -2 and so on."""
    found, seen = set(), defaultdict(int)
    for heading in re.findall(r"(?m)^#+ (.+)$", prose(page)):
        slug = re.sub(r"[^\w\- ]", "", LINK.sub("", heading).lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


@pytest.mark.parametrize("page", MARKDOWN, ids=name_of)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    assert {name_of(page) for page in PAGES[1:]} <= set(LINK.findall(prose(PAGES[0])))
