"""Log-probabilities in OpenAI's two forms, and after each loop."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import TypeAlias

from loopserve.engine.logprobs import as_numbers
from loopserve.outputs import Logprob, LoopOutput, SampleData
from loopserve.server.responses import Json
from loopserve.text import TextStream, Tokenizer

Scores: TypeAlias = Mapping[int, Logprob]

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
_SECOND = itemgetter(1)


class Offsets:
    """Where each token starts in a text, in characters. One that starts inside a character gets that one's place."""

    def __init__(self, stream: TextStream | None) -> None:
        self._stream, self._end = stream, 0
        self.starts: list[int] = []

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.starts.append(self._end + (self._stream.broken_before(token) if self._stream else 0))
            self._end += len(self._stream.push(token)) if self._stream else 0


class LogprobFormatter:
    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids
        self._whole_name = cache(partial(_whole_name, tokenizer, as_ids))

    def columns(self, tokens: Sequence[int], scores: Iterable[dict[int, Logprob] | None], offsets: list[int]) -> Json:
        """The form of /v1/completions. A prompt's first token has no scores."""
        drawn, likeliest = [], []
        for token, each in zip(tokens, as_numbers(scores), strict=True):
            drawn.append(None if each is None else each.get(token, IMPOSSIBLE))
            likeliest.append(None if each is None else self._by_name(each))
        return {
            "tokens": list(map(self._whole_name, tokens)),
            "token_logprobs": drawn,
            "top_logprobs": likeliest,
            "text_offset": offsets,
        }

    def entries(self, tokens: Sequence[int], scores: Iterable[Scores], count: int) -> Json:
        """The form of /v1/chat/completions. The encoder draws the entries one by one, so they never all exist."""
        return {
            "content": (
                self._entry(token, each)
                | {"top_logprobs": [self._entry(likely, each) for likely, _ in _best_first(each)[:count]]}
                for token, each in zip(tokens, scores, strict=True)
            )
        }

    def loops(self, data: SampleData, tokens: slice) -> Iterator[list[Json]]:
        """For each token, an entry for each of its loops. They are built as the encoder draws them, and not kept."""
        for at in range(tokens.start, tokens.stop):
            for outputs in (data.loop_outputs or ())[at : at + 1]:
                yield [self._loop(data.token_ids[at], output) for output in outputs]

    def _loop(self, token: int, output: LoopOutput) -> Json:
        """The drawn token comes first, even where that loop ruled it out."""
        scores, signal = output.logprobs or {}, output.exit_signal
        return {
            "exit_signal": signal if signal is not None and math.isfinite(signal) else None,
            "logprobs": [
                {
                    "token_id": each,
                    "token": self._whole_name(each),
                    "logprob": _logprob_of(each, scores),
                    "rank": scores[each].rank if each in scores else None,
                }
                for each in dict.fromkeys([token, *scores])
            ],
        }

    def _name(self, token: int) -> str:
        return _name(self._tokenizer, self._as_ids, token)

    def _entry(self, token: int, scores: Scores) -> Json:
        data = None if self._tokenizer is None else list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": _logprob_of(token, scores), "bytes": data}

    def _by_name(self, logprobs: Mapping[int, float]) -> dict[str, float]:
        """Of tokens with the same text, the likeliest has it as its key."""
        named: dict[str, float] = {}
        for token, logprob in sorted(logprobs.items(), key=_SECOND, reverse=True):
            name = self._whole_name(token)
            if name in named and self._tokenizer is not None:
                name = _spelt(self._tokenizer.token_bytes(token))
            named[f"token_id:{token}" if name in named else name] = logprob
        return named


class IdFormatter(LogprobFormatter):
    """For the route that deals in token ids. vLLM gives `token_id` there, and some of its clients read `token`."""

    def _entry(self, token: int, scores: Scores) -> Json:
        rank = scores[token].rank if token in scores else None
        return {"token_id": token, "token": self._name(token), "logprob": _logprob_of(token, scores), "rank": rank}


def by_token_id(scores: Scores | None) -> Json | None:
    """An entry of vLLM's `prompt_logprobs`."""
    if scores is None:
        return None
    return {
        str(token): {"logprob": score.logprob, "rank": score.rank, "decoded_token": score.decoded_token}
        for token, score in scores.items()
    }


def _name(tokenizer: Tokenizer | None, as_ids: bool, token: int) -> str:
    return f"token_id:{token}" if as_ids or tokenizer is None else tokenizer.token_text(token)


def _whole_name(tokenizer: Tokenizer | None, as_ids: bool, token: int) -> str:
    """A completion has no field for bytes, so a token with part of a character is named by them, as OpenAI does."""
    name = _name(tokenizer, as_ids, token)
    if "\ufffd" in name and tokenizer is not None and name.encode() != tokenizer.token_bytes(token):
        return _spelt(tokenizer.token_bytes(token))
    return name


def _spelt(data: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _logprob_of(token: int, scores: Scores) -> float:
    return scores[token].logprob if token in scores else IMPOSSIBLE


def _best_first(scores: Scores) -> list[tuple[int, float]]:
    return sorted(((token, score.logprob) for token, score in scores.items()), key=lambda pair: -pair[1])
