"""The `http` suite: each job through `LLM.generate`, and then through a server."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from loopserve.bench import http_client, serving, timing
from loopserve.bench.http_client import Call
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.synthetic_text import SCHEMAS, model_with_tokenizer, with_short_strings
from loopserve.bench.workloads import Request, Workload
from loopserve.engine.protocol import Prompt
from loopserve.errors import ConfigError, InvalidRequestError
from loopserve.llm import LLM
from loopserve.sampling_params import SamplingParams

TURNS, TOOLS = 6, 8
ECHO_PROMPTS, ECHO_CONNECTIONS = 32, 4  # a call of `choices` has this many prompts, and this many calls are open

_log = logging.getLogger(__name__)


class Job(NamedTuple):
    turns: Sequence[Sequence[tuple[Prompt, SamplingParams]]]
    """The requests of each call of `LLM.generate`."""
    calls: Mapping[str, Sequence[Call]]
    """The same requests for the server, by the name of each way to ask for it."""
    connections: int


def _completions(llm: LLM, requests: list[Request]) -> Job:
    calls = {
        route: [http_client.completion([request], stream) for request in requests]
        for route, stream in (("completions", False), ("completions, streamed", True))
    }
    return Job([requests], calls, len(requests))


def _choices(llm: LLM, requests: list[Request]) -> Job:
    """As lm-eval asks. The server writes the score of every position, where Python reads only the answer's."""
    groups = [requests[first : first + ECHO_PROMPTS] for first in range(0, len(requests), ECHO_PROMPTS)]
    calls = [http_client.completion(group, stream=False) for group in groups]
    return Job([requests], {"completions, echo": calls}, min(ECHO_CONNECTIONS, len(calls)))


def _chat(llm: LLM, requests: list[Request], **options: Any) -> Job:
    """Each prompt's tokens are spelt out as a user's message."""
    if (tokenizer := llm.engine.tokenizer) is None:
        raise ConfigError("a chat needs a tokenizer")
    chats = [
        ({"messages": [{"role": "user", "content": tokenizer.decode(prompt)}], **options}, params)
        for prompt, params in requests
    ]
    return Job([chats], {"chat": [http_client.chat(*chat) for chat in chats]}, len(chats))


def _tools(llm: LLM, requests: list[Request]) -> Job:
    parameters = {"type": "object", "properties": {"orders": SCHEMAS["orders"]}, "required": ["orders"]}
    tools = [{"type": "function", "function": {"name": f"shop_{i}", "parameters": parameters}} for i in range(TOOLS)]
    return _chat(llm, with_short_strings(llm.engine, requests), tools=tools, tool_choice="required")


def _episodes(llm: LLM, requests: list[Request]) -> Job:
    """The episodes are played once here. Greedy answers repeat, so both timed runs can send the same prompts."""
    params = [each for _, each in requests]
    turns: list[list[Mapping[str, Any]]] = [[{"prompt_token_ids": prompt} for prompt, _ in requests]]
    while len(turns) < TURNS:
        outputs = llm.generate(turns[-1], params)
        # The environment's message only needs a length, so it repeats the answer.
        turns.append([output.continuation(output.outputs[0].token_ids) for output in outputs])
    paired = [list(zip(turn, params, strict=True)) for turn in turns]
    return Job(paired, {"generate": [http_client.episode_turn(*each) for turn in paired for each in turn]}, len(params))


_BUILDERS: dict[str, Callable[[LLM, list[Request]], Job]] = {
    "choices": _choices,
    "chat": _chat,
    "tools": _tools,
    "episodes": _episodes,
}


def _build(llm: LLM, workload: Workload) -> Job:
    return _BUILDERS.get(workload.name, _completions)(llm, workload.requests(shape_of(llm.engine)))


def _offline_rate(llm: LLM, job: Job) -> float:
    timing.clear_earlier_runs(llm.engine)
    start, tokens = time.perf_counter(), 0
    for turn in job.turns:
        outputs = llm.generate([prompt for prompt, _ in turn], [params for _, params in turn])
        tokens += sum(map(timing.read_output, outputs))
    return tokens / (time.perf_counter() - start)


def _time_offline(llm: LLM, workloads: Sequence[Workload], repeats: int) -> Iterator[tuple[Workload, Job, Job, float]]:
    """Each workload that the model can run, with its warm-up, its job and its rate.

    The warm-up is one short request, which compiles the job's template and grammar before the clock starts.
    """
    for workload in workloads:
        try:
            _offline_rate(llm, warm_up := _build(llm, replace(workload, concurrency=1, output=2)))
            job = _build(llm, workload)
            rate = median_low(_offline_rate(llm, job) for _ in range(repeats))
        except (ConfigError, InvalidRequestError) as error:
            _log.warning("%s is left out, because this model cannot run it: %s", workload.name, error)
        else:
            yield workload, warm_up, job, rate


def http(setup: Setup) -> Iterator[Row]:
    """The two engines take turns on the device, so each has the memory that it would have alone."""
    workloads = list(filter(setup.selected, setup.preset.served))
    if not workloads:
        return
    with model_with_tokenizer(setup) as model:
        with setup.load(model=model) as llm:
            jobs = list(_time_offline(llm, workloads, setup.repeats))
        if not jobs:
            raise ConfigError("this model can run none of the chosen workloads")
        with serving.server(setup, model) as port:
            for workload, warm_up, job, offline in jobs:
                for route, calls in job.calls.items():
                    http_client.run(port, warm_up.calls[route], warm_up.connections)
                    runs = [http_client.run(port, calls, job.connections) for _ in range(setup.repeats)]
                    yield _row(workload, route, offline, timing.median_run(runs, lambda run: run.rate))


def _row(workload: Workload, route: str, offline: float, run: http_client.HttpTiming) -> Row:
    return {
        "workload": workload.name,
        "concurrency": workload.concurrency,
        "route": route,
        "offline_tokens_per_s": offline,
        "http_tokens_per_s": run.rate,
        "share_of_offline": run.rate / offline,
        "tokens_per_chunk": run.tokens / run.chunks,
    }
