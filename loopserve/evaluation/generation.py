"""Generates whole replies: neither the size of the KV pool nor a stop string inside a thought may cut one short."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from loopserve.errors import ConfigError, InvalidRequestError
from loopserve.evaluation.endings import Ending, opens_thought
from loopserve.evaluation.samples import Query
from loopserve.outputs import RequestOutput
from loopserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from loopserve.engine.protocol import EngineProtocol
    from loopserve.llm import LLM

Launch: TypeAlias = Callable[[list[Any], list[SamplingParams]], Iterable[tuple[int, RequestOutput]]]
"""Runs prompts, and gives their outputs as they come, each with the index of its prompt."""

_UNUSABLE = ("exit_trace", "logprobs", "prompt_logprobs", "loop_logprobs", "loop_hidden_states")


def context_length(engine: "EngineProtocol") -> int:
    """Unlike `engine.max_model_len`, this does not shrink to fit the KV pool."""
    return engine.config.max_model_len or engine.info.shape.max_positions


def refuse_unusable(params: SamplingParams) -> None:
    for name in _UNUSABLE:
        if (value := getattr(params, name)) is not None and value is not False:
            raise InvalidRequestError(f"{name} does not apply to an evaluation")


def reply_query(
    engine: "EngineProtocol",
    prompt: Any,
    params: SamplingParams,
    prompt_text: str,
    example_stops: Sequence[str],
    *,
    bare_words: int = 0,
    think_end: str | None = None,
) -> Query:
    """A query whose reply ends at the end of the turn, at a stop string of `params`, or at one of `example_stops`."""
    if (tokenizer := engine.tokenizer) is None:
        return Query(prompt, params)
    constraint = params.structured_outputs or {}
    if "json" in constraint or "json_object" in constraint:
        example_stops, bare_words = (), 0  # a JSON value has one end, whatever lines it takes
    hidden = {
        text: token
        for text in (*(params.stop or ()), think_end or "")
        if (token := tokenizer.token_id(text)) is not None and not tokenizer.decode([token])
    }
    ends = {token for text, token in hidden.items() if text != think_end}  # a special token ends a thought too
    if not params.ignore_eos:
        ends |= {token for token in tokenizer.end_of_turn_ids if token < engine.info.shape.vocab_size}
    params = replace(
        params,
        stop_token_ids=sorted({*(params.stop_token_ids or ()), *ends}),
        skip_special_tokens=params.skip_special_tokens and think_end not in hidden,
    )
    stops = tuple(dict.fromkeys([*(params.stop or ()), *example_stops]))
    ending = Ending(stops, params.include_stop_str_in_output, opens_thought(prompt_text), think_end, bare_words)
    if tokenizer.blocks and params.skip_special_tokens and think_end is None:
        prompt_ids = engine.prepare_request("", prompt, params).report().prompt_token_ids
        ending = replace(ending, block_parser=partial(tokenizer.block_parser, prompt_ids))
    return Query(prompt, params, ending)


def run_queries(queries: Sequence[Query], launch: Launch) -> Generator[tuple[int, RequestOutput, bool], None, None]:
    """Each output as it comes, with the index of its query and whether it is that query's result.

    The engine knows only plain stop strings. A query that one of them ends too soon, as inside a thought, runs again
    with fewer, and `Sample.of` trims its text. Its seed makes it draw the same tokens.
    """
    pending = dict(enumerate(map(_first_params, queries)))
    while pending:
        indexes, params, pending = list(pending), list(pending.values()), {}
        for at, output in launch([queries[index].prompt for index in indexes], params):
            index = indexes[at]
            if output.finished and (stops := _fewer_stops(output, queries[index].ending)) is not None:
                pending[index] = replace(params[at], stop=stops)
            elif output.finished:
                _refuse_full_pool(output)
            yield index, output, output.finished and index not in pending


def generate(llm: "LLM", queries: Sequence[Query]) -> list[RequestOutput]:
    """Like `llm.generate`, through `run_queries`."""
    outputs = run_queries(queries, lambda prompts, params: enumerate(llm.generate(prompts, params)))
    results = {index: output for index, output, is_result in outputs if is_result}
    return [results[index] for index in range(len(queries))]


def _first_params(query: Query) -> SamplingParams:
    ending, params = query.ending, query.params
    if not (ending.stops or ending.bare_words):
        return params
    if ending.in_thought or ending.think_end is not None:
        return replace(params, stop=[])
    if params.structured_outputs is not None:  # a next example inside a constrained answer is trimmed afterwards
        return params
    return replace(params, stop=[*ending.stops, "\n"] if ending.bare_words else list(ending.stops))


def _fewer_stops(output: RequestOutput, ending: Ending) -> list[str] | None:
    """The stop strings for another run. None if every sample has ended where it should."""
    stops = None
    for sample in output.outputs:
        if sample.finish_reason != "stop" or not isinstance(stop := sample.stop_reason, str):
            continue
        answer = ending.answer(sample.text, sample.token_ids)
        if not answer and answer != sample.text:  # inside the thought, or in the white space after it
            return []
        if ending.trim(sample.text if ending.keeps_stop else sample.text + stop, sample.token_ids)[1]:
            continue
        if stop in ending.stops:  # inside a later thought, or in its tags
            return []
        stops = list(ending.stops)  # the line was no bare answer
    return stops


def _refuse_full_pool(output: RequestOutput) -> None:
    """A sample that ends with "length" has a `stop_reason` only if the KV pool has cut it."""
    for sample in output.outputs:
        if sample.finish_reason == "length" and sample.stop_reason is not None:
            raise ConfigError(
                f"an answer filled the KV pool after {len(sample.token_ids):,} tokens, so the score would depend on "
                "the memory. Raise kv_cache_memory_bytes, or limit the answers with max_tokens or max_model_len"
            )
