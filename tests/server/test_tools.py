"""Tools and response formats over HTTP, with OpenAI's SDK. The model is random, so only the constraints make sense."""

import json
import runpy
import sys
import threading
from pathlib import Path
from typing import Literal, get_args

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from loopserve.text.grammar import GrammarCompiler
from tests.server.harness import PATIENCE, SUM, WORKING, Brake
from tests.tool_samples import SCHEMAS, TAGS, TEMPLATES, TOOLS, tool, write_tool_model

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
ENDING = {"logit_bias": {"256": 8, str(ord('"')): 5, str(ord("\n")): 2}}
FLAT = [{"type": "function", **each["function"]} for each in TOOLS[:2]]
WEATHER = {"type": "function", "function": {"name": "weather"}}
EVENTS = {
    get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(get_args(ResponseStreamEvent)[0])
}


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    return write_tool_model(tmp_path_factory.mktemp("tool_model"), (*TAGS, "<think>", "</think>"))


@pytest.fixture
def server(serve, tool_model):
    return serve(tool_model, engine={"chat_template": TEMPLATES["hermes"]})


def calls_of(message):
    return [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def stream_events(data):
    """Each is checked against the SDK's types."""
    found = []
    for block in data.decode().split("\n\n")[:-1]:
        kind, line = block.split("\n")
        found.append(json.loads(line.removeprefix("data: ")))
        assert kind == f"event: {found[-1]['type']}" and found[-1]["sequence_number"] == len(found) - 1
        EVENTS[found[-1]["type"]].model_validate(found[-1])
    return found


@pytest.mark.parametrize("name", [*TEMPLATES, None])
def test_calls_are_valid_and_streamed_alike(serve, tool_model, name):
    server = serve(tool_model, engine={"chat_template": name and TEMPLATES[name].replace("<think>", "")})
    fields = {"tools": TOOLS[:2], "tool_choice": "required", "n": 3, "seed": 3, "temperature": 2, "max_tokens": 110}
    choices = server.chat(HELLO, **fields, **ENDING).choices
    with server.client.chat.completions.stream(model=server.model, messages=HELLO, **fields, **ENDING) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    for choice, other in zip(choices, streamed, strict=True):
        assert (choice.finish_reason, calls_of(choice.message)) == (other.finish_reason, calls_of(other.message))
        if choice.finish_reason != "length":
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            for _, called, arguments in calls_of(choice.message):
                jsonschema.validate(json.loads(arguments), SCHEMAS[called])
    ids = [call[0] for choice in choices for call in calls_of(choice.message)]
    assert len(set(ids)) == len(ids) and sum(choice.finish_reason == "tool_calls" for choice in choices) >= 2


def test_a_cut_call_is_not_whole(server):
    fields = {"tools": TOOLS[:2], "tool_choice": WEATHER, "logit_bias": {str(ord('"')): -20, "32": -20}}
    (choice,) = server.chat(HELLO, **fields, max_tokens=46).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)
    (choice,) = server.chat(HELLO, **fields, stop="city").choices
    assert choice.finish_reason == "tool_calls" and "city" in json.loads(calls_of(choice.message)[0][2])
    body = {"input": "Hi", "tools": FLAT, "tool_choice": {"type": "function", "name": "weather"}, "stream": True}
    events = stream_events(server.post(RESPONSES, body | {"max_output_tokens": 46, "temperature": 0}).data)
    response = events[-1]["response"]
    assert (events[-1]["type"], response["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert not any(event["type"] == "response.function_call_arguments.done" for event in events)


def test_the_sdk_parses_a_format_and_either_it_or_a_call(server):
    ask = {"model": server.model, "messages": HELLO, "response_format": Verdict, "seed": 1}
    assert isinstance(server.client.chat.completions.parse(**ask).choices[0].message.parsed, Verdict)
    tools = {"tools": [openai.pydantic_function_tool(Verdict)], "parallel_tool_calls": False}
    choices = server.client.chat.completions.parse(**ask, **tools, n=8, temperature=20).choices
    for choice in choices:
        (call,) = choice.message.tool_calls or [None]
        assert isinstance(call.function.parsed_arguments if call else choice.message.parsed, Verdict)
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    response = server.client.responses.parse(model=server.model, input="Hi", text_format=Verdict, temperature=0)
    assert isinstance(response.output_parsed, Verdict)


def test_structured_outputs_on_each_route(server):
    extra = {"structured_outputs": {"choice": ["yes", "no"]}, "seed": 1}  # some draws open a thought that never ends
    assert server.complete("Hi", extra_body=extra).choices[0].text in ("yes", "no")
    assert server.chat(HELLO, extra_body=extra).choices[0].message.content in ("yes", "no")
    assert server.client.responses.create(input="Hi", extra_body=extra).output_text in ("yes", "no")
    as_json = {"response_format": {"type": "json_object"}}
    assert server.complete("Hi", extra_body=as_json).choices[0].text.lstrip().startswith("{")
    answer = server.post(CHAT, {"messages": HELLO, "allowed_token_ids": [5]} | extra)
    assert answer.status == 400 and "allowed_token_ids" in answer.error["message"]
    assert "only one" in server.post(CHAT, {"messages": HELLO} | extra | as_json).error["message"]
    assert "must be JSON" in server.post(CHAT, {"messages": HELLO, "tools": TOOLS} | extra).error["message"]
    compact = {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}
    assert "takes no disable_any" in server.post(CHAT, {"messages": HELLO, "tools": TOOLS} | compact).error["message"]


def test_what_cannot_work_is_refused_with_its_cause(serve, tool_model):
    server = serve(tool_model)
    error = server.post(CHAT, {"messages": HELLO, "tools": TOOLS}).error
    assert error["param"] == "tool_choice" and "knows no tools" in error["message"]
    assert server.chat(HELLO, tools=TOOLS, tool_choice="none", max_tokens=2).choices[0].message.tool_calls is None
    unique = tool("pick", properties={"items": {"type": "array", "uniqueItems": True}})
    error = server.post(CHAT, {"messages": HELLO, "tools": [TOOLS[0], unique], "tool_choice": "required"}).error
    assert error["param"] == "tools" and "'pick'" in error["message"] and "uniqueItems" in error["message"]
    for name, value, cause in (
        ("previous_response_id", "resp_1", "keeps no state"),
        ("conversation", "conv_1", "keeps no state"),
        ("background", True, "keeps no state"),
        ("input", [{"type": "item_reference", "id": "msg_1"}], "keeps no state"),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}], "must be text"),
        ("input", [{"type": "function_call_output"}], "call_id"),
        ("input", [], "1 to"),
        ("input", "x" * 2000, "too long"),
        ("tools", [{"type": "web_search"}], "type 'function'"),
        ("text", {"format": {"type": "json_schema", "name": "n", "schema": {"not": {"type": "null"}}}}, "not"),
        ("text", {"format": {"type": "json_object", "schema": {"type": "null"}}}, "needs the type json_schema"),
        ("response_format", {"type": "text", "json_schema": {"schema": {}}}, "needs the type json_schema"),
        ("tools", [{"type": "function", "name": "f", "input_schema": {"type": "object"}}], "'input_schema'"),
        ("structured_outputs", {"regex": "("}, "unclosed group"),
        ("include", ["everything"], "include"),
        ("top_logprobs", 2, "in include"),
        ("n", 2, "/v1/chat/completions"),
        ("loop_logprobs", 0, "/v1/chat/completions"),
    ):
        answer = server.post(RESPONSES, {"input": "Hi", "text": {"format": {"type": "text"}}, name: value})
        assert (answer.status, answer.error["param"]) == (400, name) and cause in answer.error["message"], answer.data
    assert "stores no responses" in server.get(f"{RESPONSES}/resp_1").error["message"]


def test_a_response_has_reasoning_text_and_calls_and_its_events_build_it(server):
    bias = {"256": 100, "263": 14, "259": 14, "97": 14, str(ord('"')): 12}  # the end, </think>, <tool_call> and "a"
    body = {"input": "Hi", "tools": FLAT[:1], "reasoning": {"effort": "low"}, "logit_bias": bias | {"256": 13}}
    body |= {"temperature": 1.5, "max_output_tokens": 150, "request_id": "same", "parallel_tool_calls": False}
    shapes = set()
    for seed in range(4):
        whole = server.control(RESPONSES, body | {"seed": seed})
        Response.model_validate(whole)
        events = stream_events(server.post(RESPONSES, body | {"seed": seed, "stream": True}).data)
        assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
        assert events[-1]["response"]["output"] == whole["output"]
        for index, item in enumerate(whole["output"]):
            item_events = [event for event in events if event.get("output_index") == index]
            assert (item_events[0]["type"], item_events[-1]["item"]) == ("response.output_item.added", item)
            text = item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
            assert "".join(event.get("delta", "") for event in item_events) == text
        kinds, usage = [item["type"] for item in whole["output"]], whole["usage"]
        assert ("reasoning" in kinds) == (usage["output_tokens_details"]["reasoning_tokens"] > 0)
        assert usage["output_tokens"] == len(whole["exit_depths"])
        shapes.update(kinds)
    assert shapes == {"reasoning", "message", "function_call"}


@pytest.mark.parametrize("cut", [{}, {"max_output_tokens": 5}], ids=["whole", "cut"])
def test_a_responses_logprobs_are_those_of_its_messages_tokens(server, cut):
    common = {"temperature": 0, "top_logprobs": 2, "logit_bias": {"263": 100}}  # </think>
    common |= {"structured_outputs": {"regex": "aé<b"}, "chat_template_kwargs": {"enable_thinking": True}}
    body = common | cut | {"input": "Hello", "include": ["message.output_text.logprobs"]}
    whole = server.control(RESPONSES, body)
    Response.model_validate(whole)
    (part,) = whole["output"][-1]["content"]
    (chat,) = server.control(CHAT, common | {"messages": HELLO, "logprobs": True})["choices"]
    spelt = [entry["bytes"] for entry in part["logprobs"]]
    assert spelt == [[byte] for byte in part["text"].encode()] and part["text"] == ("aé<" if cut else "aé<b")
    for entry, other in zip(part["logprobs"], chat["logprobs"]["content"][1:], strict=False):
        assert entry["logprob"] == pytest.approx(other["logprob"], abs=1e-4) and len(entry["top_logprobs"]) == 2
    events = stream_events(server.post(RESPONSES, body | {"stream": True}).data)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry["bytes"] for event in deltas for entry in event["logprobs"]] == spelt


def test_replayed_items_make_the_prompt_of_the_same_chat(serve, tool_model, monkeypatch):
    template = TEMPLATES["qwen3_xml"].replace("{{ m.content }}", "{{ m.reasoning_content }}|{{ m.content }}")
    server, prompts = serve(tool_model, engine={"chat_template": template}), []
    submit = server.engine.submit
    monkeypatch.setattr(
        server.engine, "submit", lambda request: (prompts.append(request.group.prompt.tolist()), submit(request))
    )
    function = {"name": "weather", "arguments": '{"city": "Rome"}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
    ]
    with server.client.responses.stream(
        model=server.model, input=items, instructions="Be brief", tools=FLAT, extra_body={"logit_bias": {"256": 100}}
    ) as stream:
        assert stream.get_final_response().status == "completed"
    call = {"id": "c", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
    ]
    server.chat(messages, tools=TOOLS[:2], max_tokens=1)
    assert prompts == [server.control("/tokenize", {"messages": messages, "tools": TOOLS[:2]})["tokens"]] * 2
    assert "Hm|Wait<tool_call>\n<function=weather>" in server.engine.tokenizer.decode(prompts[0], False)


def test_a_slow_compilation_holds_up_no_other_call(demo, monkeypatch):
    started, released, compile_ = threading.Event(), threading.Event(), GrammarCompiler.compile

    def slow(*arguments):
        started.set()
        assert released.wait(PATIENCE)
        return compile_(*arguments)

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    waiting = demo.later("/v1/completions", {"prompt": SUM, "structured_outputs": {"regex": "7"}})
    assert started.wait(PATIENCE) and demo.complete(SUM).choices[0].text == WORKING
    released.set()
    assert waiting.result().json["choices"][0]["text"] == "7"


def test_responses_keep_to_the_budgets_and_report_a_failure(serve):
    server = serve(max_open_tokens=1000)
    assert server.post(RESPONSES, {"input": SUM, "max_output_tokens": 600}).error["code"] == "reply_too_large"
    brake = Brake(server.engine)
    waiting = server.later(RESPONSES, {"input": SUM, "max_output_tokens": 400, "ignore_eos": True, "stream": True})
    server.wait_until_running(1)
    server.router._loop.call_soon_threadsafe(server.service.close, "shutting down")
    events = stream_events(waiting.result().data)
    brake.release()
    assert [event["type"] for event in (events[0], *events[-2:])] == ["response.created", "error", "response.failed"]


def test_the_example_agent_calls_a_tool_and_answers(demo, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tool_agent.py", "--base-url", f"{demo.url}/v1", "--max-steps", "1"])
    agent = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tool_agent.py"))
    agent["TOOLS"]["answer"] = pydantic.create_model("Short", __base__=agent["Answer"], text=Literal["Done"])
    agent["main"]()
    first, second, answer = capsys.readouterr().out.splitlines()
    assert first.startswith(("get_weather({", "multiply({")) and (second, answer) == (
        'answer({"text": "Done"})',
        "Done",
    )
