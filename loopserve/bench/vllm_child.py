"""Times vLLM on a job file. It runs in vLLM's own environment, so it imports nothing from loopserve.

It imports vLLM, and takes the device only once it has read a line from standard input. It appends a line of JSON to
the results file when vLLM has started, and another for each workload.
"""

import gc
import json
import os
import sys
import time
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

WARM_UP_TOKENS = 8
RESET_SECONDS = 5.0


def reset_prefix_cache(llm: Any) -> None:
    """Retries, because vLLM refuses while the last step's blocks are in use."""
    deadline = time.monotonic() + RESET_SECONDS
    while not llm.reset_prefix_cache():
        if time.monotonic() > deadline:
            raise RuntimeError("vLLM did not reset its prefix cache")
        time.sleep(0.05)


def run(llm: Any, requests: list[tuple[list[int], Any]], running: int) -> dict[str, Any]:
    """A closed loop, as for loopserve: a finished request is replaced at once."""
    reset_prefix_cache(llm)
    gc.collect()
    queue, engine, finished = iter(requests), llm.llm_engine, []

    def submit(count: int) -> None:
        if batch := list(islice(queue, count)):
            prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
            llm.enqueue(prompts, [params for _, params in batch], use_tqdm=False)

    start = time.perf_counter()
    submit(running)
    while engine.has_unfinished_requests():
        outputs = [output for output in engine.step() if output.finished]
        submit(len(outputs))
        finished += outputs
    seconds = time.perf_counter() - start
    finished.sort(key=lambda output: int(output.request_id))  # vLLM numbers requests as they are submitted
    return {"seconds": seconds, "lengths": [len(output.outputs[0].token_ids) for output in finished]}


def main(job_file: Path, results_file: Path) -> None:
    if find_spec("flashinfer") is None:
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    import vllm
    from vllm import LLM, SamplingParams

    def report(result: dict[str, Any]) -> None:
        with results_file.open("a", encoding="utf-8") as results:
            results.write(json.dumps(result) + "\n")

    def prepare(requests: list[Any], **changes: Any) -> list[tuple[list[int], Any]]:
        return [
            (prompt, SamplingParams(**settings | changes, ignore_eos=True, detokenize=False))
            for prompt, settings in requests
        ]

    job = json.loads(job_file.read_text(encoding="utf-8"))
    if not sys.stdin.readline():
        return
    start = time.perf_counter()
    llm = LLM(**job["options"])
    report({"version": vllm.__version__, "seconds": time.perf_counter() - start})
    for workload in job["workloads"]:
        requests, running = workload["requests"], workload["running"]
        run(llm, prepare(requests[:running], max_tokens=WARM_UP_TOKENS), running)
        report({"runs": [run(llm, prepare(requests), running) for _ in range(job["repeats"])]})
    sys.stdin.read()  # the parent ends this process and vLLM's engine process


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
