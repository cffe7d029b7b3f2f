"""A schema's keywords are enforced, refused or without effect, and a finished answer is valid."""

import ipaddress
import json
import re
from datetime import date, datetime
from random import Random

import jsonschema
import pytest

from loopserve import InvalidRequestError
from loopserve.text import validation
from loopserve.text.json_schema import simplified
from loopserve.text.string_formats import FORMATS
from loopserve.text.validation import fault
from tests.text.test_grammar import END, TAGS, accepts, make_tokenizer, start, walk

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tags"), TAGS)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"propertyNames": {"type": "string", "minLength": 0, "title": "Key"}}, '{"a":1}'),
        ({"propertyNames": {"anyOf": [{"type": "number"}, {"pattern": "^.*"}]}}, '{"a":1}'),
        ({"properties": {"a": {}}, "additionalProperties": False, "propertyNames": {"enum": ["a"]}}, '{"a":1}'),
        ({"contains": {}, "minItems": 1, "if": True, "else": False, "example": {"const": 2**60}}, "[1]"),
        ({"uniqueItems": False, "minContains": 2}, "[1,1]"),
        ({"uniqueItems": True, "maxItems": 1}, "[1]"),
        ({"type": "string", "uniqueItems": True, "minProperties": 3, "not": {"type": "null"}}, '"a"'),
        ({"contains": {"const": 1}, "minContains": 0, "unevaluatedItems": {}}, "[2]"),
        ({"if": {"type": "null"}, "then": {}, "not": False}, "null"),
        ({"else": False, "dependentRequired": {"a": []}, "dependentSchemas": {"a": True}}, '{"a":1}'),
        ({"required": ["b"], "dependencies": {"a": ["b"]}, "unevaluatedProperties": True}, '{"b":1}'),
        ({"properties": {"a": {}, "b": {}}, "additionalProperties": False, "maxProperties": 2}, '{"b":1}'),
        ({"type": "string", "format": "password", "maxLength": 2**53, "minLength": 1.0}, '"a"'),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, "-1.5"),
        ({"type": "integer", "minimum": -(2**64), "maximum": 2**64}, "-7"),
        ({"type": "array", "$dynamicAnchor": "a", "x-guidance": {"item_separator": ";"}}, "[1,2]"),
        ({"properties": {"uniqueItems": {"const": {"uniqueItems": False}}}}, '{"uniqueItems":{"uniqueItems":false}}'),
    ],
)
def test_a_keyword_that_forbids_nothing_refuses_nothing(tokenizer, schema, text):
    assert accepts(tokenizer, {"json": schema}, text)


@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": {"maxLength": 3}},
        {"propertyNames": {"pattern": "^.*$"}},
        {"properties": {"a": {}, "b": {}}, "additionalProperties": False, "propertyNames": {"enum": ["a"]}},
        {"if": True, "then": False},
        {"uniqueItems": True},
        {"contains": {"const": 1}, "minContains": 0, "maxContains": 1},
        {"if": {"type": "null"}, "else": False},
        {"not": {"type": "null"}},
        {"$schema": DRAFT_7, "dependentRequired": {"a": ["b"]}},
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        {"type": "string", "format": "regex"},
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused(tokenizer, schema):
    with pytest.raises(InvalidRequestError, match=r"Unimplemented|Unknown format"):
        start(tokenizer, {"json": schema})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (AGE, '{"age":7,"agé":"old"}', r'{"age":7,"\u0061ge":"old"}'),
        (AGE | {"additionalProperties": {"type": "null"}}, '{"age":7,"a":null}', r'{"age":7,"\u0061ge":null}'),
        ({"allOf": [AGE, {"required": ["b"]}]}, '{"age":7,"b":1,"c":1}', r'{"age":7,"b":1,"ag\u0065":""}'),
        ({"type": "string", "maxLength": 3}, r'"\u00e9\ud83d\ude00\u001b"', r'"\ud83d"'),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, '{"a":1}', '{"b":1}'),
        ({"contains": True}, "[1]", "[]"),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, "null", "1"),
        ({"prefixItems": [{"type": "null"}], "additionalItems": False}, "[null,1]", "[1]"),
        ({"$schema": DRAFT_7, "prefixItems": [{"type": "null"}]}, "[null]", "[1]"),
        ({"$schema": DRAFT_7, "items": [{"type": "null"}], "additionalItems": False}, "[null]", "[null,1]"),
        ({"items": [{"type": "null"}, {"$ref": "#/items/0"}]}, "[null,null]", "[null,1]"),
        ({"$schema": DRAFT_4, "type": "integer", "minimum": 0, "exclusiveMinimum": True}, "1", "0"),
        ({"$schema": DRAFT_4, "$ref": "#a", "definitions": {"a": {"id": "#a", "const": 1}}}, "1", "2"),
        ({"type": "number", "multipleOf": 0.1}, "0.3", "0.35"),
        ({"type": "string", "format": "date", "pattern": "^2"}, '"2000-02-29"', '"2100-02-29"'),
        ({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083}, '"https://[::1]:80/a?b#c"', '"/a"'),
        ({"type": "string", "format": "iri-reference"}, '"../é"', '"a b"'),
        ({"type": "string", "format": "email", "maxLength": 254}, '"a.b+c@d-e.f"', '"a..b@c"'),
        ({"type": "string", "format": "duration"}, '"P1Y2M3DT4H5M"', '"P1DT"'),
    ],
)
def test_the_grammar_and_the_validator_follow_the_schema(tokenizer, schema, good, bad):
    assert accepts(tokenizer, {"json": schema}, good) and not accepts(tokenizer, {"json": schema}, bad)
    assert fault(good, simplified(schema)) is None


def _parses(parse, text):
    try:
        return parse(text) is not None
    except ValueError:
        return False


def test_dates_and_addresses_are_those_that_python_takes():
    random = Random(0)
    for _ in range(3000):
        year = random.choice([random.randrange(10000), random.randrange(100) * 100])
        text = f"{year:04}-{random.choice([2, random.randrange(14)]):02}-{random.randrange(27, 33):02}"
        assert bool(re.fullmatch(FORMATS["date"], text)) == _parses(date.fromisoformat, text), text
        groups = random.choices(["", "0", "beef", "1.2.3.4"], [2, 9, 9, 1], k=random.randint(3, 9))
        text = ":".join(groups)
        assert bool(re.fullmatch(FORMATS["ipv6"], text)) == _parses(ipaddress.IPv6Address, text), text


def test_random_answers_are_valid(tokenizer):
    short = {"type": "string", "maxLength": 2}
    tree = {"properties": {"a": {"anyOf": [{"$ref": "#"}, short]}}, "type": "object", "additionalProperties": short}
    moment = {"type": "string", "format": "date-time"}
    random = Random(0)
    for schema in (tree, moment, {"type": "array", "items": {"enum": [1.5, "<tool_call>"]}, "maxItems": 3}):
        first = start(tokenizer, {"json": schema, "disable_any_whitespace": True})
        for _ in range(12):
            text = tokenizer.decode(walk(first.grammar, random))
            jsonschema.validate(json.loads(text), schema)
            assert fault(text, first.grammar.schema) is None
            assert schema is not moment or datetime.fromisoformat(json.loads(text).upper())
    assert not first.allows(END)


def test_the_validator_finds_what_the_grammar_lets_through(tokenizer):
    patterned = {"patternProperties": {"^a": {"type": "null"}}}
    for schema, text in ((patterned, r'{"\u0061":1}'), ({"exclusiveMaximum": 1}, "0." + "9" * 20)):
        assert accepts(tokenizer, {"json": schema}, text) and "against" in fault(text, simplified(schema))
    assert fault('{"a":null,"b":1}', patterned) is None and "no JSON" in fault("NaN", {})


def test_a_key_that_comes_again_under_an_escape_must_match_its_pattern(tokenizer):
    schema = {"properties": {"a": {"type": "string", "format": "date"}}, "required": ["a"], "maxProperties": 2}
    text = r'{"a":"2024-01-01","\u0061":"never"}'
    assert accepts(tokenizer, {"json": schema}, text) and "against pattern" in fault(text, simplified(schema))


def test_a_schema_in_a_grammar_follows_the_same_rules(tokenizer):
    schema = AGE | {"propertyNames": {"type": "string"}, "x-guidance": {"whitespace_flexible": False}}
    grammar = {
        "grammar": f'// %json {{\nstart: "%json {{" /%json [{{]/ age # %json {{\nage: %json {json.dumps(schema)}'
    }
    assert accepts(tokenizer, grammar, '%json {%json {{"age":7,"b":1}')
    for bad in (r'{"age":7,"\u0061ge":"old"}', '{"age": 7}'):
        assert not accepts(tokenizer, grammar, "%json {%json {" + bad)
    with pytest.raises(InvalidRequestError, match="the grammar is invalid"):
        start(tokenizer, {"grammar": "start: %json " + '{"items":' * 20000})


def test_the_validator_gives_no_pattern_to_python_and_fetches_nothing(monkeypatch):
    slow, text = "^(a+)+$", "a" * 200 + "!"
    schema = {"properties": {"s": {"pattern": slow}}, "patternProperties": {slow: False}, "additionalProperties": {}}
    schema = simplified({"$schema": DRAFT_7, "anyOf": [{"type": "array", "items": {"$ref": "#"}}, schema]})
    assert fault(json.dumps([{"s": "aa", text: 1}]), schema) is None and fault('{"aa":1}', schema)
    assert fault(json.dumps({"s": text}), schema)
    fetched = []
    monkeypatch.setattr("urllib.request.urlopen", fetched.append)
    assert "Unresolvable" in fault("1", {"$ref": "https://example.invalid/a"}) and not fetched


def test_the_validator_takes_a_bounded_number_of_steps(monkeypatch):
    monkeypatch.setattr(validation, "MAX_STEPS", 2000)
    tagged = [{"prefixItems": [{"const": tag}, {"$ref": "#"}]} for tag in range(4)]
    assert fault("[3," * 20 + "0" + "]" * 20, {"anyOf": tagged}) is None
    doubling = {"items": {"allOf": [{"$ref": "#"}, {"$ref": "#"}]}}
    assert "more than 2000 steps" in fault("[" * 40 + "]" * 40, doubling)
