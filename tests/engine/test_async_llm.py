"""`AsyncLLM`: streams, aborts, and control calls under requests that are in flight."""

import asyncio
import gc
import subprocess
import sys
import weakref
from contextlib import aclosing

import pytest
import torch

from loopserve import LLM, AsyncLLM, SamplingParams
from loopserve.errors import CheckpointError, ConfigError, EngineDeadError, EngineStateError, InvalidRequestError
from tests.conftest import SMALL
from tests.driving import assert_same, stall

SUM, WORKING = "96+149-30=", "245-30=215"
GREEDY = SamplingParams(temperature=0)
ENDLESS = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True)
NOISY = SamplingParams(n=2, seed=3, temperature=1.5, max_tokens=12, ignore_eos=True, exit_threshold=0.6, logprobs=2)


@pytest.fixture
def run(make_llm):
    """Runs a coroutine function with an `AsyncLLM`."""

    def run(scenario, device="cpu", **options):
        async def main():
            async with AsyncLLM.from_engine(make_llm(device=device, **options).engine) as llm:
                return await asyncio.wait_for(scenario(llm), 60)

        return asyncio.run(main())

    return run


async def last(outputs):
    return [output async for output in outputs][-1]


def versions_of(sample):
    return {span["version"] for span in sample.weight_versions}


async def settled(llm):
    """The engine's counters, once its thread has run everything that was queued."""
    await llm.resume_generation()
    return llm.engine.stats()


async def assert_idle(llm):
    stats = await settled(llm)
    assert (stats.slots_used, stats.waiting) == (0, 0)
    assert stats.records_free + stats.records_cached == stats.records_total
    assert not llm.engine.has_unfinished_requests() and not llm._open


@pytest.mark.parametrize("streaming", [False, True])
def test_a_reader_that_waits_for_the_end_costs_no_output_for_each_token(run, streaming):
    async def scenario(llm):
        request, lengths = llm.engine.prepare_request("a", SUM, GREEDY), []
        report = request.report
        request.report = lambda: lengths.append(request.samples[0].generated) or report()
        with llm.open_stream([request], streaming) as stream:
            is_last = False
            while not is_last:
                outputs, is_last = await stream.read()
        return lengths, outputs[0].outputs[0]

    lengths, sample = run(scenario)
    assert sample.text == WORKING
    assert lengths == (list(range(1, len(WORKING) + 2)) if streaming else [1, len(WORKING) + 1])


def test_it_loads_answers_and_closes_its_engine():
    async def main():
        async with AsyncLLM("demo", device="cpu", **SMALL) as llm:
            output = await last(llm.generate(SUM, GREEDY, request_id="mine"))
        assert (output.request_id, output.outputs[0].text, output.finished) == ("mine", WORKING, True)
        assert not llm._thread._thread.is_alive() and not llm.is_running
        with pytest.raises(EngineStateError, match="closed"):
            llm.engine.check_health()
        with pytest.raises(EngineDeadError, match="closed"):
            await last(llm.generate(SUM))
        await llm.close()

    asyncio.run(main())


def test_concurrent_streams_give_what_llm_gives(run, make_llm, device):
    prompts = [f"{number}+{number * 7}=" for number in range(10)]

    async def scenario(llm):
        outputs = await asyncio.gather(*(last(llm.generate(prompt, NOISY)) for prompt in prompts))
        await assert_idle(llm)
        return outputs

    for output, wanted in zip(run(scenario, device), make_llm(device=device).generate(prompts, NOISY), strict=True):
        assert_same(output, wanted, device)


def test_a_slow_reader_gets_fewer_outputs_whose_new_fields_miss_nothing(run):
    async def scenario(llm):
        outputs = []
        async for output in llm.generate(SUM, NOISY):
            outputs.append(output)
            while llm.engine.has_unfinished_requests():
                await asyncio.sleep(0.01)
        return outputs

    outputs = run(scenario)
    assert len(outputs) < 12 and [output.finished for output in outputs].count(True) == 1
    for index, sample in enumerate(outputs[-1].outputs):
        assert [token for output in outputs for token in output.outputs[index].new_token_ids] == sample.token_ids
        assert "".join(output.outputs[index].new_text for output in outputs) == sample.text
        assert len(sample.token_ids) == 12


def test_abort_ends_the_stream_and_frees_the_id_at_once(run):
    async def scenario(llm):
        outputs = llm.generate(SUM, ENDLESS, "one")
        await anext(outputs)
        with pytest.raises(InvalidRequestError, match="already in use"):
            await anext(llm.generate(SUM, GREEDY, "one"))
        await llm.abort("one")
        await llm.abort("nobody")
        again = asyncio.create_task(last(llm.generate(SUM, GREEDY, "one")))
        assert (await last(outputs)).outputs[0].finish_reason == "abort"
        assert (await again).outputs[0].text == WORKING
        await assert_idle(llm)

    run(scenario)


def test_an_abort_that_comes_while_the_prompt_is_tokenised_is_not_lost(run):
    async def scenario(llm):
        task = asyncio.create_task(last(llm.generate(SUM, ENDLESS, "early")))
        await asyncio.sleep(0)
        await llm.abort("early")
        assert (await task).outputs[0].finish_reason == "abort"
        await assert_idle(llm)

    run(scenario)


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_a_reader_that_leaves_aborts_its_request(run, how):
    async def scenario(llm):
        outputs = llm.generate(SUM, ENDLESS)
        await anext(outputs)
        assert (await settled(llm)).slots_used == 1
        if how == "cancel":
            task = asyncio.create_task(last(outputs))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        elif how == "close":
            await outputs.aclose()
        else:
            del outputs
            while llm._open:  # asyncio closes a dropped generator in a task of its own
                await asyncio.sleep(0)
        await assert_idle(llm)
        assert llm.engine.stats().decoded_tokens < 1000

    run(scenario)


def test_a_bad_request_raises_in_its_own_stream_only(run):
    async def scenario(llm):
        streams = llm.generate("", GREEDY), llm.generate(SUM, GREEDY, request_id=7), llm.generate(SUM, GREEDY)
        empty, numbered, good = await asyncio.gather(*map(last, streams), return_exceptions=True)
        assert isinstance(empty, InvalidRequestError) and "empty" in str(empty)
        assert isinstance(numbered, InvalidRequestError) and "request_id" in str(numbered)
        assert good.outputs[0].text == WORKING
        await assert_idle(llm)

    run(scenario)


@pytest.mark.parametrize("mode", ["persist", "offload", "recompute"])
def test_streams_carry_on_after_a_suspend(run, make_llm, device, mode):
    params = SamplingParams(seed=1, temperature=1.5, max_tokens=24, ignore_eos=True, exit_threshold=0.6)

    async def scenario(llm):
        before, early = None, llm.generate(SUM, params)
        stall(llm.engine, until=lambda: before)
        await anext(early)
        await llm.suspend(mode)
        before = llm.engine.stats()
        assert llm.is_suspended and not llm.is_running and before.slots_used + before.waiting == 1
        late = asyncio.create_task(last(llm.generate("1+2=", params)))
        while llm.stats().waiting == before.waiting:
            await asyncio.sleep(0.001)
        assert llm.engine.stats().ticks == before.ticks
        await llm.resume()
        outputs = await last(early), await late
        assert llm.engine.stats().graph_captures == before.graph_captures
        await assert_idle(llm)
        return outputs

    wanted = make_llm(device=device).generate([SUM, "1+2="], params)
    for output, same in zip(run(scenario, device), wanted, strict=True):
        assert_same(output, same, device)


@pytest.mark.parametrize(
    ("mode", "reason", "versions"), [("keep", "length", {0, 1}), ("wait", "length", {0}), ("abort", "abort", {0})]
)
def test_an_update_keeps_waits_for_or_aborts_open_requests(run, device, mode, reason, versions):
    async def scenario(llm):
        stall(llm.engine, until=lambda: not llm._thread.admitting or llm.engine.stats().weight_version)
        outputs = llm.generate(SUM, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
        await anext(outputs)
        await llm.update_weights({"model.norm.weight": llm.engine.worker.spec.stages[0].norm * 1.01}, mode=mode)
        sample = (await last(outputs)).outputs[0]
        assert (sample.finish_reason, versions_of(sample)) == (reason, versions)
        assert versions_of((await last(llm.generate(SUM, GREEDY))).outputs[0]) == {1}
        await assert_idle(llm)

    run(scenario, device)


def test_a_refused_call_costs_no_request(run):
    async def scenario(llm):
        async with aclosing(llm.generate(SUM, ENDLESS)) as outputs:
            await anext(outputs)
            with pytest.raises(CheckpointError, match="nothing"):
                await llm.update_weights({"nothing": torch.ones(1)}, mode="abort")
            with pytest.raises(ConfigError, match="mode"):
                await llm.suspend("sideways")
            with pytest.raises(ConfigError, match="mode"):
                await llm.pause_generation(mode="sideways")
            assert llm.is_running and not (await anext(outputs)).finished

    run(scenario)


def test_pause_and_sleep_hold_requests_until_both_are_undone(run):
    async def scenario(llm):
        await llm.pause_generation()
        await llm.sleep(level=1)
        task = asyncio.create_task(last(llm.generate(SUM, GREEDY)))
        assert await llm.is_paused() and await llm.is_sleeping()
        await llm.wake_up()
        assert not llm.is_suspended and not llm.is_running and llm.engine.stats().ticks == 0
        await llm.resume_generation()
        assert (await task).outputs[0].text == WORKING

    run(scenario)


def test_requests_are_refused_while_discarded_weights_are_missing(run):
    async def scenario(llm):
        await llm.sleep(level=2)
        await llm.wake_up()
        with pytest.raises(EngineStateError, match="weights are incomplete"):
            await last(llm.generate(SUM, GREEDY))
        await llm.update_weights(llm.engine.worker.folder)
        assert (await last(llm.generate(SUM, GREEDY))).outputs[0].text == WORKING

    run(scenario)


@pytest.mark.parametrize("suspended", [False, True])
def test_close_ends_open_streams_with_an_error(run, suspended):
    async def scenario(llm):
        outputs = llm.generate(SUM, ENDLESS)
        await anext(outputs)
        if suspended:
            await llm.suspend()
        await llm.close()
        with pytest.raises(EngineDeadError, match="closed"):
            await last(outputs)
        assert not llm.engine.has_unfinished_requests()

    run(scenario)


def test_a_fault_reaches_every_stream_and_later_calls(run):
    async def scenario(llm):
        streams = [llm.generate(SUM, ENDLESS) for _ in range(3)]
        await asyncio.gather(*map(anext, streams))
        llm.engine.executor.launch = lambda _: 1 / 0
        results = await asyncio.gather(*map(last, streams), return_exceptions=True)
        assert all(isinstance(result, EngineDeadError) for result in results)
        assert "ZeroDivisionError" in llm.failure
        with pytest.raises(EngineDeadError):
            await llm.resume()

    run(scenario)


def test_one_event_loop_may_follow_another_but_not_run_beside_it(make_llm):
    llm = AsyncLLM.from_engine(make_llm().engine)

    async def answer():
        return (await last(llm.generate(SUM, GREEDY))).outputs[0].text

    async def beside():
        await answer()
        with pytest.raises(EngineStateError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, answer())
        await llm.close()

    assert [asyncio.run(answer()) for _ in range(2)] == [WORKING] * 2
    asyncio.run(beside())


def test_a_dropped_one_stops_its_thread(make_llm):
    llm = AsyncLLM.from_engine(make_llm().engine)
    asyncio.run(last(llm.generate(SUM, GREEDY)))
    thread, gone = llm._thread._thread, weakref.ref(llm)
    del llm
    gc.collect()
    thread.join(60)
    assert gone() is None and not thread.is_alive()


def test_it_refuses_the_options_that_llm_refuses():
    for kind in (LLM, AsyncLLM):
        with pytest.raises(ConfigError, match="max_num_seqs"):
            kind("demo", max_num_seqs=0)


def test_a_direct_suspend_and_resume_of_its_engine_only_hold_requests(run):
    async def scenario(llm):
        llm.engine.suspend()
        task = asyncio.create_task(last(llm.generate(SUM, GREEDY)))
        while llm.is_running:
            await asyncio.sleep(0.001)
        assert llm.failure is None and not task.done()
        llm.engine.resume()
        assert (await task).outputs[0].text == WORKING
        await llm.sleep(level=2)
        await llm.wake_up()
        llm.engine.update_weights(llm.engine.worker.folder)
        assert (await last(llm.generate(SUM, GREEDY))).outputs[0].text == WORKING

    run(scenario)


def test_a_program_that_never_closes_it_stops_its_thread_before_the_interpreter_ends():
    program = """
import asyncio, atexit, threading
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
from loopserve import AsyncLLM, SamplingParams
llm = AsyncLLM("demo", device="cpu", max_num_seqs=2)
outputs = llm.generate("1+1=", SamplingParams(max_tokens=2000, ignore_eos=True))
asyncio.new_event_loop().run_until_complete(anext(outputs))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0 and "MainThread" in result.stdout and "loopserve" not in result.stdout, result


def test_abort_takes_several_ids_and_calls_take_vllms_keywords(run):
    async def scenario(llm):
        streams = [llm.generate(SUM, ENDLESS, name, priority=0, trace_headers=None) for name in "abc"]
        for stream in streams:
            await anext(stream)
        await llm.abort(["a", "unknown"])
        await llm.abort(name for name in "bc")
        assert [(await last(stream)).outputs[0].finish_reason for stream in streams] == ["abort"] * 3
        assert await llm.reset_prefix_cache(reset_running_requests=False, reset_connector=False)
        await llm.sleep(0, reset_connector=True)
        with pytest.raises(InvalidRequestError, match="priority is not supported"):
            await anext(llm.generate(SUM, priority=1))

    run(scenario)
