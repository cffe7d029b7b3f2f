import pytest

from loopserve.checkpoint import locate
from loopserve.text import Tokenizer


@pytest.mark.hub
def test_smollm2_agrees_with_transformers():
    from transformers import PreTrainedTokenizerFast

    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizer, oracle = Tokenizer.load(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": "user", "content": "Is  2 + 2 = 4? 語😀"}]
    prompt = tokenizer.render_chat(messages)
    assert prompt == oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.encode(prompt) == oracle.encode(prompt)
    assert tokenizer.end_of_turn_ids == {oracle.convert_tokens_to_ids("<|im_end|>")}
    every_token = list(range(len(oracle)))
    assert tokenizer.decode(every_token) == oracle.backend_tokenizer.decode(every_token)
