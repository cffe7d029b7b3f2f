"""What a suspend, a resume and a weight update cost, and what a suspend gives back."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch

from loopserve.bench.setup import Row, Setup, shape_of
from loopserve.bench.workloads import Workload
from loopserve.engine import Engine
from loopserve.engine.suspend import MODES


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _free_bytes(device: torch.device) -> int:
    """The free memory that the CUDA driver reports, or 0 on a CPU."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def idle_cycles(setup: Setup) -> Iterator[Row]:
    """Suspends and resumes an idle engine, offloading its weights. The first cycle pins memory, and is shown apart."""
    setup.release()
    without_engine = _free_bytes(setup.device)
    with setup.load() as llm:
        engine = llm.engine
        held = without_engine - _free_bytes(setup.device)
        suspends, resumes, kept = [], [], []
        for _ in range(setup.preset.cycles + 1):
            suspends.append(_seconds(lambda: engine.suspend("recompute", weights="offload")))
            kept.append(without_engine - _free_bytes(setup.device))
            resumes.append(_seconds(engine.resume))
        both = [a + b for a, b in zip(suspends, resumes, strict=True)]
        stats = engine.stats()
        yield {
            "pool_bytes": stats.records_total * stats.record_bytes,
            "cycles": setup.preset.cycles,
            "cold_cycle_s": both[0],
            "suspend_s": median(suspends[1:]),
            "resume_s": median(resumes[1:]),
            "slowest_cycle_s": max(both[1:]),
            "share_returned": 1 - max(kept) / held if held else None,
            "kept_bytes": max(kept) if held else None,
            "drift_bytes": kept[-1] - kept[0] if held else None,
        }


def _until_each_has_output(engine: Engine, ids: set[str], tokens: int = 1) -> None:
    counts = dict.fromkeys(ids, 0)
    while counts:
        for output in engine.step():
            if output.request_id in counts:
                counts[output.request_id] += len(output.outputs[0].new_token_ids)
                if counts[output.request_id] >= tokens or output.finished:
                    del counts[output.request_id]


def _time_moves(engine: Engine) -> dict[str, float]:
    """Keeps the seconds of the latest move of KV in each direction, not counting the pool's unmapping and mapping."""
    seconds: dict[str, float] = {}

    def timed(name: str, move: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            engine.worker.platform.synchronize()
            start, result = time.perf_counter(), move(*args)
            engine.worker.platform.synchronize()
            seconds[name] = time.perf_counter() - start
            return result

        return call

    for name in ("save_kv", "restore_kv"):
        setattr(engine.worker.offloader, name, timed(name, getattr(engine.worker.offloader, name)))
    return seconds


@contextmanager
def _halfway(engine: Engine, workload: Workload) -> Iterator[set[str]]:
    """Gives the ids of requests that are halfway through their outputs, and aborts them afterwards."""
    requests = {str(index): request for index, request in enumerate(workload.requests(shape_of(engine)))}
    for name, request in requests.items():
        engine.add_request(name, *request)
    _until_each_has_output(engine, set(requests), workload.output // 2)
    engine.drain()  # so that only tokens computed after the interruption count
    yield set(requests)
    for name in requests:
        engine.abort_request(name)
    engine.step()  # a rebuild that waited for these requests happens here
    engine.reset_prefix_cache()


def _interrupt(setup: Setup, engine: Engine, moves: dict[str, float], mode: str, keep_graphs: bool) -> Row:
    with _halfway(engine, setup.preset.in_flight) as ids:
        before = engine.stats()
        suspend = _seconds(lambda: engine.suspend(mode, weights="keep", keep_graphs=keep_graphs))
        resume = _seconds(engine.resume)
        next_tokens = _seconds(lambda: _until_each_has_output(engine, ids))
    moved = engine.stats().offloaded_bytes - before.offloaded_bytes
    return {
        "mode": mode,
        "keep_graphs": str(keep_graphs),
        "suspend_s": suspend,
        "resume_s": resume,
        "to_next_tokens_s": resume + next_tokens,
        "graph_captures": engine.stats().graph_captures - before.graph_captures,
        "kv_moved_bytes": moved,
        "out_gb_per_s": moved / moves["save_kv"] / 1e9 if moved else None,
        "back_gb_per_s": moved / moves["restore_kv"] / 1e9 if moved else None,
    }


def in_flight(setup: Setup) -> Iterator[Row]:
    """Requests are halfway through their outputs. The clock runs from `resume` until each has a new token."""
    with setup.load() as llm:
        moves = _time_moves(llm.engine)
        _interrupt(setup, llm.engine, moves, "offload", True)  # pins the host buffers
        for mode in MODES:
            for keep_graphs in (True, False):
                yield _interrupt(setup, llm.engine, moves, mode, keep_graphs)


def rebuilds(setup: Setup) -> Iterator[Row]:
    """The clock runs from the end of an update until each request, halfway through its output, has a new token."""
    with setup.load() as llm:
        engine = llm.engine
        for workload in setup.preset.updated:
            for keep_kv in (True, False):
                with _halfway(engine, workload) as ids:
                    engine.update_weights(engine.worker.unchanged_weights(), keep_kv)
                    seconds = _seconds(partial(_until_each_has_output, engine, ids))
                sizes = {"requests": len(ids), "prompt": workload.prompt, "output_so_far": workload.output // 2}
                yield {**sizes, "keep_kv": str(keep_kv), "to_next_tokens_s": seconds}
