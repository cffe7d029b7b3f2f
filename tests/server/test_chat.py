from itertools import combinations

import pytest

from loopserve.text.reasoning import ReasoningSplitter
from tests.server.harness import WORKING


def test_a_chat_with_content_parts_and_logprobs(demo):
    messages = [{"role": "user", "content": [{"type": "text", "text": "96 + 149 - 30"}]}]
    answer = demo.chat(messages, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    assert (answer.object, choice.finish_reason, len(choice.exit_depths)) == ("chat.completion", "stop", 11)
    assert (choice.message.role, choice.message.content, choice.message.reasoning_content) == (
        "assistant",
        WORKING,
        None,
    )
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content) == WORKING.encode() + b"<|endoftext|>"
    for token in choice.logprobs.content:
        best, second, third = token.top_logprobs
        assert best.token == token.token and token.logprob == best.logprob >= second.logprob >= third.logprob
    assert demo.chat(messages, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_a_load_generator_is_answered(demo):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "stop": None, "repetition_penalty": 1.0, "logprobs": None}
    *chunks, last = demo.chat("1+1", stream=True, stream_options=options, max_completion_tokens=20, extra_body=extra)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert (chunks[-1].object, chunks[-1].choices[0].finish_reason) == ("chat.completion.chunk", "length")
    assert (last.choices, last.usage.completion_tokens) == ([], 20)


def test_the_template_gets_its_arguments(serve, byte_model):
    server = serve(byte_model)

    def prompt(**fields):
        (choice,) = server.chat("hi", max_tokens=1, extra_body=fields | {"return_token_ids": True}).choices
        return server.engine.tokenizer.decode(choice.prompt_token_ids)

    assert prompt() == "user: hi\nassistant:"
    assert prompt(add_generation_prompt=False) == "user: hi\n"
    assert prompt(chat_template_kwargs={"enable_thinking": True}) == "user: hi\nassistant:<think>"


def test_tokenize_gives_the_prompt_that_a_chat_runs(serve, byte_model, monkeypatch):
    monkeypatch.setattr("loopserve.models.llama.Llama.assistant_role", "Raven")
    server, messages = serve(byte_model), [{"role": "assistant", "content": "hi"}]
    (choice,) = server.chat(messages, max_tokens=1, extra_body={"return_token_ids": True}).choices
    tokens = server.control("/tokenize", {"messages": messages})["tokens"]
    assert tokens == choice.prompt_token_ids == [*b"Raven: hi\nassistant:"]


@pytest.mark.parametrize("in_prompt", [False, True])
def test_thinking_is_returned_apart(serve, byte_model, in_prompt):
    """The bias leaves a few tokens to choose from, the two tags among them."""
    server = serve(byte_model)
    bias = dict.fromkeys([*b"ab<", 258] + [257] * (not in_prompt), 100)
    extra = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": in_prompt}}
    fields = {"n": 24, "seed": 1, "temperature": 4, "max_tokens": 14, "logit_bias": bias, "extra_body": extra}
    choices = server.chat("hi", **fields).choices
    parts = [part for chunk in server.chat("hi", stream=True, **fields) for part in chunk.choices]
    for choice in choices:
        text = "<think>" * in_prompt + server.engine.tokenizer.decode(choice.token_ids)
        thought, _, said = text[7:].partition("</think>") if text.startswith("<think>") else ("", "", text)
        assert (choice.message.reasoning_content or "", choice.message.content) == (thought, said)
        deltas = [part.delta for part in parts if part.index == choice.index]
        assert (
            (choice.message.reasoning or "") == "".join(getattr(delta, "reasoning", "") for delta in deltas) == thought
        )
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == thought
        assert "".join(delta.content for delta in deltas) == said
    assert any(choice.message.reasoning_content and choice.message.content for choice in choices)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>a<b</think>c</think>", ("a<b", "c</think>")),
        ("<think>\n", "a<</think>\nb", ("a<", "\nb")),
        ("", "<think>cut </thi", ("cut </thi", "")),
        ("<think></think>", " <thin", ("", " <thin")),
        ("", "a<think>b</think>", ("", "a<think>b</think>")),
    ],
)
def test_the_split_does_not_depend_on_the_pieces(prompt, text, expected):
    for first, second in combinations(range(len(text) + 1), 2):
        splitter = ReasoningSplitter(prompt)
        pieces = [(text[:first], False), (text[first:second], False), (text[second:], True)]
        assert tuple(map("".join, zip(*(splitter.split(*piece) for piece in pieces), strict=True))) == expected


@pytest.mark.hub
def test_a_real_model_answers_and_ends_its_turn(serve):
    server = serve("HuggingFaceTB/SmolLM2-135M-Instruct")
    (choice,) = server.chat("What is the capital of France?", max_tokens=30).choices
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop" and set(choice.exit_depths) == {1}
