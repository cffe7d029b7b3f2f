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
            return [own async for own in streaming.generate({"messages": HELLO, **NOW}, params)][-1]

    assert [call for sample in asyncio.run(last_output()).outputs for call in sample.tool_calls] == calls
    (cut,) = llm.chat(HELLO, SamplingParams(max_tokens=22), **NOW)[0].outputs
    assert (cut.finish_reason, cut.tool_calls) == ("length", []) and "<function=now>" in cut.text


def test_without_a_choice_tools_that_cannot_be_called_only_reach_the_template(make_llm, tool_model, caplog):
    llm, params = make_llm(tool_model), SamplingParams(max_tokens=3, seed=1)
    (plain,), (output,) = llm.chat(HELLO, params), llm.chat(HELLO, params, tools=TOOLS)
    assert (output.prompt, output.outputs[0].text, output.outputs[0].tool_calls) == (
        plain.prompt,
        plain.outputs[0].text,
        [],
    )
    assert "knows no tools" in caplog.text
    with pytest.raises(InvalidRequestError, match="knows no tools"):
        llm.chat(HELLO, params, tools=TOOLS, tool_choice="auto")
    options = {"tools": [tool("f", properties={"a": {"uniqueItems": True}})], "chat_template": TEMPLATES["hermes"]}
    assert "uniqueItems" in llm.chat(HELLO, params, **options)[0].prompt and "uniqueItems" in caplog.text
    with pytest.raises(InvalidRequestError, match=r"'f'.*uniqueItems"):
        llm.chat(HELLO, params, tool_choice="auto", **options)
    opens_a_call = SamplingParams(temperature=0, logit_bias={259: 50, 256: 100}, min_tokens=1)
    (sample,) = llm.chat(HELLO, opens_a_call, tools=TOOLS[:1], chat_template=TEMPLATES["hermes"])[0].outputs
    assert [call.name for call in sample.tool_calls] == ["now"]


def test_batch_rows_take_tools_and_formats(tmp_path):
    pytest.importorskip("fastapi")
    schema = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
    bodies = [{"messages": HELLO, "temperature": 0, **own} for own in (NOW, {"response_format": schema})]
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
