"""A request has one result with packed weights, which an update replaces only with others of their format."""

from itertools import cycle

import pytest
import torch

from loopserve import CheckpointError
from tests.driving import assert_same, force_drafts
from tests.engine.test_int8 import PROMPTS, on, params
from tests.engine.test_one_result import ALONE
from tests.models.test_fp8 import read
from tests.packed import FORMATS, widened, write_packed

CASES = [*(("simulated", name) for name in FORMATS), ("cpu", "mixed")]
CASES.append(pytest.param("cuda", "mixed", marks=pytest.mark.gpu))  # it has every format, and a packed head


@pytest.mark.parametrize(("device", "formats"), CASES)
def test_one_result_through_drafts_and_every_suspend(make_llm, tmp_path, device, formats):
    folder = write_packed(tmp_path / "packed", formats)
    settings = [params(index, max_tokens=12, exit_trace=[2, 1, 2] * 4) for index in range(len(PROMPTS))]
    wanted = make_llm(folder, **on(device), **ALONE).generate(PROMPTS, settings)
    engine = force_drafts(make_llm(folder, **on(device), speculate=True), block=3).engine
    for prompt, setting in zip(PROMPTS, settings, strict=True):
        engine.add_request(prompt, prompt, setting)
    modes = cycle([("offload", "offload"), ("persist", "offload"), ("recompute", "discard"), ("offload", "keep")])
    found, suspends = {}, 0
    while engine.has_unfinished_requests():
        for _ in range(3):
            found |= {output.request_id: output for output in engine.step() if output.finished}
        if (suspends := suspends + 1) <= 4:
            kv, weights = next(modes)
            engine.suspend(kv, weights=weights)
            if weights == "discard":
                engine.update_weights(folder)
            engine.resume()
    for prompt, output in zip(PROMPTS, wanted, strict=True):
        assert_same(found[prompt], output, device)
    assert suspends >= 4 and engine.stats().guesses_made > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_format_at_once_scores_as_its_widened_weights_do(make_llm, tmp_path, device):
    folder = write_packed(tmp_path / "packed", "mixed")
    llms = make_llm(folder, **on(device), **ALONE), make_llm(widened(folder))
    outputs = (llm.generate(PROMPTS[0] * 4, params(0, max_tokens=1, prompt_logprobs=0))[0] for llm in llms)
    found, wanted = (
        [each[token].logprob for token, each in zip(out.prompt_token_ids[1:], out.prompt_logprobs[1:], strict=True)]
        for out in outputs
    )
    assert found == pytest.approx(wanted, abs=0.15 if device == "cuda" else 1e-4)


def test_an_update_takes_the_same_formats_and_refuses_others_before_it_writes(make_llm, tmp_path):
    old, new = write_packed(tmp_path / "old", "mixed"), write_packed(tmp_path / "new", "mixed", seed=1)
    llm, wanted = make_llm(old), make_llm(new).generate(PROMPTS[0], params(0, max_tokens=4))[0]
    tensors = read(new)
    for source in (widened(new), write_packed(tmp_path / "other", "int4"), tensors):
        with pytest.raises(CheckpointError, match=r"the engine holds .* does not round other weights"):
            llm.engine.update_weights(source)
    with pytest.raises(CheckpointError, match="takes no stream"):
        llm.engine.update_weights(iter(tensors.items()))
    assert llm.engine.stats().weight_version == 0
    llm.engine.update_weights({"model.norm.weight": torch.zeros(128)})
    llm.engine.update_weights(new)
    assert_same(llm.generate(PROMPTS[0], params(0, max_tokens=4))[0], wanted)


def test_an_engine_without_packed_weights_takes_a_packed_checkpoint_widened(make_llm, tmp_path):
    llm, new = make_llm(widened(write_packed(tmp_path / "old", "int4"))), write_packed(tmp_path / "new", "mixed")
    llm.engine.update_weights(new)
    assert_same(*(each.generate(PROMPTS[0], params(0, max_tokens=4))[0] for each in (llm, make_llm(new))))


def test_a_packed_model_changes_its_loops(make_llm, tmp_path):
    folder, loops = write_packed(tmp_path / "packed", "mixed", "qwen3"), {"loop_layers": [0, 1], "num_loops": 3}
    llm = make_llm(folder)
    llm.engine.change_loops(loops)
    fresh = make_llm(folder, **loops)
    assert_same(*(each.generate(PROMPTS[0], params(0, max_tokens=4))[0] for each in (llm, fresh)))
