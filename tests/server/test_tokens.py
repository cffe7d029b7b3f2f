"""What a reply says of each token is whole, and lines up with its text."""

import pytest

from tests.server.harness import SUM, WORKING


def test_the_sdks_stream_helper_ends_with_the_whole_answer(demo):
    call = {"model": demo.model, "messages": [{"role": "user", "content": "96+149-30"}], "temperature": 0, "n": 3}
    call |= {"logprobs": True, "top_logprobs": 1, "extra_body": {"return_token_ids": True}}
    whole = demo.client.chat.completions.create(**call)
    with demo.client.chat.completions.stream(**call) as stream:
        joined = stream.get_final_completion()
    for got, expected in zip(joined.choices, whole.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", WORKING)
        assert [entry.token for entry in got.logprobs.content] == [*WORKING, "<|endoftext|>"]
        assert got.message.exit_depths == expected.message.exit_depths == expected.exit_depths
        assert (got.message.token_ids, got.prompt_token_ids) == (expected.token_ids, expected.prompt_token_ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "offsets"),
    [
        ({"stop": "30="}, "245-", [0, 1, 2, 3, 4, 4, 4]),
        ({"stop": "30=", "include_stop_str_in_output": True}, "245-30=", [*range(7)]),
        ({"stop": "5-30x"}, WORKING, [*range(11)]),
        ({"stop": "15<|endoftext|>", "ignore_eos": True}, "245-30=2", [*range(9), 8, 8]),
        ({"stop": "-30", "echo": True}, SUM + "245", [*range(14), 13, 13]),
    ],
)
def test_offsets_stay_inside_a_text_that_a_stop_cuts(demo, stream, fields, text, offsets):
    answer = demo.complete(SUM, logprobs=0, stream=stream, extra_body=fields)
    parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(part.text for part in parts) == text
    assert [offset for part in parts for offset in part.logprobs.text_offset] == offsets
    assert "echo" in fields or all(len(part.exit_depths) == len(part.logprobs.tokens) for part in parts)


def test_offsets_hold_among_split_and_broken_characters(serve, byte_model):
    bias = dict.fromkeys([*"a\u00e9\u8a9e".encode(), 256], 100)
    fields = {"n": 12, "seed": 0, "temperature": 9, "max_tokens": 20, "logprobs": 0, "logit_bias": bias, "echo": True}
    prompt = [0xE8, 0xAA, *b"a\xc3\xa9"]
    for choice in serve(byte_model).complete(prompt, extra_body={"return_token_ids": True}, **fields).choices:
        ids = prompt + choice.token_ids
        for at, (token, offset) in enumerate(zip(ids, choice.logprobs.text_offset, strict=True)):
            expected = len(choice.text) if token == 256 else len(bytes(ids[: at + 1]).decode(errors="replace")) - 1
            assert offset == expected


@pytest.mark.parametrize("stream", [False, True])
def test_parts_of_characters_each_keep_their_entry_among_the_likeliest(serve, byte_model, stream):
    server = serve(byte_model)

    def likeliest(**extra):
        answer = server.complete(
            "\u4e2d\U0001f600", echo=True, logprobs=20, max_tokens=3, stream=stream, extra_body=extra
        )
        return [top for part in (answer if stream else [answer]) for top in part.choices[0].logprobs.top_logprobs][1:]

    for named, numbered in zip(likeliest(), likeliest(return_tokens_as_token_ids=True), strict=True):
        assert list(named.values()) == pytest.approx(list(numbered.values()), abs=1e-4)
        spelt = [name for name in named if name.startswith("bytes:\\x")]
        assert spelt
        for name in spelt:
            assert named[name] == pytest.approx(numbered[f"token_id:{int(name[-2:], 16)}"], abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_completions_tokens_spell_its_text_even_where_they_split_characters(serve, byte_model, stream):
    prompt, bias = "a\u4e2d\U0001f600", dict.fromkeys("b\u00e9".encode(), 100)
    fields = {"seed": 0, "temperature": 9, "max_tokens": 20, "logprobs": 2, "logit_bias": bias, "echo": True}
    answer = serve(byte_model).complete(prompt, stream=stream, **fields)
    parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    names, offsets, logprobs, likeliest = (
        [item for part in parts for item in getattr(part.logprobs, column)]
        for column in ("tokens", "text_offset", "token_logprobs", "top_logprobs")
    )
    assert names[:3] == ["a", "bytes:\\xe4", "bytes:\\xb8"] and "bytes:\\xc3" in names[8:]
    data = b"".join(bytes.fromhex(name[8:]) if name.startswith("bytes:") else name.encode() for name in names)
    assert data.decode(errors="replace") == "".join(part.text for part in parts)
    assert offsets == [len(data[: at + 1].decode(errors="replace")) - 1 for at in range(len(data))]
    assert [top[name] for name, top in zip(names[1:], likeliest[1:], strict=True)] == logprobs[1:]
