"""What a compiled constraint allows, token by token, and what is refused on arrival."""

import json
import re
from random import Random

import pytest
import tokenizers

from loopserve import InvalidRequestError, SamplingParams
from loopserve.sampling_params import StructuredOutputsParams
from loopserve.settings.structured import MAX_CONSTRAINT_CHARS, MAX_PROPERTIES
from loopserve.text import Tokenizer, grammar_trial, vocabulary
from loopserve.text.grammar import GrammarCompiler, Matcher, Thinking
from tests.text import samples

END, VOCAB = 0, 400
TAGS = ["<think>", "</think>", "<tool_call>"]


def make_tokenizer(folder, tags):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([">{", ">!", "think", "yes", "true"], trainer)
    backend.add_tokens(tags)
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tags"), TAGS)


def start(tokenizer, constraint, thinking=Thinking.NO, end=END):
    checked = SamplingParams(structured_outputs=constraint).structured_outputs
    return Matcher(GrammarCompiler(tokenizer, VOCAB, frozenset([end])).compile(checked, thinking))


def accepts(tokenizer, constraint, text, thinking=Thinking.NO):
    """`text` may be a list of pieces, which are encoded one by one."""
    matcher = start(tokenizer, constraint, thinking)
    for token in [token for piece in ([text] if isinstance(text, str) else text) for token in tokenizer.encode(piece)]:
        if not matcher.allows(token):
            return False
        matcher.advance(token)
        assert matcher.error is None
    return matcher.allows(END)


def walk(grammar, random):
    """The tokens of a random answer."""
    matcher, tokens = Matcher(grammar), []
    while (token := random.choice([token for token in range(VOCAB) if matcher.allows(token)])) != END:
        matcher.advance(token)
        assert matcher.error is None
        tokens.append(token)
    return tokens


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"\d+/\d"}, "12/3", "12/"),
        ({"choice": ["", 'a"\\\x7f\n😀', "yes"]}, 'a"\\\x7f\n😀', "ye"),
        ({"choice": ["", "yes"]}, "", "yesyes"),
        ({"json_object": True}, '{"a": [1, true]}', "[1]"),
        ({"json": {}}, "[1]", "[1,]"),
        ({"json": {"type": "integer", "minimum": 0, "maximum": 2**53 + 3}}, str(2**53), str(2**53 + 4)),
        ({"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}, str(-(2**62) - 1), str(2**63)),
        ({"json": {"required": ["a"], "minProperties": 2}}, '{"a":1,"b":1}', '{"a":1,"a":1}'),
        ({"json": {"const": {"minProperties": 2}}}, '{"minProperties":2}', "{}"),
        ({"json": '\ufeff{"type": "array"}\r\n'}, "[" + " " * 32 + "]", "[" + " " * 33 + "]"),
        ({"json": {"type": "array"}, "disable_any_whitespace": True}, "[1,2]", "[1, 2]"),
        ({"json": {"type": "array"}, "whitespace_pattern": " "}, "[1, 2]", "[1,\n2]"),
        ({"grammar": 'x: "a"+\r\n?start: x <tool_call>\r\n'}, "aa<tool_call>", "aa"),
        ({"grammar": '# GBNF\nroot ::= "a" [0-9]+'}, "a12", "a"),
    ],
)
def test_each_kind_accepts_its_own_language(tokenizer, constraint, good, bad):
    assert accepts(tokenizer, constraint, good) and not accepts(tokenizer, constraint, bad)


@pytest.mark.parametrize("tags", [TAGS, []], ids=["tokens", "spelt"])
def test_a_thought_is_free_and_the_constraint_starts_after_it(tmp_path, tags):
    tokenizer, digits = make_tokenizer(tmp_path, tags), {"regex": "[0-9]+"}
    texts = "12", "a {</think>12", "<think>a {</think>12", "<think>a", "<think>a</think>", "<think></think>a</think>1"
    found = {thinking: [accepts(tokenizer, digits, text, thinking) for text in texts] for thinking in Thinking}
    assert found == {
        Thinking.NO: [True, False, False, False, False, False],
        Thinking.IS_OPEN: [False, True, not tags, False, False, False],  # a thought has no special tokens
        Thinking.MAY_OPEN: [True, False, True, False, False, False],
    }
    assert accepts(tokenizer, digits, ["a</", "think", ">", "1"], Thinking.IS_OPEN)
    assert not accepts(
        tokenizer, digits, ["a</", "think", ">!", "1"], Thinking.IS_OPEN
    )  # one token spans the tag's end


def test_special_tokens_of_a_grammar_follow_a_thought(tokenizer):
    call = {"grammar": 'start: /[^<]*/ <tool_call> %json {"type": "boolean"}'}
    assert accepts(tokenizer, call, "<think>a<b</think>so<tool_call>true", Thinking.MAY_OPEN)
    assert not accepts(tokenizer, call, "<think>a</think>so<tool_call>yes", Thinking.MAY_OPEN)


def test_an_end_token_that_is_also_text_cannot_cut_an_answer_short(tokenizer):
    end, other = tokenizer.encode("ab")
    matcher = start(tokenizer, {"regex": "[a-z]"}, end=end)
    assert matcher.allows(other) and not matcher.allows(end)
    matcher.advance(other)
    assert matcher.allows(end)


def test_a_long_chain_of_rules_does_not_overflow_the_stack(tokenizer):
    rules = "".join(f'r{index}: "a" r{index + 1} | "b"\n' for index in range(20000))
    assert accepts(tokenizer, {"grammar": f'start: r0\n{rules}r20000: "c"'}, "aab")


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ("a+", "must be a mapping"),
        ({}, "got none"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"structural_tag": "{}"}, "structural_tag"),
        ({"regex": "a", "whitespace_pattern": " "}, "only for JSON"),
        ({"regex": 1}, "must be a string"),
        ({"regex": "\ud800"}, "lone surrogate"),
        ({"regex": "a" * (MAX_CONSTRAINT_CHARS + 1)}, f"the limit is {MAX_CONSTRAINT_CHARS}"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"choice": []}, "at least one string"),
        ({"choice": "ab"}, "must be a list"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "the grammar is invalid"),
        ({"grammar": 'start: %json {"x-guidance": {"lenient": true}, "not": {}}'}, '"not"'),
        ({"json_object": "yes"}, "true or false"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 10**5}, "nested too deeply"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": [1]}, "must be a JSON Schema"),
        ({"json": {"title": "a" * MAX_CONSTRAINT_CHARS}}, "the limit is"),
        ({"json": {"properties": dict.fromkeys(map(str, range(MAX_PROPERTIES + 1)), True)}}, "the limit is 4096"),
        ({"json": {"type": "word"}}, "Invalid type: word"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"x-guidance": {"lenient": True}, "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#"}}, "no token"),
        ({"json": {"items": {"minProperties": 2}}}, "repeat a key"),
        ({"json": {"properties": {"enum": {"enum": [{"id": 2**53 + 1}]}}}}, f"write {2**53 + 1} as a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_with_its_cause(tokenizer, constraint, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)):
        start(tokenizer, constraint)


SLOW_SCHEMA = {"patternProperties": {f"^{index}x": {"type": "null"} for index in range(1000)}}
SLOW_GBNF = "root ::= r0\n" + "".join(f'r{index} ::= "a" r{index + 1}\n' for index in range(9000)) + 'r9000 ::= "b"'


@pytest.mark.parametrize(
    "constraint",
    [{"json": SLOW_SCHEMA}, {"grammar": SLOW_GBNF}, {"grammar": f"start: <tool_call> %json {json.dumps(SLOW_SCHEMA)}"}],
    ids=["schema", "gbnf", "special token"],
)
def test_a_grammar_that_compiles_too_slowly_is_refused(tokenizer, monkeypatch, constraint):
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 0.3)
    with pytest.raises(InvalidRequestError, match=r"limit of 0\.3 seconds"):
        start(tokenizer, constraint)


def test_a_reference_to_another_document_is_not_fetched(tokenizer, tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "integer"}')
    with pytest.raises(InvalidRequestError, match="does not fetch"):
        start(tokenizer, {"json": {"$ref": other.as_uri()}})


def test_vllms_forms_give_the_same_settings():
    wanted = SamplingParams(structured_outputs={"choice": ["a"]})
    assert SamplingParams(structured_outputs=StructuredOutputsParams(choice=("a",), regex=None)) == wanted


def test_random_walks_through_a_pydantic_models_masks_parse(tokenizer):
    pydantic, random = pytest.importorskip("pydantic"), Random(0)
    point = pydantic.create_model("Point", __config__={"extra": "forbid"}, x=(int, pydantic.Field(ge=-5, le=99)))
    grammar = start(tokenizer, {"json": point}).grammar
    assert len({point.model_validate_json(tokenizer.decode(walk(grammar, random))).x for _ in range(10)}) > 5


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "normalising"])
def test_fixed_text_is_written_as_it_is_whatever_it_spells(tmp_path, kind):
    backend = samples.KINDS.get(kind, samples.byte_level)()
    if kind == "normalising":
        backend.normalizer = tokenizers.normalizers.NFKC()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.add_tokens(["<b>", tokenizers.AddedToken("[x]", lstrip=True, rstrip=True)])
    tokenizer, random = samples.load(tmp_path, backend), Random(0)
    compiler = GrammarCompiler(tokenizer, VOCAB, frozenset([END]))
    parts = [*samples.SPECIALS, "<b>", " [x] ", "e\u0301", "ﬁ", "▁", " ab", "abc", "😀", "\n"]
    for text in ["".join(random.choices(parts, k=4)) for _ in range(25)]:
        grammar = compiler.compile({"choice": [text]})
        stream = tokenizer.answer_stream(Matcher(grammar), (), True, False)
        assert "".join(map(stream.push, walk(grammar, random))) == text
    assert len(walk(compiler.compile({"choice": ["abc ab" * 200]}), random)) <= 600  # and not letter by letter


@pytest.mark.parametrize("includes_stop", [False, True])
def test_a_stop_string_ends_the_text_at_the_first_place_that_leaves_a_complete_answer(tmp_path, includes_stop):
    tokenizer, random, regex, stopped = samples.load(tmp_path), Random(0), "([abé ]{2}[cé]){1,6}", set()
    grammar = GrammarCompiler(tokenizer, VOCAB, frozenset([END])).compile({"regex": regex})
    for _ in range(200):
        stops = ["".join(random.choices("abcé ", k=random.randint(1, 2))) for _ in range(2)]
        tokens, matcher = walk(grammar, random), Matcher(grammar)
        whole, stream, text = tokenizer.decode(tokens), tokenizer.answer_stream(matcher, stops, True, includes_stop), ""
        for token in tokens:
            text += stream.push(token)
            if stream.stop_reason is not None:
                break
            matcher.advance(token)
        text += stream.finish() + (stream.stop_reason or "") * includes_stop
        cuts = (
            whole[: end - len(stop) * (not includes_stop)]
            for end in range(len(whole) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if whole[:end].endswith(stop)
        )
        assert text == next((cut for cut in cuts if re.fullmatch(regex, cut)), whole), (whole, stops)
        stopped.add(stream.stop_reason is not None)
    assert stopped == {False, True}


@pytest.mark.parametrize(("letter", "as_bytes"), [("a", "a"), ("é", "Ã©")])
def test_slices_change_no_mask_at_any_distance_from_a_strings_limit(tmp_path, monkeypatch, letter, as_bytes):
    tags = [as_bytes * count + end for count in range(2, 34) for end in ("", '"', "\\n")]
    tokenizer, masks = make_tokenizer(tmp_path, tags), []
    for slices in (vocabulary.SLICES, []):
        monkeypatch.setattr(vocabulary, "SLICES", slices)
        matcher = start(tokenizer, {"json": {"type": "string", "maxLength": 35}})
        masks.append([])
        for token in [token for char in '"' + letter * 35 for token in tokenizer.encode(char)]:
            matcher.advance(token)
            masks[-1].append(matcher.mask)
    assert masks[0] == masks[1] and len(set(masks[0])) > 33
