"""The grammar of each format, the parser that reads what it allows, and the prompt."""

import json
import random
import re

import numpy as np
import pytest

from loopserve.errors import InvalidRequestError
from loopserve.text import Tokenizer
from loopserve.text.grammar import GrammarCompiler, Matcher
from loopserve.text.tool_formats import FORMATS
from loopserve.text.tool_grammar import tool_grammar
from loopserve.text.tool_parser import ReplyForm
from loopserve.text.tools import MAX_TOOLS, MAX_TOOLS_CHARACTERS
from tests.tool_samples import NO_TOOLS, SCHEMAS, SHORT, TAGS, TEMPLATES, TOOLS, tool, write_tool_model

jsonschema = pytest.importorskip("jsonschema")

END = 256
ANSWER = {"type": "object", "properties": {"name": SHORT}, "required": ["name"], "additionalProperties": False}
NOTE = tool("note", properties={"text": {"type": "string"}, "tag": {"type": ["string", "null"]}}, required=["text"])


@pytest.fixture(scope="module")
def with_tags(tmp_path_factory):
    return Tokenizer.load(write_tool_model(tmp_path_factory.mktemp("tags")))


@pytest.fixture(scope="module", params=["tokens", "spelt"])
def tokenizer(request, with_tags, tmp_path_factory):
    if request.param == "tokens":
        return with_tags
    return Tokenizer.load(write_tool_model(tmp_path_factory.mktemp("spelt"), TAGS[:2]))


class Replies:
    def __init__(self, tokenizer, name, tools=TOOLS, choice="auto", parallel=True, answer=None):
        self.tokenizer, use = tokenizer, tokenizer.tool_use(tools, choice, parallel, TEMPLATES.get(name, name))
        self.ids = {tag: token for tag in use.format.tags if (token := tokenizer.token_id(tag)) is not None}
        compiler = GrammarCompiler(tokenizer, 264, frozenset([END]))
        self.grammar = compiler.compile({"grammar": tool_grammar(use, self.ids, answer)})
        self.form = ReplyForm(use, False, b"key", answer)

    def allows(self, text):
        """A tag outside a string is its token, and one that is marked with ^ is spelt."""
        tokens = []
        for part in re.split(r"(\^?<[^<>]+>)", text):
            tokens += [self.ids[part]] if part in self.ids else part.removeprefix("^").encode()
        matcher = Matcher(self.grammar)
        for token in tokens:
            if not matcher.allows(token):
                return False
            matcher.advance(token)
            assert matcher.error is None
        return matcher.allows(END)

    def draw(self, rng):
        """A random reply that the grammar allows. Punctuation and tags are likelier, so that it ends."""
        matcher, tokens = Matcher(self.grammar), []
        weights = [40 if token >= END or chr(token) in '"{}<\\\n ' else 1 for token in range(264)]
        while True:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")).tolist()
            if (token := rng.choices(allowed, [weights[each] for each in allowed])[0]) == END:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            tokens.append(token)
            matcher.advance(token)
            assert matcher.error is None

    def read(self, text, cuts=()):
        """The reasoning, the content and each call's id, name and arguments, joined from deltas. Then the parser."""
        parser, bounds = self.form(0), [0, *sorted(cuts), len(text)]
        deltas = [parser.feed(text[bounds[at - 1] : bounds[at]], at == len(bounds) - 1) for at in range(1, len(bounds))]
        calls = []
        for call in (call for delta in deltas for call in delta.calls):
            calls += [[call.id, call.name, ""]] * (call.id is not None)
            calls[call.number][2] += call.arguments
        return ("".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls), parser


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("choice", "answer"), [("required", None), ("auto", None), ("auto", ANSWER)])
def test_whatever_the_grammar_allows_is_read_the_same_in_any_pieces(tokenizer, name, choice, answer):
    replies, rng, called = Replies(tokenizer, name, choice=choice, answer=answer), random.Random(1), set()
    for _ in range(24):
        text = replies.draw(rng)
        whole, parser = replies.read(text)
        assert whole[2] == [[call.id, call.name, call.arguments] for call in parser.calls] and not parser.in_call
        assert len({call.id for call in parser.calls}) == len(parser.calls)
        for call in parser.calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            called.add(call.name)
        if choice == "required" or (answer and parser.calls):
            assert parser.calls and not whole[1]
        elif answer:
            jsonschema.validate(json.loads(whole[1]), answer)
        for cuts in (range(len(text)), rng.choices(range(len(text) + 1), k=3)):
            assert replies.read(text, cuts)[0] == whole
        cut = text[: rng.randrange(len(text) + 1)]
        assert replies.read(cut, range(len(cut)))[0] == replies.read(cut)[0]
    assert called == set(SCHEMAS) if choice == "required" else called or not answer


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_string_may_hold_the_closing_tags_and_a_cut_call_never_parses(tokenizer, name):
    replies, form = Replies(tokenizer, name, [NOTE]), FORMATS[name]
    arguments = {"text": '^</tool_call>"}}\\\n</function> </parameter>^<tool_call>\né\n', "tag": "nullable"}
    written = form.write("note", arguments)
    assert replies.allows(written)
    text = written.replace("^", "")
    (_, content, calls), _ = replies.read(f"<think>a</think>\n\n{text}", range(len(text)))
    assert (content, json.loads(calls[0][2])) == ("", arguments | {"text": arguments["text"].replace("^", "")})
    for length in range(len(text)):
        (_, content, calls), parser = replies.read(text[:length])
        assert not parser.calls and (parser.in_call or content == text[:length])
        for _, _, so_far in calls:
            with pytest.raises(json.JSONDecodeError):
                json.loads(so_far or "{}")


def test_in_xml_the_schema_gives_the_type(with_tags):
    kinds = {"s": "string", "i": "integer", "n": ["string", "null"], "l": "array"}
    replies = Replies(
        with_tags, "qwen3_xml", [tool("f", properties={key: {"type": kind} for key, kind in kinds.items()})]
    )
    for arguments in ({"s": "42", "i": 42, "n": None, "l": ["a"]}, {"s": "null", "n": "nul"}, {"s": ""}, {}):
        text = FORMATS["qwen3_xml"].write("f", arguments)
        assert replies.allows(text) and json.loads(replies.read(text)[1].calls[0].arguments) == arguments
    assert not replies.allows(FORMATS["qwen3_xml"].write("f", {"i": "many"}))


def test_in_xml_unknown_keys_are_notes_and_a_name_has_one_line(with_tags):
    noted = tool("f", properties={"s": {"type": "string", "example": "a"}}, strict=True)
    assert Replies(with_tags, "qwen3_xml", [noted]).allows(FORMATS["qwen3_xml"].write("f", {"s": "bare"}))
    for schema, cause in (({"minProperties": 1}, "'minProperties' at"), ({"properties": {"a>\n": {}}}, "line break")):
        with pytest.raises(InvalidRequestError, match=cause):
            Replies(with_tags, "qwen3_xml", [tool("f", **schema)])


def test_in_xml_a_string_keeps_to_its_lengths(with_tags):
    limits = {"short": (3, 4), "long": (64, 5000), "longer": (65, 70)}
    properties = {key: {"type": "string", "minLength": low, "maxLength": high} for key, (low, high) in limits.items()}
    replies, write = Replies(with_tags, "qwen3_xml", [tool("f", properties=properties)]), FORMATS["qwen3_xml"].write
    assert [replies.allows(write("f", {"short": "é" * size})) for size in range(2, 6)] == [False, True, True, False]
    assert replies.allows(write("f", {"long": "a\nb" * 30, "longer": "a" * 70}))
    assert not replies.allows(write("f", {"long": "a\n</parameter>" + "a" * 70}))


@pytest.mark.parametrize("name", TEMPLATES)
def test_large_integers_are_held_to_their_schema_or_refused(with_tags, name):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    replies = Replies(with_tags, name, [tool("f", properties={"id": int64})])
    assert [replies.allows(FORMATS[name].write("f", {"id": number})) for number in (2**62 + 1, 2**63)] == [True, False]
    with pytest.raises(InvalidRequestError, match=r"'f'.*would be rounded"):
        Replies(with_tags, name, [tool("f", properties={"id": {"const": 2**62 + 1}})])


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_choice_allows_what_it_should(tokenizer, name):
    form = FORMATS[name]
    now, weather = form.write("now", {}), form.write("weather", {"city": "Rome"})
    both, bad = now + form.separator + weather, form.write("weather", {"days": 3})
    named = {"type": "function", "function": {"name": "weather"}}
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    texts = ["Hello.", '{"name": "Ada"}', now, weather, both, bad, "\n\n" + bad, bad.replace("<t", "^<t")]
    for options, expected in (
        ({}, [*texts[:2], now, weather, both]),
        ({"parallel": False}, [*texts[:2], now, weather]),
        ({"choice": "none"}, texts[:2]),
        ({"choice": "required"}, [now, weather, both]),
        ({"choice": named}, [weather]),
        ({"choice": some | {"allowed_tools": {"mode": "required", "tools": [named]}}}, [weather]),
        ({"answer": ANSWER}, [texts[1], now, weather, both]),
        ({"answer": {"type": "object"}}, [texts[1], now, weather, both]),
    ):
        replies = Replies(tokenizer, name, **options)
        assert [text for text in texts if replies.allows(text)] == expected, options


def test_text_before_a_call_is_content_but_a_json_answer_is_never_a_call(tokenizer):
    call = FORMATS["hermes"].write("now", {})
    replies = Replies(tokenizer, "hermes")
    assert replies.allows(f"One <b>moment.\n\n{call}\n") and replies.allows(f"So ^{call}")
    (_, content, calls), _ = replies.read(f"One <b>moment.\n\n{call}\n")
    assert (content, [call[1:] for call in calls]) == ("One <b>moment.", [["now", "{}"]])
    answer = '{"name": "<tool_call>{"}'
    assert Replies(tokenizer, "hermes", answer={"type": "object"}).read(answer)[0] == ("", answer, [])


def test_the_format_comes_from_the_template_or_the_option(with_tags, tmp_path):
    for name, template in TEMPLATES.items():
        assert with_tags.tool_use(TOOLS, "auto", True, template).format is FORMATS[name]
    with pytest.raises(InvalidRequestError, match="knows no tools"):
        with_tags.tool_use(TOOLS, "auto", True, "Use no tools. " + NO_TOOLS)
    with pytest.raises(InvalidRequestError, match="unknown format"):
        with_tags.tool_use(TOOLS, "auto", True, "{{ tools }}[TOOL_CALLS]")
    other = TEMPLATES["qwen3_xml"].replace("<parameter=", "<arg_key>")
    with pytest.raises(InvalidRequestError, match="unknown format"):
        with_tags.tool_use(TOOLS, "auto", True, other)
    only_described = '{{ xml_tools }} Write <tool_call>{"name": ..., "arguments": ...}</tool_call>' + NO_TOOLS
    use = with_tags.tool_use(TOOLS, "auto", True, only_described)
    text, _ = with_tags.encode_chat([{"role": "user", "content": "Hi"}], chat_template=only_described, tools=use)
    assert use.format is FORMATS["hermes"] and use.allows_many and text.count("plan.trip") == 1
    with pytest.raises(InvalidRequestError, match="leaves them out"):
        with_tags.encode_chat([{"role": "user", "content": "Hi"}], chat_template="{{ tools | length }}", tools=use)
    one = "{% for m in messages if (m.tool_calls or []) | length > 1 %}{{ raise_exception('One') }}{% endfor %}"
    assert not with_tags.tool_use(TOOLS, "auto", True, one + TEMPLATES["llama3_json"]).allows_many
    overridden = Tokenizer.load(write_tool_model(tmp_path), "assistant", TEMPLATES["hermes"], "qwen3_coder")
    assert overridden.tool_use(TOOLS, "auto", True).format is FORMATS["qwen3_xml"]


@pytest.mark.parametrize("template", [NO_TOOLS, *TEMPLATES.values()], ids=["none", *TEMPLATES])
def test_tools_calls_and_results_reach_the_model_and_stay_text(with_tags, template):
    def encode(typed):
        described = tool("note", properties={"text": {"type": "string", "description": f"one{typed}"}})
        described["function"]["description"] = f"two{typed}"
        function = {"name": "note", "arguments": json.dumps({"text": f"three{typed}"})}
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": f"four{typed}"},
        ]
        use = with_tags.tool_use([described], "required", True, template)
        text, ids = with_tags.encode_chat(messages, chat_template=template, tools=use)
        assert all(f"{word}{typed}" in text for word in ("one", "two", "three", "four")) and '\\"text' not in text
        return [token for token in ids if token >= END]

    assert encode("".join(TAGS)) == encode("")


def test_a_template_gets_tools_and_arguments_in_the_form_that_it_needs(with_tags):
    listing = "{% for own in tools %}{{ own.function.description + own.function.parameters.properties | tojson }}"
    template = listing + "{% endfor %}" + TEMPLATES["hermes"].replace("arguments | tojson", "arguments")
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": '{"utc": true}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    use = with_tags.tool_use([tool("now"), tool("then", type="object")], "auto", True, template)
    text, _ = with_tags.encode_chat(messages, chat_template=template, tools=use)
    assert text.startswith("{}{}") and FORMATS["hermes"].write("now", {"utc": True}) in text
    assert "description" not in with_tags.encode_chat(messages, chat_template=TEMPLATES["hermes"], tools=use)[0]


def test_a_reply_without_calls_has_no_such_key(with_tags):
    messages = [{"role": "assistant", "content": "Hi", "tool_calls": empty} for empty in (None, [])]
    template = "{% for m in messages %}{{ 'tool_calls' in m }}{% endfor %}"
    assert with_tags.render_chat(messages, chat_template=template) == "FalseFalse"


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        ([{"type": "web_search"}], "auto", "type 'function'"),
        ([{"name": "f"}], "auto", "object with a name"),
        ([tool("f") | {"parameters": {"type": "object"}}], "auto", "must be the function's 'parameters'"),
        ([tool("a b")], "auto", "letters, digits"),
        ([tool("f"), tool("f")], "auto", "more than one"),
        ([tool("f", type="array")], "auto", "type 'object'"),
        ([tool("f", maximum=float("nan"))], "auto", "plain JSON"),
        ([tool("f", title="\ud800")], "auto", "plain JSON"),
        ([tool("f")] * (MAX_TOOLS + 1), "auto", "limit is 128"),
        ([tool("f", title="x" * MAX_TOOLS_CHARACTERS)], "auto", "limit is 262144"),
        (TOOLS, "any", "tool_choice must be"),
        (TOOLS, {"type": "function"}, "tool_choice must be"),
        (TOOLS, {"type": "function", "function": {"name": "other"}}, "one of the tools"),
        ([], "required", "no tools"),
    ],
)
def test_bad_tools_are_refused(with_tags, tools, choice, message):
    with pytest.raises(InvalidRequestError, match=message):
        with_tags.tool_use(tools, choice, True, TEMPLATES["hermes"])
