"""A request as the caller's process knows it: what to run, and the samples that have come back."""

from loopserve.engine.alternatives import LazyLogprobs
from loopserve.engine.request import Request
from loopserve.outputs import CompletionOutput, Cursor, RequestOutput, SampleData
from loopserve.replicas.messages import Result
from loopserve.text import Tokenizer


class Ticket:
    def __init__(self, number: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.number, self.job, self._tokenizer = number, request.samples[0].group, tokenizer
        blank = request.report()
        self.label, self._text, self._tokens = blank.request_id, blank.prompt, blank.prompt_token_ids
        self._results: dict[int, Result] = {}
        self._reported: set[int] = set()

    @property
    def unfinished(self) -> int:
        return self.job.params.n - len(self._results)

    @property
    def missing(self) -> set[int]:
        return set(range(self.job.params.n)) - self._results.keys()

    def take(self, result: Result) -> None:
        if result.logprobs is not None:
            result.data.logprobs = LazyLogprobs(self._tokenizer, result.logprobs)
        self._results[result.sample] = result

    def report(self) -> RequestOutput:
        """A sample is empty until it has finished."""
        outputs = [self._output(index) for index in range(self.job.params.n)]
        self._reported.update(self._results)
        output = RequestOutput(self.label, self._text, self._tokens, outputs, not self.unfinished)
        if (first := self._results.get(0)) is not None:
            output.prompt_logprobs, output.num_cached_tokens = first.prompt_logprobs, first.cached_tokens or 0
        return output

    def _output(self, index: int) -> CompletionOutput:
        if (result := self._results.get(index)) is None:
            return CompletionOutput(index, SampleData(), Cursor(), None, None)
        since = result.data.mark() if index in self._reported else Cursor()
        return CompletionOutput(index, result.data, since, result.finish_reason, result.stop_reason)
