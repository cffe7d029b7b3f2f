"""One `LLM`, called from several threads at once."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from loopserve import SamplingParams
from loopserve.errors import EngineStateError, InvalidRequestError
from tests.driving import assert_same, finish, stall

SUMS = [f"{number * 13}+{number * 7}-{number}=" for number in range(1, 17)]
NOISY = SamplingParams(n=2, seed=3, temperature=1.5, max_tokens=10, ignore_eos=True, exit_threshold=0.6, logprobs=2)
LONG = SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
PATIENCE = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.001)


@pytest.mark.parametrize("threads", [2, 8])
def test_concurrent_calls_get_their_own_answers(make_llm, device, threads):
    llm = make_llm(device=device)
    wanted = llm.generate(SUMS, NOISY)
    with ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(lambda prompt: llm.generate(prompt, NOISY)[0], SUMS, timeout=PATIENCE))
    for output, same in zip(found, wanted, strict=True):
        assert_same(output, same, device)
    assert len({output.request_id for output in found}) == len(SUMS)
    assert not llm.engine.callers and llm.engine.stats().slots_used == 0


def test_a_later_call_joins_the_batch_of_an_earlier_one_which_close_then_ends(make_llm):
    llm = make_llm()
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(llm.generate, SUMS[0], SamplingParams(max_tokens=1000, ignore_eos=True))
        until(lambda: llm.engine.stats().slots_used)
        assert llm.generate("1+1=", SamplingParams(temperature=0))[0].outputs[0].text == "2"
        assert llm.engine.stats().slots_used == 1 and not long.done()
        llm.engine.add_request("never stepped", "1+1=")
        llm.close()
        with pytest.raises(EngineStateError, match="closed"):
            long.result(PATIENCE)


def test_a_bad_call_leaves_the_others_alone(make_llm):
    llm = make_llm()
    with ThreadPoolExecutor(2) as pool:
        good, bad = pool.submit(llm.generate, SUMS, NOISY), pool.submit(llm.generate, ["1+1=", ""])
        assert isinstance(bad.exception(PATIENCE), InvalidRequestError)
        assert {len(sample.token_ids) for output in good.result(PATIENCE) for sample in output.outputs} == {10}


@pytest.mark.parametrize("mode", ["offload", "recompute"])
def test_a_call_waits_out_another_threads_suspend(make_llm, device, mode):
    llm = make_llm(device=device)
    (wanted,) = llm.generate(SUMS[0], LONG)
    ticks = None
    stalled = stall(llm.engine, until=lambda: ticks)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, SUMS[0], LONG)
        assert stalled.wait(PATIENCE)
        llm.engine.suspend(mode)
        ticks = llm.engine.stats().ticks
        time.sleep(0.05)
        assert not call.done() and llm.engine.stats().ticks == ticks
        with pytest.raises(EngineStateError, match="suspended"):
            llm.generate("1+1=")
        llm.engine.resume()
        assert_same(call.result(PATIENCE)[0], wanted, device)


def test_the_step_api_takes_turns_with_generate_and_sees_only_its_own_requests(make_llm, device):
    llm = make_llm(device=device)
    wanted = llm.generate(SUMS, NOISY)
    for index, prompt in enumerate(SUMS[:8]):
        llm.engine.add_request(str(index), prompt, NOISY)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, SUMS[8:], NOISY)
        stepped = finish(llm.engine)
        assert sorted(stepped) == list("01234567")
        for output, same in zip([*map(stepped.get, "01234567"), *call.result(PATIENCE)], wanted, strict=True):
            assert_same(output, same, device)


def test_threads_that_all_step_share_the_outputs_and_lose_none(make_llm):
    engine, start = make_llm().engine, threading.Barrier(4)

    def add_and_step(index):
        start.wait(PATIENCE)
        engine.add_request(str(index), SUMS[index], NOISY)
        return list(finish(engine))

    with ThreadPoolExecutor(4) as pool:
        finished = [name for names in pool.map(add_and_step, range(4), timeout=PATIENCE) for name in names]
    assert sorted(finished) == list("0123")


def test_a_call_that_is_interrupted_twice_leaves_its_requests_to_the_next_turn(make_llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = make_llm()
    results = llm.engine.generate(SUMS[:2], [SamplingParams(max_tokens=1), LONG])
    next(results)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine, "_cancel_abandoned", interrupt)  # as while it waits for another thread
        results.throw(KeyboardInterrupt)
    gc.collect()
    assert llm.engine.stats().slots_used == 1
    assert llm.generate("1+1=", SamplingParams(temperature=0))[0].outputs[0].text == "2"
    assert llm.engine.stats().slots_used == 0 and not llm.engine._abandoned


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP keeps a pool for each thread")
@pytest.mark.parametrize("call", ["load", "generate"])
def test_a_call_leaves_no_openmp_pool_to_slow_the_next_thread(make_llm, call):
    work = make_llm if call == "load" else partial(make_llm().generate, SUMS[0])

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def work_with_a_pool():
        torch.set_num_threads(3)  # the first call also starts threads that are not OpenMP's
        before = threads()
        torch.ones(2**20).sum()
        pool = threads() - before
        work()
        return pool, torch.get_num_threads()

    configured = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as caller:  # its thread lives on, and would keep its pool
            pool, num_threads = caller.submit(work_with_a_pool).result()
            assert (len(pool), num_threads) == (2, 3)
            until(lambda: not pool & threads())
    finally:
        torch.set_num_threads(configured)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_with_one_thread_does_not_wait_for_its_parents_openmp_pool():
    code = """
import multiprocessing, signal, torch
from loopserve import LLM

def child():
    signal.alarm(30)
    torch.set_num_threads(1)
    LLM("demo", device="cpu").close()

torch.set_num_threads(2)
torch.ones(2**20).sum()
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
raise SystemExit(process.exitcode)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
