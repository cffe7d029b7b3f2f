"""Answers /v1/completions."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping

from loopserve.engine.logprobs import read_numbers
from loopserve.engine.protocol import Prompt
from loopserve.outputs import CompletionOutput, Cursor, RequestOutput
from loopserve.sampling_params import SamplingParams
from loopserve.server.calls import Call
from loopserve.server.echo import Echo, Echoes
from loopserve.server.logprobs import Offsets
from loopserve.server.responses import ApiError, Json
from loopserve.server.schemas import CompletionBody, one_or_many
from loopserve.server.settings import MAX_COPIED_ENTRIES
from loopserve.text import Tokenizer

_LIST_SETTINGS = ("logit_bias", "allowed_token_ids", "stop", "stop_token_ids", "exit_trace")


class CompletionCall(Call):
    id_prefix = "cmpl-"
    prompt_field = "prompt"
    objects = ("text_completion", "text_completion")
    nullable = ("token_ids", "prompt_token_ids", "prompt_logprobs")

    def __init__(self, body: CompletionBody, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, model, tokenizer)
        prompts: list[Json] = [
            {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt, "cache_salt": body.cache_salt}
            for prompt in one_or_many("prompt", body.prompt)
        ]
        if body.end_of_turn_ids:
            if any("prompt" in prompt for prompt in prompts):
                raise ApiError(400, "end_of_turn_ids needs the prompt as token ids", "end_of_turn_ids")
            prompts = [prompt | {"end_of_turn_ids": body.end_of_turn_ids} for prompt in prompts]
        self.prompts = self._with_completions(_with_depths(prompts, body.prompt_exit_depths))
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is not supported, except when it equals n", "best_of", "unsupported_value")
        self._adds_special_tokens = body.add_special_tokens
        self.echoes = body.echo
        # The engine always samples a token. It is left out of the answer if the call only scores its prompt.
        self.shows_output = not (body.echo and body.max_tokens == 0 and body.completion is None)
        scores_echo = body.echo and body.logprobs is not None
        if scores_echo and body.prompt_logprobs not in (None, body.logprobs):
            raise ApiError(400, "with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
        self.params = body.sampling(
            max_tokens=body.max_tokens if self.shows_output else 1,
            prompt_logprobs=body.logprobs if scores_echo else body.prompt_logprobs,
        )
        if len(self.prompts) > 1:
            self.copied_entries = _count_copies(self.params, len(self.prompts))
        self._offsets: dict[int, Offsets] = {}
        self._lengths: dict[int, int] = defaultdict(int)  # the characters that each choice has sent
        self._echo_lengths: dict[int, int] = {}
        self._echoes = Echoes(tokenizer, self.formatter, body.add_special_tokens)

    def resolve(self, prompt: Prompt) -> Prompt:
        if self._adds_special_tokens or self.tokenizer is None or not isinstance(prompt, Mapping):
            return prompt
        if "prompt" not in prompt:
            return prompt
        return {**prompt, "prompt_token_ids": self.tokenizer.encode(prompt["prompt"], add_special_tokens=False)}

    def _about_prompt(self, output: RequestOutput) -> Json:
        return {}

    def _ready(self, index: int, output: RequestOutput, sample: CompletionOutput, since: Cursor) -> Cursor:
        """A token that starts inside a possible stop string waits, since its offset may lie past the text's end."""
        data, until = sample.data, sample.until
        if data.logprobs is None:
            return until
        if index not in self._offsets:
            after, skips = output.prompt_token_ids, self.params.skip_special_tokens
            self._offsets[index] = Offsets(self.tokenizer.stream(after, (), skips) if self.tokenizer else None)
        offsets = self._offsets[index]
        offsets.extend(data.token_ids[len(offsets.starts) : until.tokens])
        self._lengths[index] += sum(map(len, data.pieces[since.pieces : until.pieces]))
        if sample.finish_reason is None:
            return until._replace(tokens=bisect_right(offsets.starts, self._lengths[index]))
        if sample.finish_reason == "stop" and not (
            isinstance(sample.stop_reason, str) or self.params.include_stop_str_in_output
        ):
            offsets.starts[-1] = self._lengths[index]  # a stop token comes after all of the text
        return until

    def _fill(self, choice: Json, output: RequestOutput, sample: CompletionOutput, tokens: slice, text: str) -> None:
        index, scores = choice["index"], sample.data.logprobs
        echo = self._echoes.of(output, scores is not None) if self.echoes and tokens.start == 0 else Echo("", {})
        choice["text"] = echo.text + text
        if not self.shows_output and sample.finish_reason != "abort":
            choice["finish_reason"], choice["stop_reason"] = "length", None
        if scores is None:
            return
        shift = self._echo_lengths.setdefault(index, len(echo.text))
        starts = self._offsets[index].starts[tokens] if self.shows_output else []
        if isinstance(sample.stop_reason, str) and not self.body.include_stop_str_in_output:
            starts = [min(start, self._lengths[index]) for start in starts]
        columns = self.formatter.columns(sample.data.token_ids[tokens], read_numbers(scores, tokens))
        columns["text_offset"] = [shift + start for start in starts]
        choice["logprobs"] = {name: echo.columns.get(name, []) + column for name, column in columns.items()}


def _count_copies(params: SamplingParams, prompts: int) -> int:
    lengths = {name: len(getattr(params, name) or ()) for name in _LIST_SETTINGS}
    if (entries := prompts * sum(lengths.values())) > MAX_COPIED_ENTRIES:
        longest = max(lengths, key=lengths.__getitem__)
        message = (
            f"each prompt takes a copy of {longest} and the other lists, which makes {entries} entries, and the "
            f"limit is {MAX_COPIED_ENTRIES}: send fewer prompts in a call"
        )
        raise ApiError(400, message, longest)
    return entries


def _with_depths(prompts: list[Json], given: object) -> list[Json]:
    if given is None:
        return prompts
    batch = given if isinstance(given, list) and given and isinstance(given[0], list) else [given]
    if len(batch) != len(prompts):
        message = f"prompt_exit_depths needs one list for each prompt, and has {len(batch)} for {len(prompts)}"
        raise ApiError(400, message, "prompt_exit_depths")
    return [prompt | {"prompt_exit_depths": depths} for prompt, depths in zip(prompts, batch, strict=True)]
