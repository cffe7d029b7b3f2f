"""Random calls on a simulated GPU, against the audit and each request run alone."""

from collections import Counter
from random import Random

import pytest

from loopserve import SamplingParams
from tests.driving import assert_same

RECORD_BYTES = 2048
IDS = "abcdef"
PROMPTS = ("12+34=", "12+345-6=", "12+345-60+7=", "96+149-30=", "5")
SETTINGS = (
    {"temperature": 0},
    {"n": 3, "max_tokens": 6},
    {"exit_delay": 1, "stop": ["=", "1"]},
    {"exit_trace": [4, 1, 1, 4, 2, 1]},
    {"max_loops": 2, "ignore_eos": False},
    {"prompt_logprobs": 1, "n": 2},
)


class Driver:
    def __init__(self, engine, oracle, random):
        self.engine, self.oracle, self.random = engine, oracle, random
        self.unfinished, self.streams, self.events = {}, {}, Counter()

    def submit(self):
        if free := [name for name in IDS if name not in self.unfinished]:
            name, prompt = self.random.choice(free), self.random.choice(PROMPTS)
            params, self.unfinished[name] = self.oracle(prompt, self.random.randrange(len(SETTINGS)))
            self.streams[name] = [[] for _ in range(params.n)]
            self.engine.add_request(name, {"prompt": prompt, "cache_salt": self.random.choice((None, "salt"))}, params)

    def abort(self):
        name = self.random.choice(IDS)
        output = self.engine.abort_request(name)
        assert (output is not None) == (name in self.unfinished)
        if output is not None:
            assert output.finished
            self.events["aborts"] += 1
            self.check(output)

    def step(self):
        for output in self.engine.step():
            self.check(output)

    def evict(self):
        before = self.engine.stats().records_cached
        if self.random.random() < 0.3:
            self.engine.reset_prefix_cache()
        else:
            self.engine.scheduler.kv.prefix_cache.evict(self.random.randint(1, 30))
        self.events["evictions"] += self.engine.stats().records_cached < before

    def check(self, output):
        name = output.request_id
        wanted = self.unfinished.pop(name) if output.finished else self.unfinished[name]
        for sample, whole, stream in zip(output.outputs, wanted.outputs, self.streams[name], strict=True):
            stream += sample.new_token_ids
            assert stream == sample.token_ids == whole.token_ids[: len(stream)]
            assert sample.exit_depths == whole.exit_depths[: len(stream)]
        if output.finished and all(sample.finish_reason != "abort" for sample in output.outputs):
            assert_same(output, wanted)
            assert [top and top.keys() for top in output.prompt_logprobs or ()] == [
                top and top.keys() for top in wanted.prompt_logprobs or ()
            ]
            self.events["finished"] += 1


@pytest.fixture
def oracle(make_llm):
    llm, known = make_llm(max_num_seqs=1, enable_prefix_caching=False), {}

    def oracle(prompt, index):
        params = SamplingParams(
            **{"temperature": 1.5, "seed": index, "max_tokens": 9, "ignore_eos": True} | SETTINGS[index]
        )
        if (prompt, index) not in known:
            (known[prompt, index],) = llm.generate(prompt, params)
        return params, known[prompt, index]

    return oracle


@pytest.mark.parametrize(
    ("seed", "layout", "chunk", "route"),
    [(0, "alias", 96, "mapped"), (1, "alias", 5, "copy"), (2, "copy", 11, "mapped")],
)
def test_random_calls_keep_every_invariant_and_every_result(make_llm, oracle, seed, layout, chunk, route):
    engine = make_llm(
        device="simulated",
        max_num_seqs=5,
        kv_cache_memory_bytes=130 * RECORD_BYTES,
        kv_layout=layout,
        max_num_batched_tokens=chunk,
        command_route=route,
    ).engine
    random = Random(seed)
    driver = Driver(engine, oracle, random)
    for call in random.choices((driver.submit, driver.abort, driver.step, driver.evict), (12, 4, 76, 8), k=600):
        call()
        assert engine.has_unfinished_requests() == bool(driver.unfinished)
        if random.random() < 0.3:  # an audit runs the queued ticks, which would hide a buffer rewritten too soon
            engine.audit()
    while driver.unfinished:
        driver.step()

    stats = engine.stats()
    assert (stats.slots_used, stats.records_free + stats.records_cached) == (0, stats.records_total)
    assert stats.preemptions and stats.prefix_hit_tokens and not stats.eager_ticks
    assert min(driver.events[name] for name in ("aborts", "evictions", "finished")) >= 3, driver.events
