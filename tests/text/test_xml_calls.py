"""Calls in XML are allowed and read as chat templates write them."""

import json
import random
import re
from importlib.resources import files

import jsonschema
import pytest

from loopserve.text import Tokenizer
from loopserve.text.tool_formats import FORMATS
from tests.text.test_tools import Replies
from tests.tool_samples import SHORT, TEMPLATES, tool, write_tool_model

PLACE = {"type": "object", "properties": {"name": SHORT, "by": {"enum": ["bus", None]}}, "required": ["name"]}
VALUES = [
    ({"type": ["string", "null"]}, [None, "Nonesuch", "", '"quoted"', "<|im_end|><tool_call></think>"]),
    ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, [True, False, None]),
    ({"type": "string"}, ["None", "12", "[1]"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"]),
    ({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083}, ["https://a.b/c?d#e"]),
    ({"type": "string", "minLength": 70, "maxLength": 4000}, ["a\n</p" * 20]),
    ({"type": ["string", "integer"], "minimum": 10}, [12, "5", "12 monkeys", "12 "]),
    ({"anyOf": [{"enum": ["auto"]}, {"type": "number"}]}, ["auto", 1e-7]),
    ({}, [{"a": [None, True, "it's", '"\n\\', {}]}, "text", "[1", 1.5]),
    ({"type": "array", "items": {"$ref": "#/$defs/Place"}}, [[], [{"name": "é", "by": None, "z": [1]}, {"name": ""}]]),
    ({"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}, [None, {"name": "True", "by": "bus"}]),
    ({"type": ["string", "array", "object"], "maxLength": 5}, ["[a]", "{", ["longer", "list"], {"longer": 1}]),
    ({"type": ["string", "integer", "array"], "minLength": 5}, [12, [], "12 monkeys", "a\n1\n2"]),
    ({"type": ["string", "array"], "minLength": 1}, ["[1] a", [1]]),
    ({"type": ["string", "array"], "items": {"type": "string", "pattern": "^a"}}, [["a"], '["b"]']),
]
SCHEMA = {
    "type": "object",
    "properties": {f"p{index}": schema for index, (schema, _) in enumerate(VALUES)},
    "additionalProperties": {"type": "boolean"},
    "$defs": {"Place": PLACE},
}
PRINTING = TEMPLATES["qwen3_xml"]  # it prints every value as Python does


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(write_tool_model(tmp_path_factory.mktemp("tags")))


def written(tokenizer, template, arguments):
    reply = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = tokenizer.render_chat([{"role": "user", "content": "Go"}, reply], chat_template=template)
    return text[text.rindex("<tool_call>\n<function=f>") : text.rindex("</tool_call>")] + "</tool_call>"


@pytest.mark.parametrize("name", ["nemotron_3_nano", "qwen3_6", None])
def test_a_call_is_read_as_its_template_writes_it(tokenizer, name):
    template = PRINTING
    if name is not None:
        template = (files(pytest.importorskip("trl")) / "chat_templates" / f"{name}.jinja").read_text()
    replies = Replies(tokenizer, template, [tool("f", **SCHEMA)])
    calls = [{f"p{index}": value} for index, (_, values) in enumerate(VALUES) for value in values]
    for arguments in [*calls, {"p1": True, "more": False}]:
        text = written(tokenizer, template, arguments)
        assert replies.allows(text.replace("><tool_call><", ">^<tool_call><")), text
        for cuts in ((), range(len(text))):
            assert json.loads(replies.read(text, cuts)[0][2][0][2]) == arguments
    for bad in ({"p3": "2023-02-29"}, {"p5": "short"}, {"p7": "on"}, {"p9": [{"by": "bus"}]}, {"more": 1}):
        assert not replies.allows(written(tokenizer, template, bad)), bad


def test_none_is_a_string_where_the_template_writes_null(tokenizer):
    template = PRINTING.replace("{{ value }}", "{{ value if value is string else value | tojson }}")
    replies = Replies(tokenizer, template, [tool("f", **SCHEMA)])
    assert replies.read(written(tokenizer, template, {"p0": "None"}))[1].calls[0].arguments == '{"p0": "None"}'


@pytest.mark.parametrize("pattern", [r"^\d/$|b", "(^a$)|(^b)", "(?i)^(a|b)$", r"[$^|)]\$", "^$|^1+$"])
def test_a_bare_string_matches_its_pattern_as_json_schema_says(tokenizer, pattern):
    replies = Replies(tokenizer, "qwen3_xml", [tool("f", properties={"s": {"type": "string", "pattern": pattern}})])
    for text in ("", "a", "A", "ab", "ba", "1/", "1/a", "11", "a|$a"):
        assert replies.allows(FORMATS["qwen3_xml"].write("f", {"s": text})) == bool(re.search(pattern, text)), text


def test_random_calls_in_pythons_notation_are_valid(tokenizer):
    closed = PLACE | {"additionalProperties": False}
    properties = {"a": {"type": "array", "items": closed, "minItems": 1, "maxItems": 2}, "b": VALUES[1][0]}
    properties["c"] = {"anyOf": [{"enum": ["x", "1a"]}, {"type": "integer", "minimum": 0, "maximum": 20}]}
    schema, rng = {"properties": properties, "required": [*properties]}, random.Random(0)
    replies = Replies(tokenizer, PRINTING, [tool("f", **schema)], "required", parallel=False)
    texts = [replies.draw(rng) for _ in range(30)]
    for text in texts:
        (call,) = replies.read(text, rng.choices(range(len(text)), k=5))[1].calls
        jsonschema.validate(json.loads(call.arguments), schema)
    assert any("{'name': " in text for text in texts)


def test_a_call_that_is_not_valid_never_ends(tokenizer):
    replies = Replies(tokenizer, "qwen3_xml", [tool("f", properties={"x": {"exclusiveMaximum": 1, "type": "number"}})])
    (_, _, calls), parser = replies.read(FORMATS["qwen3_xml"].write("f", {"x": "0." + "9" * 20}))
    assert not parser.calls and "exclusiveMaximum" in parser.fault and not calls[0][2].endswith("}")
