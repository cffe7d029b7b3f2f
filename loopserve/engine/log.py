"""The engine's lines at the start, and its periodic line on throughput."""

import logging
import time
from collections.abc import Callable

from loopserve.config import DEFAULT_BATCHED_TOKENS, DEFAULT_NUM_SEQS, EngineConfig
from loopserve.engine.protocol import ModelInfo
from loopserve.outputs import EngineStats
from loopserve.worker.platform import has_nvidia_gpu, why_no_gpu
from loopserve.worker.worker import Worker

INTERVAL_SECONDS = 10.0
MAX_KEY_PEAK = 16

_log, _stats_log = logging.getLogger("loopserve.engine"), logging.getLogger("loopserve.engine.stats")


def log_start(config: EngineConfig, info: ModelInfo, worker: Worker) -> None:
    """The line is a warning if the machine has a GPU that could not be used, since the CPU is far slower."""
    reason = why_no_gpu() if config.device == "auto" else None
    records, slots, rows = info.capacity.records, info.capacity.slots, info.capacity.prefill_rows
    usual_rows = config.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS
    has_shrunk = slots < (config.max_num_seqs or DEFAULT_NUM_SEQS) or rows != usual_rows
    _log.log(
        logging.WARNING if reason and has_nvidia_gpu() else logging.INFO,
        "Loaded %r on %s%s in %s. The KV cache holds %s tokens at full depth, in %.2f GiB.%s%s",
        str(config.model),
        worker.platform.name,
        f", as the first of {config.ranks} ranks," if config.ranks > 1 else "",
        str(worker.dtype).removeprefix("torch."),
        f"{records // info.shape.records_per_token:,}",
        records * info.record_bytes / 2**30,
        f" Memory allows {slots} samples and {rows} prefill rows at once." if has_shrunk else "",
        f" No GPU is used, because {reason}." if reason else "",
    )


def warn_of_key_peak(peak: float) -> bool:
    """Returns whether it has warned."""
    if peak > MAX_KEY_PEAK:
        _log.warning(
            "A few channels of this model's keys are about %.0f times the others, which leaves those few levels in "
            'int8. Measure the loss with `loopserve bench --suite accuracy`, or use kv_cache_dtype="auto".',
            peak,
        )
    return peak > MAX_KEY_PEAK


class ThroughputLog:
    """Logs while the engine steps. A pause of more than an interval is left out of the rate."""

    def __init__(self) -> None:
        self.tokens = 0
        self._since = self._last_step = -INTERVAL_SECONDS

    def after_step(self, read_stats: Callable[[], EngineStats]) -> None:
        now = time.monotonic()
        if now - self._last_step > INTERVAL_SECONDS:
            self.tokens, self._since = 0, now
        elif now - self._since >= INTERVAL_SECONDS:
            stats = read_stats()
            _stats_log.info(
                "Generating %.1f tokens/s. Samples: %d running, %d waiting. KV cache: %.1f%% in use.",
                self.tokens / (now - self._since),
                stats.slots_used,
                stats.waiting,
                100 * (1 - (stats.records_free + stats.records_cached) / stats.records_total),
            )
            self.tokens, self._since = 0, now
        self._last_step = now
