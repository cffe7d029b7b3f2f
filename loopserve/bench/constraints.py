"""The cost of a JSON schema on every request. Prompts, token counts and depths are the same without it."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import tokenizers

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Workload, with_params
from loopserve.engine import Engine
from loopserve.errors import ConfigError, LoopserveError

STRING_TOKENS = 8
"""About how long a string gets. Without a bias towards its closing quote, random weights would never leave it."""
_END = "<|endoftext|>"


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


def constraints(setup: Setup) -> Iterator[Row]:
    workloads = setup.short_at(32, 128)
    if not workloads:
        return
    model, changes = Path(setup.options["model"]), {}
    with tempfile.TemporaryDirectory() as folder:
        if setup.options.get("load_format") == "dummy" and model.is_dir() and not (model / "tokenizer.json").exists():
            shutil.copy(model / "config.json", folder)
            write_tokenizer(Path(folder), setup.outline().shape.vocab_size)
            changes["model"] = folder
        with setup.load(**changes) as llm:
            for workload in workloads:
                yield from _compare(llm.engine, workload, setup.repeats)


def _compare(engine: Engine, workload: Workload, repeats: int) -> Iterator[Row]:
    """Runs the requests with each schema and with none, all at temperature 1 and with the same bias."""
    if engine.tokenizer is None or (quote := engine.tokenizer.token_id('"')) is None:
        raise ConfigError("this suite needs a tokenizer, or a model with random weights")
    bias = {quote: math.log(shape_of(engine).vocab_size / STRING_TOKENS)}
    plain = with_params(workload.requests(shape_of(engine)), temperature=1, logit_bias=bias)
    requests = {"none": plain}
    for name, schema in SCHEMAS.items():
        requests[name] = with_params(plain, structured_outputs={"json": schema})
        engine.check_request(*requests[name][0])  # compiles the schema before the clock starts
    runs = timing.interleaved(engine, requests, workload.concurrency, repeats)
    for name, timings in runs.items():
        if any(run.tokens != runs["none"][0].tokens for run in timings):
            raise LoopserveError(f"a sample ended early under the schema {name!r}, so the rates cannot be compared")
        rate, ticks = timing.median_rate(timings), sum(run.decode_ticks for run in timings)
        yield {
            "concurrency": workload.concurrency,
            "schema": name,
            "tokens_per_s": rate,
            "share_of_rate": rate / timing.median_rate(runs["none"]),
            "ticks_per_token": ticks / sum(run.tokens - len(plain) for run in timings),
        }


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
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
