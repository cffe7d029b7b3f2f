"""Log-probabilities in OpenAI's two forms, and after each loop."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import TypeAlias

import msgspec

from loopserve.engine.logprobs import Numbers, read_numbers, read_once
from loopserve.outputs import Logprob, LoopOutput, SampleData
from loopserve.server.responses import Json
from loopserve.text import TextStream, Tokenizer

Scores: TypeAlias = Mapping[int, Logprob]

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
_ID_NAME = "token_id:{}".format


class _Alternative(msgspec.Struct, gc=False):
    """An entry of a chat's `top_logprobs`. An answer may hold millions, and a dict is slower to build and encode."""

    token: str
    logprob: float
    bytes: list[int] | None


class Offsets:
    """Where each token starts in a text, in characters. One that starts inside a character gets that one's place."""

    def __init__(self, stream: TextStream | None, first: int = 0) -> None:
        self._stream, self._end = stream, first
        self.starts: list[int] = []

    def extend(self, tokens: Iterable[int]) -> str:
        """Returns the text that these tokens complete."""
        stream, pieces = self._stream, []
        for token in tokens:
            self.starts.append(self._end + (stream.broken_before(token) if stream else 0))
            pieces.append(piece := stream.push(token) if stream else "")
            self._end += len(piece)
        return "".join(pieces)


class LogprobFormatter:
    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._name = _ID_NAME if as_ids or tokenizer is None else tokenizer.token_text

    def columns(self, tokens: Sequence[int], scores: Iterable[Numbers | None]) -> Json:
        """The form of /v1/completions, without `text_offset`. A prompt's first token has no scores."""
        drawn, likeliest = [], []
        for token, each in zip(tokens, scores, strict=True):
            drawn.append(None if each is None else each.get(token, IMPOSSIBLE))
            likeliest.append(None if each is None else self._by_name(each))
        return {"tokens": self._whole_names(tokens), "token_logprobs": drawn, "top_logprobs": likeliest}

    def entries(self, data: SampleData, tokens: slice, count: int) -> Iterator[Json]:
        """The form of /v1/chat/completions. They are built as the encoder draws them, and not kept."""
        drawn, numbers = data.token_ids[tokens], read_numbers(data.logprobs or (), tokens)
        for token, spelling, scores in zip(drawn, self._bytes(drawn), numbers, strict=True):
            assert scores is not None
            best = _best_first(scores)[:count]
            likeliest = map(_Alternative, map(self._name, best), map(scores.__getitem__, best), self._bytes(best))
            logprob = scores.get(token, IMPOSSIBLE)
            yield {"token": self._name(token), "logprob": logprob, "bytes": spelling, "top_logprobs": list(likeliest)}

    def loops(self, data: SampleData, tokens: slice) -> Iterator[list[Json]]:
        """For each token, an entry for each of its loops. They are built as the encoder draws them, and not kept."""
        for at in range(tokens.start, tokens.stop):
            for outputs in (data.loop_outputs or ())[at : at + 1]:
                yield [self._loop(data.token_ids[at], output) for output in outputs]

    def _loop(self, token: int, output: LoopOutput) -> Json:
        """The drawn token comes first, even where that loop ruled it out."""
        scores, signal = output.logprobs or {}, output.exit_signal
        tokens = list(dict.fromkeys([token, *scores]))
        return {
            "exit_signal": signal if signal is not None and math.isfinite(signal) else None,
            "logprobs": [
                {
                    "token_id": each,
                    "token": name,
                    "logprob": _logprob_of(each, scores),
                    "rank": scores[each].rank if each in scores else None,
                }
                for each, name in zip(tokens, self._whole_names(tokens), strict=True)
            ],
        }

    def _bytes(self, tokens: Sequence[int]) -> Iterator[list[int] | None]:
        if self._tokenizer is None:
            return repeat(None, len(tokens))
        return map(list, map(self._tokenizer.token_bytes, tokens))

    def _whole_names(self, tokens: Sequence[int]) -> list[str]:
        """A completion has no field for bytes, so a token with part of a character is named by them, as OpenAI does."""
        names = list(map(self._name, tokens))
        if self._tokenizer is None or "\ufffd" not in "".join(names):
            return names
        pieces = zip(names, map(self._tokenizer.token_bytes, tokens), strict=True)
        return [name if name.encode() == piece else _spelt(piece) for name, piece in pieces]

    def _by_name(self, scores: Numbers) -> dict[str, float]:
        """Of tokens with the same text, the likeliest has it as its key."""
        best, named = _best_first(scores), {}
        for token, name in zip(best, self._whole_names(best), strict=True):
            key = name
            if key in named and self._tokenizer is not None:
                key = _spelt(self._tokenizer.token_bytes(token))
            named[_ID_NAME(token) if key in named else key] = scores[token]
        return named


class IdFormatter(LogprobFormatter):
    """For the route that deals in token ids. vLLM gives `token_id` there, and some of its clients read `token`."""

    def entries(self, data: SampleData, tokens: slice, count: int) -> Iterator[Json]:
        for token, scores in zip(data.token_ids[tokens], read_once(data.logprobs or (), tokens), strict=True):
            likeliest = sorted(scores, key=lambda each: -scores[each].logprob)[:count]
            yield _id_entry(token, scores) | {"top_logprobs": [_id_entry(each, scores) for each in likeliest]}


def _id_entry(token: int, scores: Scores) -> Json:
    rank = scores[token].rank if token in scores else None
    return {"token_id": token, "token": _ID_NAME(token), "logprob": _logprob_of(token, scores), "rank": rank}


def by_token_id(scores: Scores | None) -> Json | None:
    """An entry of vLLM's `prompt_logprobs`."""
    if scores is None:
        return None
    return {
        str(token): {"logprob": score.logprob, "rank": score.rank, "decoded_token": score.decoded_token}
        for token, score in scores.items()
    }


def _spelt(data: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _logprob_of(token: int, scores: Scores) -> float:
    return scores[token].logprob if token in scores else IMPOSSIBLE


def _best_first(scores: Numbers) -> list[int]:
    return sorted(scores, key=scores.__getitem__, reverse=True)
