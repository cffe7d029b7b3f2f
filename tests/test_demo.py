"""The demo takes sums as people type them, and is right within its stated range."""

import runpy
from itertools import islice
from pathlib import Path

import pytest

from loopserve import SamplingParams
from loopserve.text import Tokenizer
from tests.checkpoints import DEMO

TYPED = [
    "96+149-30",
    "96 + 149 - 30 =",
    "  96\t+149 -\u00a030 = \r\n",
    "96 + 149 \u2212 30 = ?",
    "96 + 149 \u2013 30",
    "What is 96 + 149 - 30?",
    "what\u2019s 96+149-30",
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(DEMO)


@pytest.mark.parametrize("text", TYPED)
def test_a_typed_sum_becomes_the_trained_form(tokenizer, text):
    assert tokenizer.encode(text) == list(b"96+149-30=")
    assert tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": text}])) == list(b"96+149-30=")


@pytest.mark.parametrize(
    "text",
    [
        "96+149-30=",
        "96+149-30=245-30",
        "215",
        "1 2 + 3",
        "2 * 3",
        "a \u2013 b",
        "so 1 + 2",
        "1 + 2 pears",
        "1 + " * 60 + "1",
    ],
)
def test_other_text_keeps_its_bytes(tokenizer, text):
    assert tokenizer.encode(text) == list(text.encode())


def test_typed_sums_get_their_answers(make_llm):
    outputs = make_llm().generate(["2 + 2 =", "2+2", *TYPED], SamplingParams(temperature=0))
    assert [output.outputs[0].text for output in outputs] == ["4", "4", *["245-30=215"] * len(TYPED)]


def test_the_demo_is_right_at_the_top_of_its_range_and_not_far_beyond(make_llm):
    example, llm = runpy.run_path(Path(__file__).parents[1] / "examples/demo_range.py"), make_llm()
    kinds, params = example["kinds"](), SamplingParams(temperature=0, max_tokens=100)

    def share_right(kind):
        return example["share_right"](llm, list(islice(kinds[kind], 20)), params)

    assert share_right("Highest total from 2500 to 3999") >= 0.95
    assert share_right("Highest total from 5000 to 5994") < 0.5
