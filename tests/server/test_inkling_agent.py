"""An agent's turns through a tiny Inkling, with OpenAI's SDK. The model is random, so biases choose its blocks."""

import json

import jsonschema
import pytest

from loopserve.server.chat import ConversationCall
from loopserve.text.markers import CALL, END, MODEL, TEXT, THOUGHT, TURN_END
from tests.families import write_family
from tests.tool_samples import BLOCK_TAGS, BLOCK_TEMPLATE, SCHEMAS, TOOLS, with_tags


def biased(**biases):
    ids = {"thought": THOUGHT, "text": TEXT, "end": END, "turn_end": TURN_END}
    logit_bias = {str(257 + BLOCK_TAGS.index(ids[name])): bias for name, bias in biases.items()}
    return {str(ord('"')): 5, str(ord("a")): 6} | logit_bias


@pytest.fixture
def server(serve, tmp_path):
    return serve(with_tags(write_family("inkling", tmp_path), BLOCK_TAGS, BLOCK_TEMPLATE))


def test_an_agent_thinks_calls_a_tool_and_answers_from_its_result(server):
    messages = [{"role": "user", "content": "Rain?"}]
    fields = {"model": server.model, "messages": messages, "tools": TOOLS[1:2], "seed": 1, "max_tokens": 100}
    calling = fields | {"logit_bias": biased(thought=30, end=5, turn_end=30), "tool_choice": "required"}
    (choice,) = server.client.chat.completions.create(**calling).choices
    with server.client.chat.completions.stream(**calling) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    (call,), thought = choice.message.tool_calls, choice.message.reasoning
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert (streamed.reasoning, streamed.tool_calls[0].function.arguments) == (thought, call.function.arguments)
    jsonschema.validate(arguments := json.loads(call.function.arguments), SCHEMAS["weather"])

    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "No rain"}]
    reply = server.client.chat.completions.create(
        **fields, logit_bias=biased(thought=-30, text=30, turn_end=3), extra_body={"return_prompt_text": True}
    )
    written = json.dumps({"name": "weather", "args": arguments}, separators=(",", ":"), ensure_ascii=False)
    assert f"{MODEL}{THOUGHT}{thought}{END}{MODEL}weather{CALL}{written}{END}{TURN_END}" in reply.prompt_text
    assert reply.prompt_text.endswith(f"{TEXT}No rain{END}")
    (answer,) = reply.choices
    assert (answer.finish_reason, answer.message.tool_calls, answer.message.reasoning) == ("stop", None, None)
    assert answer.message.content and "<|" not in answer.message.content


def test_a_response_has_the_call_as_an_item(server):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    response = server.client.responses.create(
        model=server.model,
        input="Time?",
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
    )
    assert [(item.type, item.name, item.arguments) for item in response.output] == [("function_call", "now", "{}")]


def test_each_block_of_thought_is_reasoning_and_spelt_tags_are_text(server, monkeypatch):
    blocks = [(THOUGHT, "a</think>é"), (TEXT, "<think>b"), (THOUGHT, "c"), (THOUGHT, "d"), (TEXT, "e")]
    forced = {"completion": "".join(f"{MODEL}{kind}{text}{END}" for kind, text in blocks)}
    fields = {"model": server.model, "messages": [{"role": "user", "content": "Hi"}], "extra_body": forced}
    whole = server.client.chat.completions.create(**fields).choices[0].message
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    assert (whole.reasoning, whole.content) == (streamed.reasoning, streamed.content) == ("a</think>écd", "<think>be")
    entries = server.client.chat.completions.create(**fields, logprobs=True).choices[0].logprobs.content[-8:]
    shown = [("", False), ("<think>", True), (None, True), ("</think>", True), ("", False), ("", False), (None, False)]
    assert [(entry.shown_as, entry.is_reasoning) for entry in entries] == [*shown, ("", False)]

    # This route takes no completion from its client.
    monkeypatch.setattr(ConversationCall, "_with_completions", lambda _, prompts: [prompts[0] | forced])
    logprobs = ["message.output_text.logprobs"]
    response = server.client.responses.create(model=server.model, input="Hi", include=logprobs)
    parts = [(item.type, item.content[0].text) for item in response.output]
    assert parts == [("reasoning", "a</think>é"), ("message", "<think>b"), ("reasoning", "cd"), ("message", "e")]
    assert [entry.token for entry in response.output[-1].content[0].logprobs] == [END, MODEL, TEXT, "e"]
    assert response.usage.output_tokens_details.reasoning_tokens == len("a</think>écd".encode()) + 3 * 2
