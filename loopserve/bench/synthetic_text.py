"""A tokenizer and JSON schemas, with which random weights give text to decode and to constrain."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import tokenizers

from loopserve.bench.setup import Setup, shape_of
from loopserve.bench.workloads import Request, with_params
from loopserve.engine import Engine
from loopserve.errors import ConfigError

STRING_TOKENS = 8
"""About how long a string gets. Without a bias towards its closing quote, random weights would never leave it."""
_END = "<|endoftext|>"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _orders(string: dict[str, Any]) -> dict[str, Any]:
    """A schema that asks for more items than any output has room for, so no sample ends early."""
    fields = {
        "id": {"type": "integer", "minimum": 0},
        "customer": string,
        "status": {"enum": ["pending", "shipped", "delivered", "returned"]},
        "price": {"type": "number"},
        "tags": {"type": "array", "items": string, "maxItems": 3},
        "paid": {"type": "boolean"},
    }
    order = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": order, "minItems": 64}


SCHEMAS = {"orders": _orders({"type": "string"}), "orders, maxLength 40": _orders({"type": "string", "maxLength": 40})}


def with_short_strings(engine: Engine, requests: Sequence[Request]) -> list[Request]:
    """The requests at temperature 1, with a bias that ends a JSON string after about `STRING_TOKENS`."""
    if engine.tokenizer is None or (quote := engine.tokenizer.token_id('"')) is None:
        raise ConfigError("a schema needs a tokenizer, or a model with random weights")
    bias = {quote: math.log(shape_of(engine).vocab_size / STRING_TOKENS)}
    return with_params(requests, temperature=1, logit_bias=bias)


@contextmanager
def model_with_tokenizer(setup: Setup) -> Iterator[Path | str]:
    """The setup's model. If it has random weights and no tokenizer, this is a copy with the synthetic one."""
    model = Path(setup.options["model"])
    if setup.options.get("load_format") != "dummy" or not model.is_dir() or (model / "tokenizer.json").exists():
        yield setup.options["model"]
        return
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(model / "config.json", folder)
        write_tokenizer(Path(folder), setup.outline().shape.vocab_size)
        yield Path(folder)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A byte-level BPE, learnt from made-up words and some JSON. A mask's cost depends on the vocabulary's shape."""
    random = Random(0)
    onsets = [*"bcdfghjklmnprstvwz", "", "br", "ch", "cl", "pr", "sh", "st", "th", "tr", "é"]
    syllables = [onset + vowel + end for onset in onsets for vowel in "aeiou" for end in ("", *"lmnrst", "ng")]
    words = ["".join(random.choices(syllables, k=random.randint(1, 3))) for _ in range(vocab_size)]
    text = [random.choice(("", " ", " ", " ")) + (word.title() if random.random() < 0.2 else word) for word in words]
    text += ["".join(random.choices("\"',.:;()[]{}<>-_=/\\*", k=random.randint(2, 4))) for _ in range(vocab_size // 50)]
    text += [json.dumps(SCHEMAS, indent=indent) for indent in (None, 2, 4)] * 16
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    specials = [_END, "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, show_progress=False, special_tokens=specials, initial_alphabet=alphabet
    )
    backend.train_from_iterator(text, trainer)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END, "chat_template": _CHATML}))
