import math

import numpy as np
import pytest
import torch

from loopserve import LLM, ConfigError, DeviceMemoryError, InvalidRequestError, SamplingParams
from tests.checkpoints import OURO_RANDOM
from tests.doubles import SimulatedGpu
from tests.driving import finish

GREEDY = SamplingParams(temperature=0, max_tokens=20)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in ("temperature", "top_p", "min_p", "exit_threshold", "max_tokens")),
        *(("temperature", value) for value in (-1, math.inf, "1", True, 10**400)),
        *(("stop", value) for value in ([""], [1], 5, ["x"] * 257, "x" * 5000)),
        *(("logit_bias", value) for value in ([1], {"x": 1}, {1: 101}, {1: math.nan}, dict.fromkeys(range(1025), 1))),
        ("presence_penalty", 3),
        ("frequency_penalty", math.nan),
        ("repetition_penalty", 0),
        ("top_p", 0),
        ("top_k", -2),
        ("top_k", 1.5),
        ("n", 0),
        ("n", 10**6),
        ("seed", 2**64),
        ("max_tokens", 0),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("exit_threshold", 1.01),
        ("min_loops", 0),
        ("exit_delay", -1),
        ("exit_trace", [4, 2.5]),
        ("stop_token_ids", [-1]),
        ("ignore_eos", "no"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        SamplingParams(**{name: value})


BAD_REQUESTS = [
    ("", {}, "empty"),
    ([], {}, "empty"),
    ("1" * 2048, {}, "too long.*2048 tokens"),
    ("1" * 10**7, {}, "too long.*characters"),
    ("1" * 150, {}, "never fit"),
    ("1+1=", {"max_tokens": 200}, "never fit"),
    ("\ud800", {}, "surrogate"),
    ([1, 264], {}, "from 0 to 263, got 264"),
    ([-1], {}, "token id"),
    ([1.0], {}, "token id"),
    ([True], {}, "token id"),
    (None, {}, "a prompt must be"),
    ({"prompt": 5}, {}, "string"),
    ({"text": "1"}, {}, "keys"),
    ({"prompt": "1", "messages": []}, {}, "keys"),
    ({"prompt": "1", "cache_salt": 3}, {}, "cache_salt"),
    ("1", {"logit_bias": {264: 1}}, "logit_bias"),
    ("1", {"max_loops": 5}, "max_loops"),
    ("1", {"min_loops": 5}, "min_loops"),
    ("1", {"exit_trace": [4, 3], "max_loops": 2}, r"exit_trace\[1\]"),
    ("1", {"stop_token_ids": [264]}, "stop_token_ids"),
]


def test_a_refused_request_changes_nothing(make_llm):
    engine = make_llm(kv_cache_memory_bytes=400 * 2048).engine
    engine.add_request("running", "96+149-30=", GREEDY)
    engine.step()
    before = engine.stats()
    for prompt, settings, cause in BAD_REQUESTS:
        with pytest.raises(InvalidRequestError, match=cause):
            engine.add_request("bad", prompt, SamplingParams(**{"max_tokens": 5} | settings))
    with pytest.raises(InvalidRequestError, match="already in use"):
        engine.add_request("running", "1+1=", GREEDY)
    assigned = SamplingParams()
    assigned.temperature = math.nan
    with pytest.raises(InvalidRequestError, match="temperature"):
        engine.add_request("bad", "1+1=", assigned)
    assert engine.stats() == before
    assert {name: output.outputs[0].text for name, output in finish(engine).items()} == {"running": "245-30=215"}


def test_a_batch_is_checked_before_any_of_it_runs(make_llm):
    llm = make_llm()
    with pytest.raises(InvalidRequestError, match="prompt 1: the prompt is empty"):
        llm.generate(["1+1=", ""])
    with pytest.raises(InvalidRequestError, match="2 prompts and 1 sets"):
        llm.generate(["1+1=", "2+2="], [GREEDY])
    assert (llm.engine.stats().ticks, llm.engine.stats().waiting) == (0, 0)
    assert llm.generate([]) == []


def test_prompts_in_every_form(make_llm):
    llm, ids = make_llm(), list(b"12+34=")
    forms = ["12+34=", {"prompt": "12+34="}, ids, {"prompt_token_ids": np.array(ids)}, torch.tensor(ids), tuple(ids)]
    outputs = llm.generate(iter(forms), GREEDY) + [llm.generate(form, GREEDY)[0] for form in forms]
    outputs += llm.chat([[{"role": "user", "content": "12 + 34"}]] * 2, GREEDY, use_tqdm=True)
    assert [(output.prompt_token_ids, output.outputs[0].text) for output in outputs] == [(ids, "46")] * 14


def test_a_checkpoint_without_a_tokenizer_takes_and_returns_ids(make_llm):
    llm = make_llm(OURO_RANDOM)
    (sample,) = llm.generate([1, 2], SamplingParams(max_tokens=3, ignore_eos=True)).pop().outputs
    assert (sample.text, len(sample.token_ids)) == ("", 3)
    for prompt, stop in (("hi", []), ([1, 2], ["x"])):
        with pytest.raises(InvalidRequestError, match="needs a tokenizer"):
            llm.generate(prompt, SamplingParams(stop=stop))


def test_the_context_cuts_an_output_short_and_adapts_to_the_pool(make_llm):
    endless = SamplingParams(max_tokens=None, ignore_eos=True)
    (sample,) = make_llm(max_model_len=10).generate("1+2=", SamplingParams(ignore_eos=True))[0].outputs
    assert (len(sample.token_ids), sample.finish_reason) == (6, "length")
    llm = make_llm(kv_cache_memory_bytes=40 * 2048)
    assert (llm.engine.stats().records_total, llm.engine.max_model_len) == (40, 11)
    assert len(llm.generate("1+2=", endless)[0].outputs[0].token_ids) == 7


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("device", "cuda:99"),
        ("dtype", "int8"),
        ("max_num_seqs", 0),
        ("max_model_len", 5000),
        ("gpu_memory_utilization", math.nan),
        ("kv_cache_memory_bytes", 100),
        ("kv_layout", "paged"),
        ("load_format", "pickle"),
        ("speculate", "yes"),
        ("tensor_parallel_size", 0),
        ("rank_timeout", 0),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ConfigError, match=name):
        LLM("demo", **{name: value})


def test_a_start_that_runs_out_of_memory_gives_back_what_it_took(make_llm):
    card = SimulatedGpu()
    card.size = 20 * 2**20
    with pytest.raises(DeviceMemoryError, match="out of memory"):
        make_llm(device=card, kv_cache_memory_bytes=2**25)
    assert (len(card.regions), card.used) == (2, 0)
