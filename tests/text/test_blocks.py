"""Inkling's blocks: the text that they read as, and the replies that constraints allow."""

import json
from importlib.util import find_spec
from pathlib import Path
from random import Random

import jsonschema
import pytest

from loopserve import LLM, InvalidRequestError, SamplingParams
from loopserve.text.markers import CALL, END, MODEL, TEXT, THOUGHT, TURN_END
from tests import tool_samples
from tests.checkpoints import write_tiny_llama
from tests.conftest import SMALL
from tests.tool_samples import BLOCK_TAGS, BLOCK_TEMPLATE, tool, with_tags, write_tool_model

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [tool("get"), tool("get_all", properties={"unit": {"type": "string"}, "city": {"type": "integer"}})]
THINKS = f"{MODEL}{THOUGHT}hm{END}"
NUMBER = {"structured_outputs": {"json": {"type": "integer"}}}


def says(text):
    return f"{MODEL}{TEXT}{text}{END}"


def calls(name, arguments="{}", header=None):
    return f'{MODEL}{header or name}{CALL}{{"name":"{name}","args":{arguments}}}{END}'


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("blocks"), max_position_embeddings=4096)
    with LLM(with_tags(folder, BLOCK_TAGS, BLOCK_TEMPLATE), device="cpu", **SMALL) as llm:
        yield llm


def replied(llm, reply, settings=None, messages=HELLO, **fields):
    """The output of a sample that draws these tokens until it stops, or None if its constraint forbids one."""
    request = llm.engine.prepare_request("", {"messages": messages, **fields}, SamplingParams(**settings or {}))
    (sample,) = request.samples
    for token in llm.engine.tokenizer.encode(reply + TURN_END, add_special_tokens=False):
        matcher = sample.matcher
        if matcher is not None and (matcher.error or not matcher.allows(token)):
            return None
        sample.append(token, 1, 0.0, 0, None)
        if sample.finish_reason:
            return request.report().outputs[0]
        if matcher is not None:
            matcher.advance(token)
    raise AssertionError("the end of the turn did not stop the sample")


def test_blocks_read_as_the_usual_tags_and_only_the_end_of_the_turn_stops(llm):
    reply = THINKS + says("é") + calls("get")
    assert replied(llm, reply).text == '<think>hm</think>é<tool_call>{"name":"get","args":{}}</tool_call>'
    assert replied(llm, reply, {"skip_special_tokens": False}).text == reply
    assert replied(llm, reply, {"stop": [END]}).text == "<think>hm</think>"
    assert replied(llm, reply, {"stop": ["é"]}).text == "<think>hm</think>"


@pytest.mark.parametrize(
    ("prompt", "more", "text"),
    [
        (MODEL, f"get{CALL}1", "<tool_call>1"),
        (THOUGHT + "a", f"b{END}", "b</think>"),
        (END + "a", "b", "b"),
        ("a", "b", "b"),
    ],
)
def test_a_reply_goes_on_in_the_block_where_the_prompt_ends(llm, prompt, more, text):
    tokenizer = llm.engine.tokenizer
    stream = tokenizer.stream(tokenizer.encode(prompt), (), True)
    assert "".join(map(stream.push, tokenizer.encode(more))) == text


@pytest.mark.parametrize("template", [BLOCK_TEMPLATE, BLOCK_TEMPLATE + MODEL], ids=["no header", "header"])
@pytest.mark.parametrize(
    ("reply", "fields", "wanted"),
    [
        (THINKS + says("a") + calls("get") + calls("get_all", '{"city":1,"unit":"C"}'), {}, ["get", "get_all"]),
        (says("a"), {}, []),
        (THINKS + calls("get"), {"tool_choice": "required"}, ["get"]),
        (says("a"), {"tool_choice": "required"}, None),
        (THINKS, {}, None),
        (calls("get") * 2, {"parallel_tool_calls": False}, None),
        (calls("get", header="get_all"), {}, None),
        (calls("get_all", '{"city":"1"}'), {}, None),
        (says("<tool_call>"), {}, None),
        (THINKS + says("a"), {"tool_choice": "none"}, []),
        (calls("get"), {"tool_choice": "none"}, None),
        (THINKS + calls("get"), {"chat_template_kwargs": {"enable_thinking": False}}, None),
    ],
)
def test_the_calls_that_are_allowed_and_read(llm, template, reply, fields, wanted):
    reply = reply.removeprefix(MODEL) if template.endswith(MODEL) else reply
    output = replied(llm, reply, {"skip_special_tokens": False}, tools=TOOLS, chat_template=template, **fields)
    assert (output and [call.name for call in output.tool_calls]) == wanted


@pytest.mark.parametrize(("choice", "settings"), [("required", {}), ("auto", {}), ("auto", NUMBER)])
def test_whatever_the_grammar_allows_is_read_as_valid_calls_or_an_answer(llm, choice, settings):
    """Markers and punctuation are likelier, so that replies end."""
    prompt, rng, called = {"messages": HELLO, "tools": tool_samples.TOOLS, "tool_choice": choice}, Random(1), set()
    request = llm.engine.prepare_request("", prompt, SamplingParams(n=16, max_tokens=None, **settings))
    for sample in request.samples:
        tokens = []
        while not sample.finish_reason:
            if tokens:
                sample.matcher.advance(tokens[0])
                assert sample.matcher.error is None
            allowed = list(filter(sample.matcher.allows, range(264)))
            tokens = rng.choices(allowed, [40 if token > 255 or chr(token) in '"{}' else 1 for token in allowed])
            sample.append(tokens[0], 1, 0.0, 0, None)
    for output in request.report().outputs:
        content = output.new_parser(0).feed(output.text, True).content
        assert output.finish_reason == "stop", output.text
        assert len(output.tool_calls) == output.token_ids.count(llm.engine.tokenizer.token_id(CALL))
        for call in output.tool_calls:
            jsonschema.validate(json.loads(call.arguments), tool_samples.SCHEMAS[call.name])
            called.add(call.name)
        if choice == "required" or (settings and output.tool_calls):
            assert output.tool_calls and not content
        elif settings:
            assert isinstance(json.loads(content), int)
    assert len(called) > 1


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_constraint_fills_the_block_of_text(llm, tools):
    assert replied(llm, THINKS + says("12"), NUMBER, tools=tools).text == "<think>hm</think>12"
    assert replied(llm, says("12"), NUMBER, tools=tools).text == "12"
    for wrong in ("12", says("x"), says(""), f"{MODEL}{THOUGHT}</think>{END}{says('1')}"):
        assert replied(llm, wrong, NUMBER, tools=tools) is None
    assert (replied(llm, calls("get") * 2, NUMBER, tools=tools) is None) == (tools is None)


def test_a_continued_message_goes_on_in_its_block(llm):
    fields = {"messages": [*HELLO, {"role": "assistant", "content": "It is "}], "continue_final_message": True}
    fields["add_generation_prompt"] = False
    assert replied(llm, f"12{END}", NUMBER, **fields).text == "12"
    output = replied(llm, f"late{END}{calls('get')}", tools=TOOLS, **fields)
    assert output.text.startswith("late<tool_call>") and len(output.tool_calls) == 1


def test_a_replys_text_goes_back_into_the_chat_as_the_blocks_that_were_written(llm):
    render, reply = llm.engine.tokenizer.render_chat, THINKS + says("a")
    turn = {"role": "assistant", "content": replied(llm, reply).text}
    assert render([*HELLO, turn]) == render(HELLO) + reply + TURN_END
    assert says("a").removeprefix(MODEL) not in render([turn | {"role": "user"}])


def test_a_reply_that_follows_another_opens_its_own_block(llm):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert replied(llm, THINKS + says("12"), NUMBER, messages).text == "<think>hm</think>12"
    assert replied(llm, "12", NUMBER, messages) is None


def test_what_users_and_tools_type_is_never_a_marker(llm):
    def markers(typed):
        call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": json.dumps({typed: typed})}}
        messages = [
            {"role": "user", "content": typed},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": typed},
        ]
        request = llm.engine.prepare_request("", {"messages": messages, "tools": TOOLS}, SamplingParams())
        return [token for token in request.report().prompt_token_ids if token > 255]

    assert markers("".join(BLOCK_TAGS)) == markers("a") != []


def test_thinking_is_turned_off_by_the_effort(llm):
    def prompt(**variables):
        return llm.engine.tokenizer.render_chat(HELLO, chat_template_kwargs=variables)

    assert prompt(enable_thinking=False) == prompt(reasoning_effort="none") != prompt()


@pytest.mark.skipif(find_spec("trl") is None, reason="needs trl, which has a copy of Inkling's template")
def test_inklings_own_template_writes_the_turn_that_was_read(llm):
    template = (Path(find_spec("trl").origin).parent / "chat_templates/inkling.jinja").read_text(encoding="utf-8")
    reply = (THINKS + says("a") + calls("get_all", '{"city":1,"unit":"é"}')).removeprefix(MODEL)
    (call,) = replied(llm, reply, tools=TOOLS, chat_template=template).tool_calls
    listed = [{"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}]
    turn = {"role": "assistant", "content": "a", "reasoning": "hm", "tool_calls": listed}
    before, after = (
        llm.engine.tokenizer.render_chat(messages, chat_template=template) for messages in (HELLO, [*HELLO, turn])
    )
    assert after == before + reply + TURN_END + MODEL


def test_the_format_is_refused_without_its_tokens(make_llm, tmp_path):
    llm = make_llm(write_tool_model(tmp_path), tool_call_parser="inkling")
    with pytest.raises(InvalidRequestError, match=r"the tokenizer lacks <\|message_model"):
        llm.chat(HELLO, tools=TOOLS)
