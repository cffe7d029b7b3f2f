"""A constraint travels as its settings, and each replica compiles it."""

import pytest

from loopserve import InvalidRequestError, SamplingParams
from tests.constrained import PARAMS, PROMPTS, assert_all_same


def test_constrained_requests_give_what_one_engine_gives(make_replicated, make_llm):
    llm, _ = make_replicated()
    with pytest.raises(InvalidRequestError, match="the regex is invalid"):
        llm.generate("1+2=", SamplingParams(structured_outputs={"regex": "("}))
    assert_all_same(llm.generate(PROMPTS, PARAMS), make_llm().generate(PROMPTS, PARAMS))
    thinking = SamplingParams(structured_outputs={"choice": ["x"]}, max_tokens=3, temperature=0)
    assert llm.generate("<think>", thinking)[0].outputs[0].finish_reason == "length"
