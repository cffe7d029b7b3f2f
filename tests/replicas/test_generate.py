"""Spreading requests, and redoing those of a lost replica."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from loopserve import (
    AsyncLLM,
    ConfigError,
    EngineStateError,
    InvalidRequestError,
    Logprob,
    ReplicatedLLM,
    SamplingParams,
)
from loopserve.replicas import engine
from tests.checkpoints import OURO_RANDOM, expected, prompts_and_params
from tests.driving import assert_same

SUMS = [f"{7 * number}+{number}-3=" for number in range(1, 9)]
NOISY = SamplingParams(n=3, temperature=5, seed=1, max_tokens=8, stop=list("0123"))


def exactly(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, max_loops=1)


def numbers(actor):
    return {result.serial for result in actor.results}


def assert_idle(llm, left):
    assert [(stats.slots_used, stats.waiting) for stats in llm.stats()] == [(0, 0)] * left


def test_results_are_those_of_one_engine_and_samples_stay_together(make_replicated, make_llm):
    llm, (first, second) = make_replicated(max_num_seqs=4)
    params = replace(NOISY, logprobs=2, prompt_logprobs=1)
    for output, wanted in zip(llm.generate(SUMS, params), make_llm().generate(SUMS, params), strict=True):
        assert_same(output, wanted)
        assert (output.prompt, output.prompt_token_ids) == (wanted.prompt, wanted.prompt_token_ids)
        assert [at and set(at) for at in output.prompt_logprobs] == [at and set(at) for at in wanted.prompt_logprobs]
        for sample, same in zip(output.outputs, wanted.outputs, strict=True):
            assert (sample.new_text, sample.stop_reason) == (same.text, same.stop_reason)
            assert list(map(set, sample.logprobs)) == list(map(set, same.logprobs))
    assert numbers(first) and numbers(second) and numbers(first).isdisjoint(numbers(second))
    assert_idle(llm, 2)


def test_log_probabilities_become_objects_in_the_callers_process(make_replicated, make_llm, monkeypatch):
    params, built = replace(NOISY, logprobs=2), []
    wanted = make_llm().generate(SUMS[0], params)[0].outputs[0].logprobs
    monkeypatch.setattr("loopserve.engine.logprobs.Logprob", lambda *fields: built.append(fields) or Logprob(*fields))
    (output,) = make_replicated()[0].generate(SUMS[0], params)
    assert not built
    for at, same in zip(output.outputs[0].logprobs, wanted, strict=True):
        assert at == {
            token: Logprob(pytest.approx(one.logprob, abs=1e-4), one.rank, one.decoded_token)
            for token, one in same.items()
        }
    assert len(built) == 3 * len(wanted)


def test_chat(make_replicated, make_llm):
    chat, greedy = [{"role": "user", "content": "12 + 34"}], SamplingParams(temperature=0)
    assert_same(make_replicated(1)[0].chat(chat, greedy)[0], make_llm().chat(chat, greedy)[0])


def test_a_checkpoint_without_a_tokenizer(make_replicated):
    cases = expected("ouro-random")["cases"][:3]
    outputs = make_replicated(model=OURO_RANDOM)[0].generate(*prompts_and_params(cases))
    assert [output.outputs[0].token_ids for output in outputs] == [case["token_ids"] for case in cases]


def test_a_bad_prompt_is_refused_before_any_runs(make_replicated):
    llm, _ = make_replicated()
    with pytest.raises(InvalidRequestError, match="prompt 1: the prompt is empty"):
        llm.generate(["1+1=", ""])
    assert [stats.ticks for stats in llm.stats()] == [0, 0]
    assert llm.generate([]) == []
    assert llm.generate("1+1=", SamplingParams(temperature=0))[0].outputs[0].text == "2"


def test_batches_stay_full_and_a_busy_replica_is_passed_over(make_replicated):
    llm, actors = make_replicated(max_num_seqs=2)
    held = []
    actors[1].before = lambda *_: held.append((stats := actors[1].engine.stats()).slots_used + stats.waiting)
    llm.generate(["1+1="] * 26, [exactly(90), exactly(4), exactly(90), *[exactly(4)] * 23])
    # The first replica was assigned 0, 2, 4 and 6, and hands back the two that it never started.
    assert numbers(actors[0]) == {0, 2}
    assert max(held) == 4
    assert min(held[2:35]) >= 2


def test_a_replica_that_is_short_of_kv_hands_work_back(make_replicated):
    record = make_replicated(1)[0].stats()[0].record_bytes
    llm, (cramped, _) = make_replicated(each=[{"kv_cache_memory_bytes": 100 * record}], max_model_len=80)
    llm.generate([[token] * 60 for token in range(8)], exactly(12))
    assert 0 < len(numbers(cramped)) < 4


def test_the_smallest_pool_sets_the_limits_of_all(make_replicated):
    record = make_replicated(1)[0].stats()[0].record_bytes
    llm, actors = make_replicated(each=[{}, {"kv_cache_memory_bytes": 80 * record}])
    outputs = llm.generate(["1+1="] * 2, exactly(None))
    assert [len(actor.results) for actor in actors] == [1, 1]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [actors[1].engine.max_model_len - 4] * 2
    with pytest.raises(InvalidRequestError, match="never fit"):
        llm.generate("1+1=", exactly(200))


def test_unseeded_requests_are_redone_with_the_seeds_they_had(make_replicated, make_llm, caplog):
    llm, (first, second) = make_replicated()
    seeds = {}

    def watch(method, *orders):
        if method == "work":
            seeds.update({number: group.params.seed for number, (group, _) in orders[0].groups.items()})
            if len(first.results) >= 4:
                raise RuntimeError("a fault")

    first.before = watch
    params = replace(NOISY, n=8, seed=None)
    outputs = llm.generate(SUMS[:6], params)
    assert len(set(seeds.values())) == 3
    assert numbers(first) & numbers(second)  # a request was lost with some of its samples finished
    wanted = make_llm().generate([SUMS[at] for at in seeds], [replace(params, seed=seed) for seed in seeds.values()])
    for at, same in zip(seeds, wanted, strict=True):
        assert_same(outputs[at], same)
    assert "replica 0 was lost: RuntimeError: a fault" in caplog.text
    assert_idle(llm, 1)


def test_a_hung_replica_is_killed_and_its_work_redone(make_replicated):
    llm, (first, _) = make_replicated(timeout=0.2)
    first.before = lambda method, *_: setattr(first, "hung", method == "work")
    outputs = llm.generate(["1+1=", "2+2="], SamplingParams(temperature=0))
    assert [output.outputs[0].text for output in outputs] == ["2", "4"]
    assert first.killed
    assert_idle(llm, 1)


def test_losing_all_is_an_error_that_names_the_cause(make_replicated):
    llm, actors = make_replicated()
    for actor in actors:
        actor.die_in("work")
    for call in (lambda: llm.generate(SUMS), llm.suspend, llm.stats):
        with pytest.raises(EngineStateError, match=r"no replica is left.*died in work"):
            call()
    llm.close()
    assert llm.engine._cluster.closed


def test_ctrl_c_aborts_the_call_and_leaves_the_replicas_usable(make_replicated, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    llm, (first, _) = make_replicated(max_num_seqs=1)

    def press(method, *_):
        if first.engine.stats().ticks == 3:
            first.before = lambda *_: None
            os.kill(os.getpid(), signal.SIGINT)

    first.before = press
    with pytest.raises(KeyboardInterrupt):
        llm.generate(SUMS, exactly(100))
    assert_idle(llm, 2)
    assert llm.generate("1+1=", SamplingParams(temperature=0))[0].outputs[0].text == "2"
    assert_idle(llm, 2)


def test_one_replica_that_cannot_load_fails_the_start(make_replicated):
    with pytest.raises(ConfigError, match="too small for one token"):
        make_replicated(each=[{}, {"kv_cache_memory_bytes": 1}])


def test_closing_closes_each_engine(make_replicated):
    llm, actors = make_replicated()
    with llm:
        pass
    assert [actor.engine._out_of_service for actor in actors] == ["the engine is closed"] * 2
    with pytest.raises(EngineStateError, match="closed"):
        llm.generate("1+1=")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 0}, "replicas must be"),
        ({"replicas": 1, "timeout": 0}, "timeout must be"),
        ({"replicas": 1, "ray_address": 6379}, "ray_address must be"),
        ({"replicas": 1}, "Install the extra 'ray': .* pip install "),
    ],
)
def test_refusals_without_ray(monkeypatch, options, message):
    monkeypatch.setattr(engine, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=message):
        ReplicatedLLM(**options)


def test_threads_get_their_own_answers(make_replicated):
    llm, _ = make_replicated()
    wanted = llm.generate(SUMS[:8], NOISY)
    with ThreadPoolExecutor(4) as pool:
        for (output,), same in zip(pool.map(lambda prompt: llm.generate(prompt, NOISY), SUMS[:8]), wanted, strict=True):
            assert_same(output, same)
    assert_idle(llm, 2)


def test_async_llm_drives_replicas_through_the_same_protocol(make_replicated):
    llm, actors = make_replicated()

    async def main():
        async with AsyncLLM.from_engine(llm.engine) as driver:
            await driver.suspend()
            await driver.update_weights(actors[0].engine.worker.folder)
            await driver.resume()
            return [output async for output in driver.generate("1+1=", SamplingParams(temperature=0))][-1]

    sample = asyncio.run(main()).outputs[0]
    assert (sample.text, sample.weight_versions[0]["version"]) == ("2", 1)
    assert_idle(llm, 2)
