"""The time of a second start: a new process, which finds its kernels in Triton's cache."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator

from loopserve.bench.setup import Row, Setup, child_environment
from loopserve.errors import LoopserveError

_PROGRAM = """
import json, sys, time
from loopserve import LLM, SamplingParams
imported = time.time()
with LLM(**json.loads(sys.argv[1])) as llm:
    ready = time.time()
    llm.generate([[0] * int(sys.argv[2])], SamplingParams(temperature=0, max_tokens=1))
    print(json.dumps([imported, ready, time.time()]))
"""


def _start(setup: Setup) -> list[float]:
    options, prompt = json.dumps(dict(setup.options), default=str), setup.preset.throughput[0].prompt
    command, began = [sys.executable, "-c", _PROGRAM, options, str(prompt)], time.time()
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise LoopserveError(f"the second start failed: {done.stderr[-2000:]}")
    return [moment - began for moment in json.loads(done.stdout.splitlines()[-1])]


def second_start(setup: Setup) -> Iterator[Row]:
    """Each figure counts from the start of the process."""
    setup.engine()  # fills Triton's cache, unless another suite has done so
    setup.release()
    starts = sorted((_start(setup) for _ in range(setup.repeats)), key=lambda moments: moments[-1])
    yield dict(zip(("imported_s", "ready_s", "first_token_s"), starts[len(starts) // 2], strict=True))
