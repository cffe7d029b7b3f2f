"""The ways in which a checkpoint's files describe its tokenizer, with transformers as the oracle."""

import json
import sys

import pytest
from tokenizers import pre_tokenizers

from loopserve.errors import CheckpointError
from loopserve.text import Tokenizer
from loopserve.training import TrainableModel
from tests.text import samples

TEXTS = ["ab abc", " ab", "<s>ab</s> ab<|end|>ba", "a <new> b<more>  <pad>c <img>", "e\u0301 12\n  ab", "a <|end|> b"]
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ image_token }}"
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>", "pad_token": "</s>"}
LLAMA = NAMED | {"tokenizer_class": "LlamaTokenizerFast"}
LISTED = {str(id_): {"content": text, "special": True} for id_, text in enumerate(samples.SPECIALS)}


def write(folder, backend, family="llama", older=None, added=None, **config):
    files = {
        "config": {"model_type": family},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE} | config,
        "special_tokens_map": older,
        "added_tokens": added,
    }
    for name, content in files.items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    backend.save(str(folder / "tokenizer.json"))


def assert_as_transformers(folder):
    from transformers import AutoTokenizer

    ours, oracle = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == (ids := oracle.encode(text)), text
        assert ours.decode(ids) == oracle.decode(ids, skip_special_tokens=True), text
    chat = [{"role": "user", "content": "ab"}]
    assert ours.render_chat(chat) == oracle.apply_chat_template(chat, tokenize=False)
    assert ours.eos_token_ids == {oracle.eos_token_id} - {None}


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens_decoder": {"1000": {"content": "<more>"}, "999": {"content": "<new>", "special": True}}},
        {"added_tokens_decoder": {"2": {"content": "<|end|>", "special": True, "lstrip": True, "rstrip": True}}},
        {"added_tokens_decoder": {"999": {"content": "<new>", "special": False}}, "eos_token": "<new>"},
        {"pad_token": "<pad>", "eos_token": "<new>", "additional_special_tokens": ["<more>"]},
        {"eos_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}},
        {"extra_special_tokens": {"image_token": "<img>"}},
        {"extra_special_tokens": ["<more>", "<new>"]},
        {"eos_token": "</s>", "older": {"eos_token": {"content": "<|end|>"}, "additional_special_tokens": ["<new>"]}},
        {"added_tokens_decoder": LISTED, "eos_token": "</s>", "older": {"eos_token": "<new>", "bos_token": "<s>"}},
        {"added": {"<more>": 269, "<new>": 268}, "eos_token": "<new>"},
        {"additional_special_tokens": ["<more>"], "older": {"additional_special_tokens": ["<pad>"]}},
        {"additional_special_tokens": ["<more>"], "older": {"extra_special_tokens": ["<pad>"]}},
        {"additional_special_tokens": ["<more>"], "extra_special_tokens": {"image_token": "<img>"}},
        {"extra_special_tokens": {"image_token": "<img>"}, "older": {"extra_special_tokens": ["<pad>"]}},
        {"model_specific_special_tokens": {"image_token": "<img>"}},
        {"tokenizer_class": "LlamaTokenizer"},
        {"split_special_tokens": True},
        NAMED | {"add_bos_token": True, "add_eos_token": True},
        LLAMA,
    ],
    ids=str,
)
def test_tokens_from_the_other_files(tmp_path, files):
    write(tmp_path, samples.byte_level(), **files)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": False}])
def test_llamas_class_decides_where_a_space_is_put(tmp_path, settings):
    write(tmp_path, samples.byte_fallback(), **LLAMA | settings)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("backend", [samples.byte_fallback, samples.byte_level])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": True}])
def test_mistral_keeps_its_file_whatever_class_is_stated(tmp_path, backend, settings):
    write(tmp_path, backend(), "mistral", **LLAMA | settings)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("stated", ["Qwen2Tokenizer", "PreTrainedTokenizerFast", None])
def test_qwens_class_normalises_and_splits(tmp_path, family, stated):
    write(tmp_path, samples.byte_level(), family, tokenizer_class=stated, **NAMED)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"tokenizer_class": "Qwen2Tokenizer"}, {"add_bos_token": True, "add_prefix_space": True}, {"add_eos_token": True}],
)
def test_a_vocabulary_and_merges(tmp_path, settings):
    backend = samples.byte_level()
    write(tmp_path, backend, added_tokens_decoder=LISTED, **NAMED | {"tokenizer_class": "GPT2Tokenizer"} | settings)
    (tmp_path / "tokenizer.json").unlink()
    backend.model.save(str(tmp_path))
    assert_as_transformers(tmp_path)


def write_sentencepiece(folder, kind="bpe", **config):
    from sentencepiece import SentencePieceTrainer

    pytest.importorskip("transformers", minversion="5.24")  # the lower bound of the extra 'sentencepiece'
    write(folder, samples.byte_level(), **config)
    (folder / "tokenizer.json").unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(["ab abc ba", "a b c 12 abab", "cab bab"] * 4),
            model_writer=file,
            model_type=kind,
            vocab_size=280,
            hard_vocab_limit=False,
            byte_fallback=True,
            user_defined_symbols=["<img>"],
            minloglevel=2,
        )


@pytest.mark.parametrize(
    "settings",
    [
        LLAMA | {"add_bos_token": True},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True, "added": {"<new>": 280}},
        {"tokenizer_class": None},
        {"kind": "unigram"},
        LLAMA | {"family": "mistral", "add_bos_token": True},
    ],
    ids=str,
)
def test_a_sentencepiece_model(tmp_path, settings):
    write_sentencepiece(tmp_path, **settings)
    assert_as_transformers(tmp_path)


def test_a_conversion_gives_sentencepieces_own_ids_or_is_refused(tmp_path, monkeypatch):
    from sentencepiece import SentencePieceProcessor

    write_sentencepiece(tmp_path, tokenizer_class=None)
    wanted = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode("ab abc 12")
    assert Tokenizer.load(tmp_path).encode("ab abc 12") == wanted
    monkeypatch.setattr("transformers.__version__", "5.23.0")
    with pytest.raises(CheckpointError, match=r"wrong ids. It needs 5\.24 or later. Install the extra"):
        Tokenizer.load(tmp_path)


def test_the_trainer_saves_a_sentencepiece_tokenizer_converted(tmp_path):
    write_sentencepiece(tmp_path, **LLAMA | {"add_bos_token": True})
    TrainableModel.from_pretrained().save_pretrained(tmp_path / "saved", tokenizer=tmp_path)
    first, second = Tokenizer.load(tmp_path), Tokenizer.load(tmp_path / "saved")
    assert [first.encode(text) for text in TEXTS] == [second.encode(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "not a SentencePiece"), (b"IQ== 0\n", "not a SentencePiece"), (b"version https://git-lfs.x", "Git LFS")],
)
def test_a_damaged_sentencepiece_model_is_refused(tmp_path, data, cause):
    (tmp_path / "tokenizer.model").write_bytes(data)
    with pytest.raises(CheckpointError, match=cause):
        Tokenizer.load(tmp_path)


def test_without_sentencepiece_a_warning_names_the_remedy(tmp_path, monkeypatch, caplog):
    write_sentencepiece(tmp_path)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert Tokenizer.load(tmp_path) is None and "Install the extra 'sentencepiece': " in caplog.text


def test_spaces_before_punctuation_stay_as_in_transformers(tmp_path):
    from transformers import AutoTokenizer

    write(tmp_path, samples.byte_level(), clean_up_tokenization_spaces=True)
    ours, text = Tokenizer.load(tmp_path), "a , b . do n't"
    assert ours.decode(ours.encode(text)) == AutoTokenizer.from_pretrained(tmp_path).decode(ours.encode(text)) == text


def test_a_template_for_tools_that_transformers_saved_apart(tmp_path):
    from transformers import PreTrainedTokenizerFast

    templates = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
    PreTrainedTokenizerFast(tokenizer_object=samples.byte_level(), chat_template=templates).save_pretrained(tmp_path)
    ours, chat = Tokenizer.load(tmp_path), [{"role": "user", "content": "ab"}]
    assert ours.render_chat(chat) == "plain"
    assert ours.render_chat(chat, chat_template_kwargs={"tools": [{"name": "add"}]}) == "add"


def test_gpt2s_class_does_not_undo_the_splitting_that_the_file_has(tmp_path):
    backend = samples.byte_level()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    write(tmp_path, backend, tokenizer_class="GPT2Tokenizer")
    assert Tokenizer.load(tmp_path).encode("a  1") == [backend.token_to_id(token) for token in ("a", "ĠĠ", "1")]


@pytest.mark.parametrize("entry", [[], {"x": {"content": "a"}}, {"9": {}}, {"9": {"content": 3}}])
def test_a_malformed_list_of_tokens_is_refused(tmp_path, entry):
    write(tmp_path, samples.byte_level(), added_tokens_decoder=entry)
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json.*malformed"):
        Tokenizer.load(tmp_path)
