"""Generates replies that run to their end, however much memory there is and wherever a thought has a stop string."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from loopserve.errors import ConfigError, InvalidRequestError
from loopserve.evaluation.endings import Ending, opens_thought
from loopserve.evaluation.samples import Query
from loopserve.outputs import CompletionOutput, RequestOutput
from loopserve.params import SamplingParams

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
    think_end: str | None = None,
) -> Query:
    """A query whose reply ends at the end of the turn, at a stop string of `params`, or at one of `example_stops`."""
    if (tokenizer := engine.tokenizer) is None:
        return Query(prompt, params)
    constraint = params.structured_outputs or {}
    if "json" in constraint or "json_object" in constraint:
        example_stops = ()  # a JSON value has one end, whatever lines it takes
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
    ending = Ending(stops, params.include_stop_str_in_output, opens_thought(prompt_text), think_end)
    return Query(prompt, params, ending)


def run_queries(queries: Sequence[Query], launch: Launch) -> Generator[tuple[int, RequestOutput, bool], None, None]:
    """Each output as it comes, with the index of its query and whether it is that query's result.

    The engine's stop strings also apply inside a thought. So a query that they stop there runs again without them, and
    `Sample.of` trims its text. Its seed makes it draw the same tokens.
    """
    again = []
    for index, output in launch([query.prompt for query in queries], list(map(_with_stops, queries))):
        if output.finished and any(_stopped_in_thought(each, queries[index].ending) for each in output.outputs):
            again.append(index)
            yield index, output, False
        else:
            yield index, _checked(output), output.finished
    if again:
        prompts, params = [queries[at].prompt for at in again], [replace(queries[at].params, stop=[]) for at in again]
        for index, output in launch(prompts, params):
            yield again[index], _checked(output), output.finished


def generate(llm: "LLM", queries: Sequence[Query]) -> list[RequestOutput]:
    """Like `llm.generate`, through `run_queries`."""
    outputs = run_queries(queries, lambda prompts, params: enumerate(llm.generate(prompts, params)))
    results = {index: output for index, output, is_result in outputs if is_result}
    return [results[index] for index in range(len(queries))]


def _with_stops(query: Query) -> SamplingParams:
    ending, params = query.ending, query.params
    if not ending.stops:
        return params
    if ending.in_thought or ending.think_end is not None:
        return replace(params, stop=[])
    # The constraint decides where its answer ends, so any next example in it is trimmed afterwards.
    return params if params.structured_outputs is not None else replace(params, stop=list(ending.stops))


def _stopped_in_thought(sample: CompletionOutput, ending: Ending) -> bool:
    """The white space between a thought and its answer counts as part of the thought."""
    if sample.finish_reason != "stop" or not isinstance(sample.stop_reason, str):
        return False
    answer = ending.answer(sample.text)
    return not answer and answer != sample.text


def _checked(output: RequestOutput) -> RequestOutput:
    """The engine gives a reason with "length" only if the KV pool has cut the sample."""
    for sample in output.outputs if output.finished else ():
        if sample.finish_reason == "length" and sample.stop_reason is not None:
            raise ConfigError(
                f"an answer filled the KV pool after {len(sample.token_ids):,} tokens, so the score would depend on "
                "the memory. Raise kv_cache_memory_bytes, or limit the answers with max_tokens or max_model_len"
            )
    return output
