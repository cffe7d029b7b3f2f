"""What the stages of a `tokenizers` pipeline are, and how much text they can pack into one token."""

import json
import math
from typing import Any

import tokenizers

_NEVER_SHORTEN = {"ByteLevel", "Digits", "Lowercase", "Metaspace", "NFD", "NFKD", "Prepend"}
_LONGEST_COMPOSITION = 4  # Unicode composes at most this many code points into one, as in U+1F82


def stages(component: Any) -> list[dict[str, Any]]:
    """The settings of each stage of a normaliser, pre-tokeniser or decoder."""
    return [] if component is None else _flatten(json.loads(component.__getstate__()))


def max_token_chars(backend: tokenizers.Tokenizer) -> int | None:
    """The most input characters that one token stands for, or None if there is no limit."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or (model.fuse_unk and not model.byte_fallback):
        return None  # any run of unknown characters may become one token
    if any(token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values()):
        return None  # such a token swallows all the white space beside it
    bound = max(map(len, backend.get_vocab()), default=1)
    for stage in stages(backend.normalizer) + stages(backend.pre_tokenizer):
        factor = _shortening(stage)
        if factor is None:
            return None
        bound *= factor
    return bound


def _flatten(stage: dict[str, Any]) -> list[dict[str, Any]]:
    if stage["type"] != "Sequence":
        return [stage]
    children = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []
    return [leaf for child in children for leaf in _flatten(child)]


def _shortening(stage: dict[str, Any]) -> int | None:
    """The largest factor by which a stage shortens text, or None if it may delete any amount."""
    match stage:
        case {"type": kind} if kind in _NEVER_SHORTEN:
            return 1
        case {"type": "NFC" | "NFKC"}:
            return _LONGEST_COMPOSITION
        case {"type": "Split" | "Punctuation", "behavior": behavior} if behavior != "Removed":
            return 1
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old and new:
            return math.ceil(len(old) / len(new))
    return None
