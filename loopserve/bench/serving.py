"""Streaming over HTTP against the offline figure. The server is another process, reached only through its socket."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from typing import Any

import tokenizers

from loopserve.bench import http_client, timing
from loopserve.bench.setup import Row, Setup, child_environment, shape_of
from loopserve.bench.workloads import WARM_UP
from loopserve.errors import LoopserveError


def http(setup: Setup) -> Iterator[Row]:
    """The two engines take turns on the device, so each has the memory that it would have alone."""
    workloads = setup.short_at(32, 128)
    if not workloads:
        return
    shape, offline = shape_of(setup.engine()), [median_low(run.rate for run in setup.runs(each)) for each in workloads]
    with server(setup) as port:
        for workload, alone in zip(workloads, offline, strict=True):
            requests = workload.requests(shape)
            runs = [http_client.run(port, requests, workload.concurrency) for _ in range(setup.repeats)]
            run = timing.median_run(runs, lambda run: run.rate)
            yield {
                "workload": workload.name,
                "concurrency": workload.concurrency,
                "offline_tokens_per_s": alone,
                "http_tokens_per_s": run.rate,
                "share_of_offline": run.rate / alone,
                "tokens_per_chunk": run.tokens / run.chunks,
                "characters_per_token": run.characters / run.tokens,
            }


@contextmanager
def server(setup: Setup) -> Iterator[int]:
    """A warm server in place of the shared engine. Yields its port."""
    shape, has_tokenizer = shape_of(setup.engine()), setup.engine().tokenizer is not None
    setup.release()
    with tempfile.TemporaryDirectory() as name:
        folder, options = Path(name), dict(setup.options)
        if not has_tokenizer and options.get("load_format") == "dummy" and Path(options["model"]).is_dir():
            shutil.copy(Path(options["model"]) / "config.json", folder)
            write_tokenizer(folder, shape.vocab_size)
            options["model"] = folder
        with _serve(options, folder / "server.log") as port:
            http_client.run(port, WARM_UP.requests(shape), WARM_UP.running)
            yield port


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A word for every id, so that random weights give text to decode and to send."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġ{token:x}": token for token in range(vocab_size)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, Mapping) else value}"


@contextmanager
def _serve(options: Mapping[str, Any], log: Path) -> Iterator[int]:
    """Runs `loopserve serve` with these options, and yields its port."""
    command = [sys.executable, "-m", "loopserve", "serve", "--port=0", "--enable-control", *_flags(options)]
    environment = child_environment()
    with log.open("wb") as sink, subprocess.Popen(command, stdout=sink, stderr=sink, env=environment) as process:
        try:
            while not (ready := re.search(r" at http://127\.0\.0\.1:(\d+)\n", log.read_text(errors="replace"))):
                if process.poll() is not None:
                    raise LoopserveError(f"the server did not start: {log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.05)
            yield int(ready[1])
        finally:
            process.terminate()
