"""What constraints, tools and templates make the engine copy, compile and keep is bounded."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from loopserve import InvalidRequestError, SamplingParams
from loopserve.text import grammar, grammar_trial
from loopserve.text.chat import MAX_TEMPLATE_CHARACTERS
from loopserve.text.grammar import GrammarCompiler
from loopserve.text.matcher import MAX_FIXED_BYTES
from loopserve.text.sized_cache import SizedCache
from loopserve.text.tool_grammar import tool_grammar
from tests.text.test_grammar import END, VOCAB, accepts, make_tokenizer, start
from tests.tool_samples import TEMPLATES, TOOLS


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("plain"), [])


def test_settings_share_one_copy_of_a_constraint_that_none_can_change():
    given = {"json": {"required": ["a"]}}
    params = SamplingParams(structured_outputs=given)
    kept = params.structured_outputs
    assert kept == given and replace(params, seed=1).structured_outputs is kept
    assert SamplingParams(structured_outputs=copy.deepcopy(given)).structured_outputs is kept
    for change in (lambda: kept.update(regex="a"), kept["json"].clear, kept["json"]["required"].pop):
        with pytest.raises(TypeError, match="assign a new value"):
            change()
    given["json"]["required"].append("b")
    copy.deepcopy(kept)["json"]["required"].append("c")
    assert pickle.loads(pickle.dumps(params)).structured_outputs == {"json": {"required": ["a"]}}


def test_prompts_share_one_copy_of_their_tools_while_it_is_in_use(tokenizer):
    first, second = (tokenizer.tool_use(copy.deepcopy(TOOLS), "auto", True, TEMPLATES["hermes"]) for _ in range(2))
    assert first is second and tokenizer.tool_use(TOOLS, "required", True, TEMPLATES["hermes"]) is not first
    left = weakref.ref(first)
    del first, second
    assert left() is None


def test_large_grammars_leave_the_cache_sooner_but_one_in_use_is_found(tokenizer, monkeypatch):
    monkeypatch.setattr(grammar, "CACHE_BYTES", 3 * 2**20)
    compiler = GrammarCompiler(tokenizer, VOCAB, frozenset([END]))
    in_use = compiler.compile({"regex": "a"})
    others = [weakref.ref(compiler.compile({"regex": f"{index}|" + "b" * 4000})) for index in range(4)]
    gc.collect()
    assert [other() is not None for other in others] == [False, False, False, True]
    assert compiler.compile({"regex": "a"}) is in_use


def test_threads_that_want_one_value_make_it_once_and_a_failure_is_not_kept():
    class Value: ...

    cache, made, together = SizedCache(10, lambda _: 1), [], threading.Barrier(4)
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)

    def get(_):
        together.wait(60)
        return cache.get("key", lambda: made.append(Value()) or made[-1])

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(get, range(4))) == set(made) and len(made) == 1


def test_a_long_run_of_fixed_text_is_refused_or_ends_its_sample(tokenizer):
    with pytest.raises(InvalidRequestError, match="bytes of text in a row"):
        start(tokenizer, {"regex": f"a{{{MAX_FIXED_BYTES + 1}}}"})
    matcher = start(tokenizer, {"regex": f"[xy]a{{{MAX_FIXED_BYTES + 1}}}"})
    matcher.advance(tokenizer.encode("x")[0])
    assert "in a row" in matcher.error and not matcher._live


def test_an_object_with_many_optional_properties_can_be_written(tokenizer):
    schema = {"type": "object", "properties": {f"key_{index}": {"type": "integer"} for index in range(1000)}}
    assert accepts(tokenizer, {"json": schema}, '{"key_1":1,"key_999":2}')


def test_a_compilation_whose_thread_cannot_start_waits_for_another_or_is_refused(monkeypatch):
    running, refused = threading.Event(), threading.Event()

    class OneAtATime(ThreadPoolExecutor):
        def submit(self, work):
            if grammar_trial._stacks or work is None:
                refused.set()
                raise RuntimeError("can't start new thread")
            return super().submit(work)

    monkeypatch.setattr(grammar_trial, "ThreadPoolExecutor", OneAtATime)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(grammar_trial.on_deep_stack, lambda: running.set() or refused.wait(60), 0)
        assert running.wait(60) and grammar_trial.on_deep_stack(lambda: "second", 0) == "second" and first.result()
    with pytest.raises(ValueError, match="cannot get 32 MiB of stack"):
        grammar_trial.on_deep_stack(None, 0)


def test_a_requests_template_and_the_grammar_of_its_tools_are_limited(tokenizer, monkeypatch):
    with pytest.raises(InvalidRequestError, match=f"the limit is {MAX_TEMPLATE_CHARACTERS}"):
        tokenizer.render_chat([{"role": "user", "content": "Hi"}], chat_template="{{ 1 }}" * MAX_TEMPLATE_CHARACTERS)
    monkeypatch.setattr("loopserve.text.lark_rules.MAX_CHARACTERS", 1000)
    with pytest.raises(InvalidRequestError, match="tools is too large"):
        tool_grammar(tokenizer.tool_use(TOOLS, "auto", True, TEMPLATES["qwen3_xml"]), {})
