"""The cost of a JSON schema on every request. Prompts, token counts and depths are the same without it."""

from collections.abc import Iterator

from loopserve.bench import timing
from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.synthetic_text import SCHEMAS, model_with_tokenizer, with_short_strings
from loopserve.bench.workloads import Workload, with_params
from loopserve.engine import Engine
from loopserve.errors import LoopserveError


def constraints(setup: Setup) -> Iterator[Row]:
    workloads = setup.short_at(32, 128)
    if not workloads:
        return
    with model_with_tokenizer(setup) as model, setup.load(model=model) as llm:
        for workload in workloads:
            yield from _compare(llm.engine, workload, setup.repeats)


def _compare(engine: Engine, workload: Workload, repeats: int) -> Iterator[Row]:
    """Runs the requests with each schema and with none, all at temperature 1 and with the same bias."""
    plain = with_short_strings(engine, workload.requests(shape_of(engine)))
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
