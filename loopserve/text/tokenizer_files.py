"""Builds the tokenizer that a checkpoint's files describe together, by the rules of transformers' `AutoTokenizer`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from loopserve.errors import CheckpointError
from loopserve.system.jsonfile import read_json, read_text
from loopserve.text.pieces import is_byte_level
from loopserve.text.tokenizer_conversion import convert_sentencepiece

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_STANDARD_NAMES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_EXTRA, _ADDITIONAL, _NAMED = "extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any], dict[str, str]] | None:
    """The tokenizer, its settings and the text of its named tokens. None if the folder has no vocabulary."""
    whole = os.path.lexists(folder / "tokenizer.json")
    merges = os.path.lexists(folder / "vocab.json") and os.path.lexists(folder / "merges.txt")
    if not (whole or merges or os.path.lexists(folder / "tokenizer.model")):
        return None
    config = _read_settings(folder)
    if config.get("fast_tokenizer_files") not in (None, [], ["tokenizer.json"]):
        raise CheckpointError(
            f"fast_tokenizer_files in {folder / 'tokenizer_config.json'} is not supported. "
            "Remove it, and save the file that you mean as tokenizer.json."
        )
    kind = _class_name(folder, config)
    if not (whole or merges):
        converted = convert_sentencepiece(folder, kind)
        return converted and (converted[0], config, converted[1])
    backend = _from_json(folder / "tokenizer.json") if whole else _from_merges(folder)
    if kind == "LlamaTokenizer" and whole and is_byte_level(backend):  # the stated class is wrong, as in DeepSeek's
        kind = "TokenizersBackend"
    defaults = _DEFAULT_TOKENS.get(kind, {}).items()
    config = {name: text for name, text in defaults if backend.token_to_id(text) is not None} | config
    try:
        named, extra = _special_tokens(config)
        listed = _listed_tokens(folder, config, backend, {token.content for token in (*named.values(), *extra)})
        backend = _as_class_builds_it(backend, kind, config, whole)
        _add_tokens(backend, listed, named.values(), extra)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise CheckpointError(
            f"tokenizer_config.json, special_tokens_map.json or added_tokens.json in {folder} "
            f"has a malformed entry: {error!r}"
        ) from error
    texts = {name: token.content for name, token in named.items()}
    if not whole:  # tokenizer.json decides this for itself
        backend.post_processor = _ends(backend, config, texts)
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return backend, config, texts


def _read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json and special_tokens_map.json as one. Extra tokens end up under `_EXTRA` or `_NAMED`."""
    config = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    if _ADDITIONAL in config and not config.get(_EXTRA):
        config[_EXTRA] = config.pop(_ADDITIONAL)
    named = config.pop(_EXTRA) if isinstance(config.get(_EXTRA), dict) else {}
    if "added_tokens_decoder" not in config:
        if isinstance(older.get(_EXTRA), dict):
            named |= older.pop(_EXTRA)
        elif isinstance(config.get(_EXTRA), list) and isinstance(older.get(_EXTRA), list):
            older[_EXTRA] = config[_EXTRA] + older[_EXTRA]
        config |= older
    stated = config.get(_NAMED)
    config[_NAMED] = named or (stated if isinstance(stated, dict) else {})
    config.setdefault(_EXTRA, config.get(_ADDITIONAL))
    return config


def _from_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error
    return backend


def _from_merges(folder: Path) -> tokenizers.Tokenizer:
    vocab, lines = read_json(folder / "vocab.json"), read_text(folder / "merges.txt").splitlines()
    merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    try:
        return tokenizers.Tokenizer(models.BPE(vocab, merges))
    except Exception as error:
        raise CheckpointError(f"vocab.json and merges.txt in {folder} are not a valid tokenizer: {error}") from error


def _class_name(folder: Path, config: Mapping[str, Any]) -> str:
    """The tokenizer class that transformers picks. The model's type can overrule the one that the files state."""
    model = read_json(folder / "config.json", optional=True)
    stated, family = config.get("tokenizer_class") or model.get("tokenizer_class"), model.get("model_type")
    if family == "qwen2" or (family == "qwen3" and not stated):
        return "Qwen2Tokenizer"
    if family in ("granitemoehybrid", "mistral") or config.get("auto_map"):
        return "TokenizersBackend"
    return str(stated).removesuffix("Fast")


def _as_class_builds_it(
    backend: tokenizers.Tokenizer, kind: str, config: Mapping[str, Any], whole: bool
) -> tokenizers.Tokenizer:
    """Llama's and Qwen's classes keep only the vocabulary and the post-processor of `tokenizer.json`.

    So does GPT-2's, but that is not followed: it drops the splitting of digits that SmolLM2 and Ouro were trained with.
    """
    if not isinstance(backend.model, models.BPE):
        return backend
    built, prefix_space = tokenizers.Tokenizer(backend.model), config.get("add_prefix_space")
    if kind == "Qwen2Tokenizer" and (not whole or is_byte_level(backend)):
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        built.normalizer, built.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, spelling])
        built.decoder = decoders.ByteLevel()
    elif not whole:
        built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        built.decoder = decoders.ByteLevel()
    elif kind == "LlamaTokenizer":
        spaced = prefix_space is None or prefix_space
        scheme = "never" if not spaced else "always" if config.get("legacy") else "first"
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        built.decoder = decoders.Sequence([*stages, decoders.Strip(" ", left=1)] if spaced else stages)
        built.model.byte_fallback = True
    else:
        return backend
    built.model.ignore_merges, built.model.dropout = False, None
    if backend.post_processor is not None:
        built.post_processor = backend.post_processor
    return built


def _token(entry: Any, **flags: bool) -> AddedToken:
    """Files give a token as a string, or as an object with `content`."""
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    return AddedToken(entry["content"], **{name: entry[name] for name in _FLAGS if name in entry} | flags)


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a name such as `eos_token`, and those without, each in the order in which they get new ids."""
    entries = dict.fromkeys(_STANDARD_NAMES) | {name: config[name] for name in config if name.endswith("_token")}
    entries |= config[_NAMED]
    named = {
        name: _token(entry, special=True)
        for name, entry in entries.items()
        if isinstance(entry, str) or (isinstance(entry, Mapping) and "content" in entry)
    }
    return named, [_token(entry, special=True) for entry in config[_EXTRA] or ()]


def _listed_tokens(
    folder: Path, config: Mapping[str, Any], backend: tokenizers.Tokenizer, special: set[str]
) -> list[AddedToken]:
    """The added tokens that the files list by id, in that order."""
    if "added_tokens_decoder" in config:
        by_id = {int(id_): _token(entry) for id_, entry in config["added_tokens_decoder"].items()}
    else:
        older = read_json(folder / "added_tokens.json", optional=True)
        by_id = {id_: _token(text, special=text in special) for text, id_ in older.items()}
        by_id |= backend.get_added_tokens_decoder()
    return [by_id[id_] for id_ in sorted(by_id)]


def _add_tokens(
    backend: tokenizers.Tokenizer, listed: list[AddedToken], named: Iterable[AddedToken], extra: list[AddedToken]
) -> None:
    """A token that is there already keeps its id. A listed one takes the flags of the list."""
    by_text = {token.content: token for token in named}
    for token in listed:
        if token.content in by_text:
            token.special = True
    present = {token.content for token in (*listed, *backend.get_added_tokens_decoder().values())}
    backend.add_tokens([*listed, *(token for token in (*by_text.values(), *extra) if token.content not in present)])


def _ends(backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, str]) -> Any:
    """The post-processor for `add_bos_token` and `add_eos_token`."""
    ends = [name for name in ("bos_token", "eos_token") if config.get(f"add_{name}") and name in named]
    return processors.TemplateProcessing(
        single=[part for part in ("bos_token", "$A", "eos_token") if part == "$A" or part in ends],
        special_tokens=[{"id": end, "ids": [backend.token_to_id(named[end])], "tokens": [named[end]]} for end in ends],
    )
