"""Only rank 0 sees masks, and the other ranks follow it."""

import pytest

from tests.constrained import PARAMS, PROMPTS, assert_all_same, delay_masks


@pytest.mark.parametrize("layout", [(2, 1), (1, 2)], ids=["tensor", "pipeline"])
def test_constrained_requests_give_what_one_device_gives(make_group, make_llm, layout):
    wanted = make_llm().generate(PROMPTS, PARAMS)
    with make_group(layout) as llm:
        delay_masks(llm.engine)
        assert_all_same(llm.generate(PROMPTS, PARAMS), wanted)
