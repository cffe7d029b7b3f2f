import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text import samples

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
texts = st.lists(st.sampled_from([*"abc  \né😀語\ufffd", "ab", "<s>", "</s>"]), max_size=24).map("".join)
stop_lists = st.lists(st.text("ab é😀", min_size=1, max_size=4), min_size=1, max_size=4)


def cut_at_first_stop(text, stops):
    matches = [(text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text]
    if not matches:
        return text, None
    _, start, stop = min(matches)
    return text[:start], stop


def run(tokenizer, ids, stops=(), prompt=(), skip=True):
    stream = tokenizer.stream(prompt, stops, skip)
    return [*map(stream.push, ids), stream.finish()], stream.stop_reason


def byte_ids(data, oracle):
    """One token for each byte, valid UTF-8 or not."""
    if oracle.token_to_id("<0x00>") is not None:
        return [oracle.token_to_id(f"<0x{byte:02X}>") for byte in data]
    return [oracle.token_to_id(chr(byte + 0xA2 if 0x7F <= byte <= 0xA0 else byte)) for byte in data]


@seeded
@given(prompt=texts, text=texts, skip=st.booleans())
def test_pieces_continue_the_prompt_as_the_library_decodes_it(pair, prompt, text, skip):
    tokenizer, oracle = pair
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(text, add_special_tokens=False)
    pieces, _ = run(tokenizer, ids, prompt=prompt_ids, skip=skip)
    assert tokenizer.decode(prompt_ids, skip) + "".join(pieces) == oracle.decode(prompt_ids + ids, skip)
    assert pieces[-1] == ""


@seeded
@given(ids=st.lists(st.integers(0, 280), max_size=30))
def test_any_byte_level_ids_decode_as_in_the_library(byte_level, ids):
    assert "".join(run(byte_level, ids, skip=False)[0]) == samples.byte_level().decode(ids, False)


@seeded
@given(text=texts, stops=stop_lists)
def test_text_ends_before_the_first_complete_stop(pair, text, stops):
    tokenizer, oracle = pair
    ids = tokenizer.encode(text)
    pieces, reason = run(tokenizer, ids, stops)
    assert ("".join(pieces), reason) == cut_at_first_stop(oracle.decode(ids), stops)


@settings(seeded, max_examples=300)
@given(text=st.text("abc", max_size=30), stops=st.lists(st.text("abc", min_size=2, max_size=7), max_size=5))
def test_only_the_beginning_of_a_stop_is_held_back(byte_level, text, stops):
    stream = byte_level.stream([], stops, True)
    seen = released = ""
    for token in byte_level.encode(text):
        seen += byte_level.token_text(token)
        released += stream.push(token)
        expected, reason = cut_at_first_stop(seen, stops)
        if reason is None:
            expected = next(
                (seen[:at] for at in range(len(seen)) if any(stop.startswith(seen[at:]) for stop in stops)), seen
            )
        assert (released, stream.stop_reason) == (expected, reason)


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("xabcy", ["c", "ab"], ("x", "ab")),
        ("xabcy", ["bc", "abc"], ("x", "abc")),
        ("xabcy", ["abc", "b"], ("xa", "b")),
        ("aaab", ["aab"], ("a", "aab")),
        ("xab", ["abc"], ("xab", None)),
        ("a</think>b", ["</think>"], ("a", "</think>")),
        ("a</s>b", ["</s>"], ("a", "</s>")),
    ],
)
def test_which_stop_wins(byte_level, text, stops, expected):
    pieces, reason = run(byte_level, byte_level.encode(text), stops)
    assert ("".join(pieces), reason) == expected


def test_a_stop_does_not_reach_back_into_the_prompt(byte_level):
    assert run(byte_level, byte_level.encode("y"), ["xy"], prompt=byte_level.encode("x")) == (["y", ""], None)


def test_the_largest_stop_list(byte_level):
    stops = ["x" * 4093 + f"{index:03}" for index in range(256)]
    pieces, reason = run(byte_level, byte_level.encode("x" * 5000 + "255 and more"), stops)
    assert ("".join(pieces), reason) == ("x" * 907, stops[255])


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("😀a".encode(), ["", "", "", "😀", "a", ""]),
        ("\ufffd".encode(), ["", "", "\ufffd", ""]),
        (b"\xff\x80a", ["\ufffd", "\ufffd", "a", ""]),
        (b"\xf0\x9fa", ["", "", "\ufffda", ""]),
        (b"a\xf0\x9f", ["a", "", "", "\ufffd"]),
    ],
)
def test_a_character_is_released_with_its_last_byte(tmp_path, kind, data, expected):
    oracle = samples.KINDS[kind]()
    assert run(samples.load(tmp_path, oracle), byte_ids(data, oracle))[0] == expected


def test_finish_flushes_once_and_can_complete_a_stop(byte_level):
    ids = byte_ids(b"xa\xf0", samples.byte_level())
    assert run(byte_level, ids, ["a\ufffd"]) == (["x", "", "", ""], "a\ufffd")
    stream = byte_level.stream([], ["ab"], True)
    assert [*map(stream.push, ids), stream.finish(), stream.finish()] == ["x", "", "", "a\ufffd", ""]


@pytest.mark.parametrize(("prompt", "expected"), [("abc", " ab"), ("abc" + "</s>" * 40, " ab"), ("", "ab")])
def test_a_leading_space_stays_only_after_text(tmp_path, prompt, expected):
    tokenizer = samples.load(tmp_path, samples.byte_fallback())
    assert "".join(run(tokenizer, tokenizer.encode("ab"), prompt=tokenizer.encode(prompt))[0]) == expected


@pytest.mark.parametrize("token", ["ð", "ÿ", "</s>", "a"])
def test_an_endless_run_of_one_token_piles_nothing_up(byte_level, token):
    token_id = samples.byte_level().token_to_id(token)
    stream = byte_level.stream([], ["aaab"], True)
    tracemalloc.start()
    for _ in range(5000):
        stream.push(token_id)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000


def test_a_long_prompt_is_not_read(byte_level):
    assert run(byte_level, byte_level.encode("a"), prompt=range(10**6, 10**15))[0] == ["a", ""]


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("a</s>b", "</s>", "a"),
        ("ca</s>bc", "a</s>b", "c"),
        ("a<s></s>b", "<s></s>", "a"),
        ("a</s>c</s>", "</s>b", None),
    ],
)
def test_a_stop_may_spell_special_tokens(byte_level, skip, text, stop, expected):
    ids = byte_level.encode(text, add_special_tokens=False)
    pieces, reason = run(byte_level, ids, [stop], skip=skip)
    assert ("".join(pieces), reason) == ((expected, stop) if expected else (byte_level.decode(ids, skip), None))


def test_a_hidden_token_matches_only_a_stop_that_spells_all_of_it(byte_level):
    pieces, reason = run(byte_level, byte_level.encode("a</s>b<s>c"), ["s", "</s>x", "bc"])
    assert ("".join(pieces), reason) == ("a", "bc")


def test_a_prompts_tokens_start_where_their_text_does(pair):
    tokenizer, _ = pair
    text = "ab  c</s>\u8a9e\U0001f600 \u00e9\nz"
    ids, starts = tokenizer.encode(text), tokenizer.token_starts(text, add_special_tokens=True)
    assert len(starts) == len(ids) and starts == sorted(starts)
    for token, start in zip(ids, starts, strict=True):
        if (spelt := tokenizer.token_text(token).strip()) and spelt in text:
            assert text[start:].lstrip().startswith(spelt)


def test_a_prompt_that_ends_inside_a_character_leaves_it_to_the_text(byte_level):
    ids = byte_level.encode("b語c")
    for cut, wanted in zip(range(1, 5), ("語c", "語c", "語c", "c"), strict=True):
        stream = byte_level.stream(ids[:cut], (), True)
        assert "".join(map(stream.push, ids[cut:])) + stream.finish() == wanted
