import pytest
import torch

from loopserve import LLM, SamplingParams
from tests.checkpoints import write_tiny_llama
from tests.models.oracles import GREEDY, PROMPTS, assert_greedy_as

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_greedy_as_transformers(model, outputs):
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert_greedy_as(lambda ids: oracle(ids).logits, outputs)


@pytest.mark.parametrize(
    "changes",
    [{}, {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}],
    ids=["plain", "tied"],
)
def test_a_random_llama_matches_transformers(make_llm, device, tmp_path, changes):
    folder = write_tiny_llama(tmp_path, **changes)
    assert_greedy_as_transformers(folder, make_llm(folder, device).generate(PROMPTS, GREEDY))


@pytest.mark.hub
def test_smollm2_by_name_matches_transformers_and_chats():
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(SMOL, device="cpu", max_model_len=256) as llm:
        outputs = llm.generate(["Once upon a time", "def add(a, b):"], SamplingParams(temperature=0, max_tokens=24))
        (answer,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=60))
    assert_greedy_as_transformers(SMOL, [*outputs, answer])
    rendered = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert answer.prompt == rendered
    assert "Paris" in answer.outputs[0].text
    assert "<|im_end|>" not in answer.outputs[0].text
    assert answer.outputs[0].finish_reason == "stop"
