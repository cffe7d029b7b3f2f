"""Constrained samples are valid, give one result whenever their masks arrive, and hold up nobody."""

import json
import shutil
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from queue import SimpleQueue

import pytest

import loopserve
from loopserve import InvalidRequestError, SamplingParams
from loopserve.engine import constraints, tool_calls
from loopserve.text import tools
from loopserve.text.grammar import Matcher, Thinking
from tests.checkpoints import write_numbering_tokenizer
from tests.constrained import PARAMS, PROMPTS, REGEX, assert_all_same, delay_masks
from tests.driving import assert_same, finish, force_drafts
from tests.replicas.conftest import make_replicated  # noqa: F401
from tests.tool_samples import TEMPLATES

ALONE = {"max_num_seqs": 1, "enforce_eager": True, "async_scheduling": False, "speculate": False}
RECORD_BYTES = 2048
OPEN, CLOSE = 257, 258

_references = {}


def params(constraint=None, **changes):
    settings = {"seed": 1, "max_tokens": 12, "structured_outputs": constraint or {"regex": REGEX}}
    return SamplingParams(**settings | changes)


@pytest.fixture
def alone(make_llm):
    def run(device):
        if (device := "cuda" if device == "cuda" else "cpu") not in _references:
            with make_llm(device=device, **ALONE) as llm:
                _references[device] = llm.generate(PROMPTS, PARAMS)
        return _references[device]

    return run


@pytest.fixture
def held(monkeypatch):
    """Matchers of the grammars in `grammars` wait for `release`. `entered` counts those that have begun to."""

    class Held:
        grammars, entered, release = set(), threading.Semaphore(0), threading.Event()

    def advance(matcher, token, real=Matcher.advance):
        if matcher.grammar in Held.grammars:
            Held.entered.release()
            assert Held.release.wait(60)
        real(matcher, token)

    monkeypatch.setattr(Matcher, "advance", advance)
    monkeypatch.setattr(constraints, "IDLE_SECONDS", 0)
    yield Held
    Held.release.set()


def submit_held(engine, held, request_id, prompt, settings):
    request = engine.prepare_request(request_id, prompt, settings)
    held.grammars.add(request.samples[0].matcher.grammar)
    engine.submit(request)
    return request


def test_every_finished_sample_fits_its_schema_at_a_high_temperature(make_llm, device):
    jsonschema = pytest.importorskip("jsonschema")
    node = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]}
    fields = {"n": {"type": "integer", "minimum": -9, "maximum": 120}, "s": {"type": "string", "maxLength": 2}}
    schemas = [
        {"type": "object", "properties": fields, "required": ["n"], "additionalProperties": False},
        {"type": "array", "prefixItems": [{"enum": ["é", 1.5]}, {"type": "boolean"}], "items": False, "minItems": 2},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
        node,
    ]
    hot = {"temperature": 50, "n": 6, "max_tokens": 28, "max_loops": 1}
    settings = [params({"json": schema, "whitespace_pattern": " "}, **hot) for schema in schemas]
    for schema, output in zip(schemas, make_llm(device=device).generate(["1+2="] * 4, settings), strict=True):
        assert {sample.finish_reason for sample in output.outputs} <= {"stop", "length"}
        texts = {sample.text for sample in output.outputs if sample.finish_reason == "stop"}
        assert len(texts) > 2
        for text in texts:
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))


@pytest.mark.parametrize("case", ["batching", "preemption", "speculation"])
def test_one_result(make_llm, alone, device, case):
    small = {"kv_cache_memory_bytes": 130 * RECORD_BYTES} if case == "preemption" else {}
    llm = make_llm(device=device, speculate=case == "speculation", **small)
    if case == "speculation":
        force_drafts(llm)
    if case != "batching":
        delay_masks(llm.engine)
    assert_all_same(llm.generate(PROMPTS, PARAMS), alone(device), device)
    stats = llm.engine.stats()
    assert (stats.preemptions > 0, stats.guesses_made > 0) == (case == "preemption", case == "speculation")
    assert stats.ticks == (stats.eager_ticks if device == "cpu" else stats.graph_replays)


@pytest.mark.parametrize(("mode", "keep_graphs"), [("offload", True), ("offload", False), ("recompute", True)])
def test_one_result_through_a_suspend_while_masks_are_late(
    make_llm, make_gpu, gpu_name, alone, held, mode, keep_graphs
):
    wanted, engine = alone(gpu_name), make_llm(device=make_gpu()).engine
    late = submit_held(engine, held, "0", PROMPTS[0], PARAMS[0])
    for index in range(1, len(PROMPTS)):
        engine.add_request(str(index), PROMPTS[index], PARAMS[index])
    outputs = [output for _ in range(12) for output in engine.step()] + engine.drain()
    engine.suspend(mode, keep_graphs=keep_graphs)
    engine.resume()
    outputs += [output for _ in range(12) for output in engine.step()]
    assert [sample.generated for sample in late.samples] == [1, 1]
    held.release.set()
    found = {output.request_id: output for output in outputs} | finish(engine)
    assert_all_same([found[key] for key in sorted(found)], wanted, gpu_name)


def test_a_stuck_grammar_holds_up_no_other_and_leaves_no_mask_to_its_slots_next_owner(make_llm, alone, held, device):
    wanted, llm = alone(device), make_llm(device=device)
    stuck = submit_held(llm.engine, held, "stuck", "1+2=", params({"regex": "x+"}, n=3))
    assert_all_same(llm.generate(PROMPTS, PARAMS), wanted, device)
    assert all(held.entered.acquire(timeout=60) for _ in range(3))
    assert [sample.generated for sample in stuck.samples] == [1, 1, 1]
    assert llm.engine.abort_request("stuck").outputs[0].finish_reason == "abort"
    llm.engine.add_request("next", PROMPTS[0], PARAMS[0])
    llm.engine.step()
    held.release.set()
    assert_same(finish(llm.engine)["next"], wanted[0], device)
    llm.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("loopserve grammar")]


def test_a_grammar_that_has_proved_slow_leaves_the_fast_threads_to_others(make_llm, held, monkeypatch):
    monkeypatch.setattr(constraints, "_FAST_THREADS", 1)
    monkeypatch.setattr(constraints, "SLOW_SECONDS", 30)
    llm = make_llm()
    slow = submit_held(llm.engine, held, "slow", "1+2=", params({"regex": "x{3}"}, n=4))
    slow.samples[0].matcher.grammar.seconds_per_token = 1000
    assert llm.generate("1+2=", params())[0].outputs[0].finish_reason == "stop"
    assert llm.engine.constraints.pending == set(slow.samples)
    held.release.set()
    assert [sample.text for sample in finish(llm.engine)["slow"].outputs] == ["xxx"] * 4


@pytest.mark.parametrize("are_quick", [True, False])
def test_an_older_job_goes_on_beside_a_newer_one_only_with_slow_masks(make_llm, monkeypatch, are_quick):
    """Each step of a slow host adds a job, and with quick masks they would all queue for the GIL."""
    samples = make_llm().engine.prepare_request("a", "1+2=", params(n=3)).samples
    samples[0].matcher.grammar.seconds_per_token = 1e-5 if are_quick else 1e-3
    entered, gates, done = SimpleQueue(), {sample.matcher: threading.Event() for sample in samples}, deque()
    monkeypatch.setattr(constraints, "_advance", lambda matcher, *_: entered.put(matcher) or gates[matcher].wait(60))
    lane, jobs = constraints._Lane(2, 0, done, threading.Event()), []
    for sample in samples:
        sample.data.token_ids.append(0)
        lane.queue.append(sample)
    for sample in samples[:2]:
        jobs.append(lane.start())
        assert entered.get(timeout=60) is sample.matcher
    gates[samples[0].matcher].set()
    if are_quick:
        jobs[0].result(30)
    else:
        assert entered.get(timeout=30) is samples[2].matcher
    assert (list(done), list(lane.queue)) == (samples[:1], samples[2:] if are_quick else [])
    for gate in gates.values():
        gate.set()
    for job in jobs:
        job.result(60)
    assert sorted(sample.index for sample in done) == [0, 1, 2]
    lane.close()


def test_a_step_waits_when_every_row_does(make_llm, held, monkeypatch):
    engine, waits = make_llm().engine, []
    monkeypatch.setattr(engine.constraints._progress, "wait", waits.append)
    submit_held(engine, held, "stuck", "1+2=", params(max_loops=1))
    engine.step(), engine.step()
    assert len(waits) == 2
    engine.add_request("free", "1+2=", SamplingParams())
    engine.step()
    assert len(waits) == 2


def test_a_matcher_that_fails_ends_only_its_own_sample(make_llm, device):
    dead_end = {"grammar": 'start: "ab" loop | "ac"\nloop: "d" never\nnever: never "e"'}
    llm = make_llm(device=device)
    bad, good = llm.generate(["1+2="] * 2, [params(dead_end, logit_bias={ord("b"): 100}), params()])
    assert (bad.outputs[0].finish_reason, good.outputs[0].finish_reason) == ("error", "stop")
    assert bad.outputs[0].text == "abd" and "no token of the vocabulary" in bad.outputs[0].stop_reason


def test_a_matcher_that_raises_ends_its_sample(make_llm, monkeypatch):
    monkeypatch.setattr(Matcher, "advance", lambda *_: [][0])
    (sample,) = make_llm().generate("1+2=", params())[0].outputs
    assert sample.finish_reason == "error" and "IndexError" in sample.stop_reason


def test_other_settings_beside_a_constraint(make_llm, device):
    llm, abc = make_llm(device=device), {"regex": "abc"}
    changes = (
        {"allowed_token_ids": [ord("a")]},
        {"min_tokens": 5},
        {"ignore_eos": True},
        {"max_tokens": 2},
        {"stop": "c"},
    )
    found = [output.outputs[0] for output in llm.generate(["1+2="] * 5, [params(abc, **change) for change in changes])]
    assert [sample.text for sample in found] == ["a", "abc", "abc", "ab", "abc"]
    assert [sample.finish_reason for sample in found] == ["error", "error", "stop", "length", "stop"]
    assert "allowed_token_ids" in found[0].stop_reason and "min_tokens" in found[1].stop_reason
    with pytest.raises(InvalidRequestError, match="scoring"):
        llm.score("1+2=", "3", params(abc))


def test_a_stop_ends_only_a_complete_answer(make_llm, device):
    llm, comma, special = make_llm(device=device), ord(","), 260
    endless, shown = {256: -100}, {"include_stop_str_in_output": True}
    cases = [
        ("(a,b,)*a,b", {"stop": ","}, ("a,b", ",")),
        ("(a,b,)*a,b", {"stop_token_ids": [comma]}, ("a,b", comma)),
        ("(a,b,)*a,b", {"stop_token_ids": [comma], "min_tokens": 3}, ("a,b", comma)),
        ("(a,b,)+", {"stop": ",", **shown}, ("a,b,", ",")),
        ("(a,b,)+", {"stop_token_ids": [comma], **shown}, ("a,b,", comma)),
        ("aé+", {"stop_token_ids": ["é".encode()[1]], "stop": "ab", **shown}, ("aé", "é".encode()[1])),
        ("a", {"skip_special_tokens": False, **shown}, ("a", None)),
        ("aa+", {"stop_token_ids": [special], "logit_bias": {special: 100}}, ("aa", special)),
        ("a+", {"stop_token_ids": [special], "logit_bias": {special: 100}, "min_tokens": 3}, ("aaa", special)),
        ("a<\\|endoftext\\|>", {"stop": "<|endoftext|>", "logit_bias": {}, "max_tokens": 20}, ("a<|endoftext|>", None)),
    ]
    settings = [params({"regex": regex}, **{"logit_bias": endless} | changes) for regex, changes, _ in cases]
    found = [output.outputs[0] for output in llm.generate(["1+2="] * len(cases), settings)]
    assert [(sample.text, sample.stop_reason) for sample in found] == [wanted for _, _, wanted in cases]
    assert {sample.finish_reason for sample in found} == {"stop"}


def test_an_answer_that_fails_validation_ends_with_an_error_on_replicas_too(make_llm, make_replicated):  # noqa: F811
    nines = {"logit_bias": {ord("0"): 50, ord("."): 90, ord("9"): 80, 256: -100}, "max_tokens": 24, "temperature": 0}
    settings = params({"json": {"type": "number", "minimum": 0, "exclusiveMaximum": 1}}, **nines)
    for llm in (make_llm(), make_replicated(2)[0]):
        (sample,) = llm.generate("1+2=", settings)[0].outputs
        assert (sample.finish_reason, float(sample.text)) == ("error", 1) and "exclusiveMaximum" in sample.stop_reason


def test_a_checkpoint_whose_tokenizer_cannot_serve_is_refused(make_llm, tmp_path):
    shutil.copy(Path(loopserve.__file__).parent / "demo/config.json", tmp_path)
    with pytest.raises(InvalidRequestError, match="structured_outputs needs a tokenizer"):
        make_llm(tmp_path, load_format="dummy").generate([[1, 2]], params())
    write_numbering_tokenizer(tmp_path, 264)
    with pytest.raises(InvalidRequestError, match="byte-level or byte-fallback"):
        make_llm(tmp_path, load_format="dummy").generate([[1, 2]], params())


def test_a_model_with_a_coda_is_constrained_too(make_llm, checkpoints, device):
    model = checkpoints("huginn")
    prompts, settings = ["1+2", "34-5"], [params(n=2), params(loop_logprobs=1, max_loops=2)]
    wanted = make_llm(model, device, **ALONE).generate(prompts, settings)
    llm = make_llm(model, device)
    delay_masks(llm.engine)
    for output, reference in zip(llm.generate(prompts, settings), wanted, strict=True):
        assert_same(output, reference, device)
        assert output.outputs[0].finish_reason == "stop" and output.outputs[0].text[-1] in "abcdef"


def test_the_prompt_decides_whether_a_thought_comes_first(make_llm, tmp_path):
    shutil.copytree(Path(loopserve.__file__).parent / "demo", tmp_path, dirs_exist_ok=True)
    text = (tmp_path / "tokenizer.json").read_text().replace("<|reserved_0|>", "<think>")
    (tmp_path / "tokenizer.json").write_text(text.replace("<|reserved_1|>", "</think>"))
    plain, template = make_llm(tmp_path), "{{ messages[-1].content }}={{ tail }}{# </think> #}"
    thinker = make_llm(tmp_path, chat_template=template)

    def chat(content="1+2", **variables):
        return {"messages": [{"role": "user", "content": content}], "chat_template_kwargs": variables}

    for llm, prompt, thinking in [
        (plain, chat(), Thinking.NO),
        (plain, "what is <think> for?", Thinking.NO),
        (plain, "1+2=<think>\n", Thinking.IS_OPEN),
        (thinker, chat("a <think> b"), Thinking.MAY_OPEN),
        (thinker, chat(tail="<think>\n"), Thinking.IS_OPEN),
        (thinker, chat(tail="<think>\n\n</think>\n\n"), Thinking.NO),
        (thinker, chat(enable_thinking=False), Thinking.NO),
        (thinker, "1+2=", Thinking.NO),
        (thinker, "1+2=<think>Let me", Thinking.IS_OPEN),
    ]:
        assert llm.engine.prepare_request("", prompt, params()).group.thinking is thinking, prompt
    eager = params({"choice": ["3"]}, logit_bias={OPEN: 100, CLOSE: 100})
    assert thinker.generate([chat()], eager)[0].outputs[0].text == "<think></think>3"
    for llm in (plain, thinker):
        (sample,) = llm.generate([chat()], params({"choice": ["<think>3"]}, logit_bias={OPEN: 100}))[0].outputs
        assert sample.new_parser(0).feed(sample.text, True) == ("", "<think>3", [])


def test_llguidance_is_not_imported_until_it_is_needed():
    code = "import sys, loopserve.text.grammar, loopserve.sampling_params; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_repeated_tools_are_checked_and_written_once_but_follow_the_answers_schema(make_llm, monkeypatch):
    engine, calls = make_llm(chat_template=TEMPLATES["hermes"], max_model_len=1024).engine, []
    for module, name in ((tools, "_parsed"), (tool_calls, "tool_grammar")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: calls.append(real.__name__) or real(*given))

    def grammar(answer=None):
        chat = {"messages": [{"role": "user", "content": "1+2"}], "tools": [{"function": {"name": "used_twice"}}]}
        request = engine.prepare_request("a", chat, SamplingParams(structured_outputs=answer and {"json": answer}))
        return request.group.params.structured_outputs["grammar"]

    assert grammar() == grammar() and calls == ["_parsed", "tool_grammar"]
    assert len({grammar({"const": 1}), grammar({"const": True}), grammar()}) == 3 and calls.count("_parsed") == 1
