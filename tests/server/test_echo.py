"""A prompt's echo does not depend on the prompts before it in the call."""

from random import Random

import numpy as np

from loopserve.engine.logprobs import PromptLogprobs
from loopserve.outputs import RequestOutput
from loopserve.scheduler.prompt_scores import entry_type
from loopserve.server.echo import Echoes
from loopserve.server.logprobs import LogprobFormatter, Offsets
from tests.text.conftest import pair  # noqa: F401


def scored(tokenizer, name, ids, text=None):
    table = np.array([(token, -token, 2, [1], [-0.5]) for token in ids[1:]], entry_type(1))
    return RequestOutput(name, text, ids, [], True, PromptLogprobs(tokenizer, table))


def new_echoes(tokenizer):
    return Echoes(tokenizer, LogprobFormatter(tokenizer, as_ids=False), adds_special_tokens=True)


def test_prompts_that_part_anywhere_echo_as_they_do_alone(pair):  # noqa: F811
    """They also part inside a character, after special or unknown tokens, and after a prompt that was text."""
    tokenizer, random = pair[0], Random(0)
    words = [" ", "ab", " c", "\u8a9e", "\U0001f600", "\ufffd", "</s>", "\n"]
    echoes, ids = new_echoes(tokenizer), [0]
    for number in range(600):
        text = "".join(random.choices(words, k=random.randint(1, 6)))
        if random.random() < 0.1:
            ids = tokenizer.encode(text)
        else:
            stray = random.choices(range(tokenizer.vocab_size + 30), k=random.randint(1, 3))
            more = random.choice([stray, tokenizer.encode(text, add_special_tokens=False)])
            text, ids = None, ids[: random.randint(0, len(ids))] + more
        output = scored(tokenizer, str(number), ids, text)
        echo = echoes.of(output, has_logprobs=True)
        assert echo == new_echoes(tokenizer).of(output, has_logprobs=True)
        assert echo.text == (text or tokenizer.decode(ids, skip_special_tokens=False))


def test_a_shared_start_is_spelt_once(pair, monkeypatch):  # noqa: F811
    tokenizer, spelt, extend = pair[0], [], Offsets.extend
    monkeypatch.setattr(Offsets, "extend", lambda self, tokens: spelt.append(len(tokens)) or extend(self, tokens))
    echoes, shared = new_echoes(tokenizer), tokenizer.encode("ab c" * 50)
    for last in (5, 6):
        echoes.of(scored(tokenizer, str(last), [*shared, last]), has_logprobs=True)
    assert spelt == [len(shared) + 1, 2]
