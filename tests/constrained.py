"""Constrained requests beside a free one, for the tests of one result."""

import re
from itertools import cycle

from loopserve import SamplingParams
from tests.driving import assert_same

REGEX = "([0-9]{1,2}[+-]){3}[a-f]"
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3}
PROMPTS = ["12+34=", "96+149-30=", "512-87=", "7+8=", "40+2="]
_SETTINGS = [
    {"structured_outputs": {"regex": REGEX}, "n": 2, "logprobs": 2},
    {"structured_outputs": {"json": SCHEMA}, "exit_trace": [4, 1, 1, 4, 1, 2, 1, 1]},
    {"ignore_eos": True, "exit_threshold": 1.0},
    {"structured_outputs": {"regex": REGEX}, "exit_rule": "entropy", "exit_threshold": 0.5, "loop_logprobs": 2},
    {"structured_outputs": {"choice": ["41", "42"]}, "temperature": 0, "max_loops": 1, "loop_hidden_states": True},
]
PARAMS = [SamplingParams(**{"temperature": 1.5, "seed": 5, "max_tokens": 12} | own) for own in _SETTINGS]


def delay_masks(engine):
    """Masks are published only now and then, so most rows have to wait for theirs."""
    publish, due = engine.constraints.publish, cycle([False] * 8 + [True])
    engine.constraints.publish = lambda: publish() if next(due) else []


def assert_all_same(outputs, references, device="cpu"):
    for output, reference in zip(outputs, references, strict=True):
        assert_same(output, reference, device)
    for sample in (*outputs[0].outputs, *outputs[3].outputs):
        assert re.fullmatch(REGEX, sample.text) and sample.finish_reason == "stop"
    assert outputs[4].outputs[0].text in ("41", "42")
