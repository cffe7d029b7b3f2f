import json
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from loopserve.checkpoint import locate
from loopserve.errors import CheckpointError, InvalidRequestError
from loopserve.text import Tokenizer
from tests.text import samples


def test_a_checkpoint_may_have_no_tokenizer(tmp_path):
    assert Tokenizer.load(tmp_path) is None


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("data", [b"", b'{"model": ', b"[]", b"\xff\xfe", b"version https://git-lfs.github.com/spec"])
def test_a_corrupt_file_is_named(tmp_path, name, data):
    samples.load(tmp_path)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=name):
        Tokenizer.load(tmp_path)


def test_a_broken_link_is_not_taken_for_no_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "gone")
    with pytest.raises(CheckpointError, match="is missing"):
        Tokenizer.load(tmp_path)


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = samples.byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=20)
    assert len(samples.load(tmp_path, backend).encode("0123456789")) == 10


def test_special_tokens_are_added_on_request(tmp_path):
    tokenizer = samples.load(tmp_path, samples.byte_fallback())
    assert tokenizer.encode("ab") == [0, *tokenizer.encode("ab", add_special_tokens=False)]


@pytest.mark.parametrize(("text", "message"), [("ab\ud83d", "lone surrogate at character 2"), (b"ab", "a string")])
def test_bad_text_is_refused(byte_level, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        byte_level.encode(text)


def test_text_outside_the_vocabulary_is_refused(tmp_path):
    tokenizer = samples.load(tmp_path, tokenizers.Tokenizer(models.WordLevel({"a": 0}, unk_token="?")))
    with pytest.raises(InvalidRequestError, match="cannot encode"):
        tokenizer.encode("b")


def test_thinking_tags_survive_decoding(byte_level):
    text = "<s><think>a</think>b</s>"
    assert byte_level.decode(byte_level.encode(text)) == "<think>a</think>b"
    assert byte_level.decode(byte_level.encode(text), skip_special_tokens=False) == text


def test_unknown_ids_give_no_text(pair):
    tokenizer, _ = pair
    assert tokenizer.decode(np.array([5000, *tokenizer.encode("ab a"), -1, 2**40])) == "ab a"
    assert tokenizer.token_text(5000) == ""


def test_token_text_shows_spaces_and_specials(pair):
    tokenizer, _ = pair
    assert [tokenizer.token_text(id_) for id_ in tokenizer.encode("c ab</s>")][-2:] == [" ab", "</s>"]


@pytest.mark.parametrize("decoder", [None, decoders.WordPiece(), decoders.Fuse()])
def test_other_decoders_agree_with_the_library(tmp_path, decoder):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "##b": 1, "c": 2, ".": 3}, unk_token="."))
    if decoder is not None:
        backend.decoder = decoder
    ids = [0, 1, 2, 0, 0, 3]
    assert samples.load(tmp_path, backend).decode(ids) == backend.decode(ids)


def test_eos_comes_from_either_file(tmp_path):
    assert samples.load(tmp_path).eos_token_ids == frozenset()
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert samples.load(tmp_path, eos_token=None).eos_token_ids == {1}
    assert samples.load(tmp_path, eos_token="<|end|>").eos_token_ids == {1}  # as in transformers, the older file wins
    assert samples.load(tmp_path, eos_token="<|end|>", added_tokens_decoder={}).eos_token_ids == {2}
    added = samples.load(tmp_path, eos_token="<new>", added_tokens_decoder={})
    assert added.eos_token_ids == set(added.encode("<new>")) == {samples.byte_level().get_vocab_size()}


def test_no_text_packs_tighter_than_the_bound(pair):
    tokenizer, _ = pair
    for text in ("</think>" * 50, " " * 400, "abc" * 100):
        assert len(text) <= tokenizer.max_token_chars * len(tokenizer.encode(text))


def test_the_bound_allows_for_composed_characters(tmp_path):
    backend = tokenizers.Tokenizer(models.BPE({"\u1f82": 0}, []))
    backend.normalizer = normalizers.NFC()
    tokenizer = samples.load(tmp_path, backend)
    text = unicodedata.normalize("NFD", "\u1f82")
    assert (tokenizer.encode(text), tokenizer.max_token_chars) == ([0], len(text))


@pytest.mark.parametrize(
    ("stage", "value"),
    [
        ("normalizer", normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])),
        ("normalizer", normalizers.Replace(tokenizers.Regex(" +"), " ")),
        ("normalizer", normalizers.Replace(" ", "")),
        ("pre_tokenizer", pre_tokenizers.Whitespace()),
        ("pre_tokenizer", pre_tokenizers.Split(" ", "removed")),
        ("model", models.BPE({"?": 0}, [], unk_token="?", fuse_unk=True)),
        ("model", models.WordLevel({"?": 0}, unk_token="?")),
    ],
)
def test_there_is_no_bound_if_text_can_vanish(tmp_path, stage, value):
    backend = samples.byte_level()
    setattr(backend, stage, value)
    tokenizer = samples.load(tmp_path, backend)
    assert len(tokenizer.encode(" " * 1000)) <= 1
    assert tokenizer.max_token_chars is None


def test_there_is_no_bound_if_a_token_swallows_spaces(tmp_path):
    backend = samples.byte_level()
    backend.add_tokens([AddedToken("<mask>", lstrip=True)])
    assert samples.load(tmp_path, backend).max_token_chars is None


def test_the_demo():
    tokenizer = Tokenizer.load(locate("demo"))
    assert tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": "1 + 2 ="}])) == list(b"1+2=")
    assert (tokenizer.eos_token_ids, tokenizer.end_of_turn_ids) == ({256}, frozenset())


def test_torch_is_not_imported():
    code = "import sys, loopserve.text; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
