"""Jobs other than plain decoding, at full depth: prompts, scoring, log-probabilities and tiny requests."""

from collections.abc import Iterator

from loopserve.bench import timing
from loopserve.bench.beside_vllm import default_rates
from loopserve.bench.setup import Row, Setup


def jobs(setup: Setup) -> Iterator[Row]:
    workloads = list(filter(setup.selected, setup.preset.jobs))
    vllm = default_rates(setup, workloads)
    for workload in workloads:
        run = timing.median_run(setup.runs(workload), lambda run: run.rate)
        requests, theirs = len(run.last_token), vllm.get(workload)
        yield {
            "workload": workload.name,
            "concurrency": workload.concurrency,
            "prompt": workload.prompt,
            "output": workload.output,
            "requests_per_s": requests / run.seconds,
            "prompt_tokens_per_s": requests * workload.prompt / run.seconds,
            "tokens_per_s": run.rate,
            **({"times_vllm": theirs and run.rate / theirs} if vllm else {}),
        }
