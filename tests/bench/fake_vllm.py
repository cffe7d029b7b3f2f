"""A stand-in for the few calls of vLLM that the benchmark makes. The tests install it as `vllm`.

It writes what it is asked to the file FAKE_VLLM_LOG. FAKE_VLLM_FAULT names a way to fail, and the workload or setting.
"""

import json
import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0"

SamplingParams = SimpleNamespace
FAULT = os.environ.get("FAKE_VLLM_FAULT")


def record(event, **facts):
    with open(os.environ["FAKE_VLLM_LOG"], "a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


class LLM:
    def __init__(self, **options):
        self.llm_engine, self._ids, self._running, self._busy = self, count(), [], False
        self._fp8 = options.get("kv_cache_dtype") == "fp8"
        core = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"])  # as vLLM's engine
        config = json.loads(Path(options["model"], "config.json").read_text())
        variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        imported = "loopserve" in sys.modules
        record("start", options=options, config=config, variables=variables, core=core.pid, imported=imported)
        if FAULT == "cascade hangs" and "disable_cascade_attn" in options:
            time.sleep(60)

    def reset_prefix_cache(self):
        """The first call after a run is refused, as when vLLM's last step still holds blocks."""
        busy, self._busy = self._busy, False
        if not busy:
            record("reset")
        return not busy

    def enqueue(self, prompts, sampling_params, use_tqdm):
        for prompt, params in zip(prompts, sampling_params, strict=True):
            self._running.append((next(self._ids), params.max_tokens))
            record("request", prompt=prompt["prompt_token_ids"], running=len(self._running), **vars(params))

    def has_unfinished_requests(self):
        return bool(self._running)

    def step(self):
        """Finishes the newest request, so that outputs come in another order than their requests."""
        (number, length), self._busy = self._running.pop(), True
        if FAULT == "fp8 crashes" and self._fp8 and length == 3:
            time.sleep(0.3)
            raise RuntimeError("an illegal memory access")
        length -= FAULT == "a token short" and length == 3
        sample = SimpleNamespace(token_ids=[0] * length)
        return [SimpleNamespace(request_id=str(number), finished=True, outputs=[sample])]
