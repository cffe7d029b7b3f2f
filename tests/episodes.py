"""One episode of three turns, for every kind of engine."""

from loopserve import SamplingParams
from tests.driving import assert_same

PROMPT = [49, 50, 43, 51, 52, 61]
REPLY = [59, 55, 43, 56, 61]
TRACE = [4, 1, 4, 2, 1, 3, 2]


def params(loops=4, **changes):
    trace = [min(depth, loops) for depth in TRACE]
    settings = {"temperature": 1.5, "seed": 3, "max_tokens": 5, "ignore_eos": True, "exit_trace": trace}
    return SamplingParams(**settings | changes)


def play(llm):
    """The outputs of the turns. The last two have two samples, and the third continues the second of those."""
    loops = llm.engine.num_loops
    (first,) = llm.generate({"prompt_token_ids": PROMPT}, params(loops))
    (second,) = llm.generate(first.continuation(REPLY), params(loops, n=2))
    (third,) = llm.generate(second.continuation(REPLY[:1], index=1), params(loops, n=2, logprobs=2))
    return first, second, third


def assert_same_turns(found, wanted, device="cpu"):
    for output, reference in zip(found, wanted, strict=True):
        assert_same(output, reference, device)
        assert output.continuation() == reference.continuation()
