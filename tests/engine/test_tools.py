"""Tool calls through `LLM`, `AsyncLLM`, replicas and batch files."""

import asyncio
import json
import pickle

import pytest

from loopserve import AsyncLLM, InvalidRequestError, SamplingParams
from loopserve.cli import main
from tests.replicas.conftest import make_replicated  # noqa: F401
from tests.tool_samples import TEMPLATES, TOOLS, tool, write_tool_model

HELLO = [{"role": "user", "content": "Hello"}]
NOW = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    return write_tool_model(tmp_path_factory.mktemp("tool_model"))


def test_a_seeded_request_has_one_result_everywhere(make_llm, make_replicated, tool_model):  # noqa: F811
    options = {"chat_template": TEMPLATES["hermes"].replace("<think>", ""), "tool_call_parser": "qwen3_coder"}
    llm, params = make_llm(tool_model, **options), SamplingParams(seed=5, n=2)
    (output,) = llm.chat(HELLO, params, **NOW)
    calls = [call for sample in output.outputs for call in sample.tool_calls]
    assert [(call.name, call.arguments) for call in calls] == [("now", "{}")] * 2 and calls[0].id != calls[1].id
    assert "<tool_call>\n<function=now>\n</function>\n</tool_call>" in output.outputs[0].text
    assert params.structured_outputs is None and params.skip_special_tokens
    assert pickle.loads(pickle.dumps(output)).outputs == output.outputs
    assert make_replicated(2, tool_model, **options)[0].chat(HELLO, params, **NOW)[0].outputs[1].tool_calls == calls[1:]
    assert llm.chat(HELLO * 2, params, **NOW)[0].outputs[0].tool_calls[0].id != calls[0].id

    async def last_output():
        async with AsyncLLM.from_engine(llm.engine) as streaming:
            return [output async for output in streaming.generate({"messages": HELLO, **NOW}, params)][-1]

    assert [call for sample in asyncio.run(last_output()).outputs for call in sample.tool_calls] == calls
    (cut,) = llm.chat(HELLO, SamplingParams(max_tokens=22), **NOW)[0].outputs
    assert (cut.finish_reason, cut.tool_calls) == ("length", []) and "<function=now>" in cut.text


def test_tools_are_honoured_or_refused_without_a_choice_too(make_llm, tool_model):
    llm = make_llm(tool_model)
    with pytest.raises(InvalidRequestError, match="knows no tools"):
        llm.chat(HELLO, tools=TOOLS)
    unique = tool("f", properties={"a": {"uniqueItems": True}})
    for tools, cause in (([unique], r"'f'.*uniqueItems"), ([{"name": "f"}], "object with a name")):
        with pytest.raises(InvalidRequestError, match=cause):
            llm.chat(HELLO, tools=tools, chat_template=TEMPLATES["hermes"])
    unknown = {"tools": TOOLS, "chat_template": "{{ tools | tojson }}"}
    assert llm.chat(HELLO, SamplingParams(max_tokens=1), **unknown)[0].prompt == json.dumps(TOOLS, ensure_ascii=False)
    with pytest.raises(InvalidRequestError, match="unknown format"):
        llm.chat(HELLO, tool_choice="auto", **unknown)
    with pytest.raises(InvalidRequestError, match="leaves them out"):
        llm.chat(HELLO, tools=TOOLS, chat_template="{{ tools | length }}")
    opens_a_call = SamplingParams(temperature=0, logit_bias={259: 50, 256: 100}, min_tokens=1)
    (sample,) = llm.chat(HELLO, opens_a_call, tools=TOOLS[:1], chat_template=TEMPLATES["hermes"])[0].outputs
    assert [call.name for call in sample.tool_calls] == ["now"]


def test_a_chats_options_are_honoured_or_refused(make_llm, tool_model):
    llm, params = make_llm(tool_model), SamplingParams(temperature=0, max_tokens=4, logit_bias={261: 100})
    for options, cause in (
        ({"chat_template_kwargs": {"documents": ["a"]}}, "'documents', which the chat template never reads"),
        ({"chat_template": "{{ enable_thinking }}", "chat_template_kwargs": {"enable_thinkng": 0}}, "enable_thinkng"),
        ({"chat_template_kwargs": {"tools": TOOLS}, **NOW}, "cannot set tools"),
        ({"chat_template": "chat.jinja"}, "the text of a Jinja template"),
        ({"chat_template": "{{ 1 }}<think>", "chat_template_kwargs": {"enable_thinking": False}}, "turned off"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            llm.chat(HELLO, params, **options)
    hints = {"enable_thinking": False, "reasoning_effort": "low", "documents": [], "thinking": False, "date": "May"}
    assert llm.chat(HELLO, params, chat_template_kwargs=hints)[0].outputs[0].finish_reason == "length"
    ends_with_tag = "{% for m in messages %}{{ m.content }}<|python_tag|>{% endfor %}"
    for constraint, tokens in ((None, [261]), ({"regex": "a+"}, [ord("a"), 261])):
        params.structured_outputs = constraint
        (sample,) = llm.chat(HELLO, params, chat_template=ends_with_tag)[0].outputs
        assert (sample.token_ids, sample.finish_reason) == (tokens, "stop")


def test_batch_rows_take_tools_and_formats(tmp_path):
    pytest.importorskip("fastapi")
    schema = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
    bodies = [{"messages": HELLO, "temperature": 0, **fields} for fields in (NOW, {"response_format": schema})]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"body": body}) + "\n" for body in bodies))
    flags = ["--device", "cpu", "--kv-cache-memory-bytes", "32MB", "--enable-auto-tool-choice"]
    flags += ["--tool-call-parser", "llama3_json", "-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]
    with pytest.raises(SystemExit) as ended:
        main(["generate", *flags])
    assert not ended.value.code
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    called, answered = (json.loads(line)["response"]["body"]["choices"][0] for line in lines)
    assert called["finish_reason"] == "tool_calls"
    assert called["message"]["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}
    assert answered["message"]["content"].strip() == "7"
