"""Looking at every rank, and at processes."""

import time

import psutil
import pytest

from loopserve import SamplingParams
from tests.checkpoints import expected, prompts_and_params
from tests.executor.worker import observe

TP2, PP2, TP2_PP2 = (2, 1), (1, 2), (2, 2)
LAYOUTS = [pytest.param(TP2, id="tp2"), pytest.param(PP2, id="pp2"), pytest.param(TP2_PP2, id="tp2-pp2")]
PROMPT = "how many loops?!"  # no sum, so that the demo is unsure and its log-probabilities show any change


def endless(tokens=8, **changes):
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "seed": 1} | changes)


def start(engine, steps=9, **requests):
    for name, params in requests.items():
        engine.add_request(name, PROMPT, params)
    for _ in range(steps):
        engine.step()


def call_ranks(engine, own, *words):
    with engine.worker.platform.active():
        engine.worker.runner.finish_ticks()
    return engine.executor.group.call(own, *words)


def on_ranks(engine, name):
    """One entry of each rank's state."""
    states = call_ranks(engine, lambda: observe(engine.worker), "observe")
    return [state.get(name) for state in states]


def on_all(engine, name):
    """The entry, which must be the same on every rank."""
    first, *others = on_ranks(engine, name)
    assert others == [first] * (engine.config.ranks - 1), name
    return first


def fail_once(engine, rank, path, error="DeviceMemoryError"):
    call_ranks(engine, lambda: None, "fail_once", rank, path, error)


def assert_matches_fixture(llm, name):
    cases = expected(name)["cases"]
    for output, case in zip(llm.generate(*prompts_and_params(cases)), cases, strict=True):
        (sample,) = output.outputs
        assert (sample.token_ids, sample.exit_depths) == (case["token_ids"], case["exit_depths"])
        assert sample.token_logprobs == pytest.approx(case["logprobs"], abs=1e-3)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes, seconds=5):
    deadline = time.monotonic() + seconds
    while any(map(alive, processes)):
        assert time.monotonic() < deadline, "a process was left behind"
        time.sleep(0.05)
