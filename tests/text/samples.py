"""Small tokenizers of the kinds that real checkpoints have."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from loopserve.text import Tokenizer

SPECIALS = ["<s>", "</s>", "<|end|>", "<think>", "</think>"]


def _bpe(alphabet, merges, **options):
    tokens = [*SPECIALS, *alphabet, *(left + right for left, right in merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges, **options))
    backend.add_special_tokens(SPECIALS)
    return backend


def byte_level():
    """Like GPT-2's. The token "aÃ" is an "a" and half of an "é"."""
    merges = [("a", "Ã"), ("a", "b"), ("Ġ", "ab"), ("ab", "c"), ("ð", "Ł"), ("b", "a"), ("Ġ", "Ġ")]
    backend = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece():
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé"]
    return _bpe(alphabet, [("a", "b"), ("▁", "ab"), ("ab", "c"), ("b", "a"), ("▁", "▁")], byte_fallback=True)


def byte_fallback():
    """Like Llama 2's."""
    backend = _sentencepiece()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend


def metaspace():
    """Like T5's: the decoder treats the first token differently, and there are no byte tokens."""
    backend = _bpe([*"▁abcé\n😀語\ufffd"], [("a", "b"), ("▁", "ab"), ("b", "a"), ("▁", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return backend


KINDS = {"byte_level": byte_level, "byte_fallback": byte_fallback, "metaspace": metaspace}


def load(folder, backend=None, **config):
    (backend or byte_level()).save(str(folder / "tokenizer.json"))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer.load(folder)
