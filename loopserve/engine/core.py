"""The engine: it joins the scheduler to the executor. Each step schedules ticks, launches them and reads the oldest."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch

from loopserve.checkpoint import eos_token_ids, locate, read_config
from loopserve.config import EngineConfig
from loopserve.engine.audit import Auditor
from loopserve.engine.base import BaseEngine, takes_turns
from loopserve.engine.constraints import ConstraintManager
from loopserve.engine.generation_config import sampling_defaults
from loopserve.engine.log import ThroughputLog, log_start, warn_of_key_peak
from loopserve.engine.output_processor import process_outputs
from loopserve.engine.protocol import ModelInfo, NamedTensors
from loopserve.engine.request import Request
from loopserve.engine.suspend import SuspendManager, Suspension, checked_tags
from loopserve.engine.updates import WeightUpdater
from loopserve.errors import CheckpointError, ConfigError, EngineOnHoldError, EngineStateError
from loopserve.executor.local import Executor
from loopserve.layers.experts import Size, dense_and_expert_sizes
from loopserve.models import model_from_config
from loopserve.outputs import EngineStats, RequestOutput
from loopserve.sampling_params import MAX_STOP_TOKEN_IDS
from loopserve.scheduler.draft_costs import Costs, ExpertCosts
from loopserve.scheduler.pipeline import PipelineScheduler
from loopserve.scheduler.scheduler import Scheduler
from loopserve.settings.checks import Checker
from loopserve.system.interrupts import interrupts_held
from loopserve.text import Tokenizer
from loopserve.worker.offload import WEIGHTS
from loopserve.worker.worker import Worker


class Engine(BaseEngine):
    """Made by `LLM`, as `llm.engine`. `EngineProtocol` describes its calls."""

    def __init__(self, config: EngineConfig) -> None:
        self.executor = make_executor(config)
        self.worker = worker = self.executor.worker
        self._platform = worker.platform
        super().__init__(config, _load(self.executor))
        self._make_managers()
        self._throughput = ThroughputLog()
        self.device: torch.device = worker.platform.device
        self.dtype: torch.dtype = worker.dtype
        log_start(config, self.info, worker)
        self._keys_are_suspect = False
        self._check_keys()
        self._release_cpu_threads()

    def _release_cpu_threads(self) -> None:
        self._platform.release_threads()

    def _make_managers(self) -> None:
        self.scheduler = _make_scheduler(self.config, self.worker)
        self.constraints = ConstraintManager(self.worker, self.scheduler)
        self.suspend_manager = SuspendManager(self.executor, self.scheduler)
        self.updater = WeightUpdater(self.executor, on_change=self.scheduler.weights_changed)
        self._auditor = Auditor(self.worker, self.scheduler)

    def _check_keys(self) -> None:
        """Warn once if int8 KV does not suit the weights."""
        if self.worker.kv_cache.int8 and self.weights_complete and not self._keys_are_suspect:
            with self._platform.active():
                self._keys_are_suspect = warn_of_key_peak(max(self.executor.call("spec.key_peak")))

    def _advance(self, before_wait: Callable[[], None] | None = None) -> None:
        """The step: fill the device's queue, then wait for its oldest tick."""
        self.check_ready()
        self._capture_if_due()
        scheduler, executor, trace = self.scheduler, self.executor, self._platform.trace
        admit_new = not self.worker.runner.graphs.missing  # a capture needs an engine without requests under way
        with self._critical():
            while executor.has_room:
                with trace("schedule"):
                    tick = scheduler.schedule(admit_new)
                if tick is None:
                    break
                with trace("launch"):
                    self.constraints.admit(tick)
                    executor.launch(tick)
            if before_wait is not None:
                before_wait()
            if self.constraints.pending:
                self._publish_masks()
            if scheduler.in_flight:
                self._collect()
            if self.constraints.pending:
                with trace("masks"):
                    self.constraints.compute()
                    self._publish_masks()
        self._throughput.after_step(self.stats)

    def _publish_masks(self) -> None:
        for failed in self.constraints.publish():
            self.scheduler.remove(failed)
            self._note_update(failed.request)

    def _collect(self) -> None:
        with self._platform.trace("wait"):
            results = self.executor.collect()
        with self._platform.trace("process_outputs"):
            report = results.decode_report(self.scheduler.in_flight[0].decode_rows)
            tick = self.scheduler.update(report, int(results.needed_rows), int(results.optional_rows))
            for sample in process_outputs(tick, results, self.updater.version):
                if sample.finish_reason is not None:
                    self.scheduler.remove(sample)
                elif sample.matcher is not None:
                    self.constraints.add(sample)
                self._note_update(sample.request)
                self._throughput.tokens += 1

    @takes_turns
    def drain(self) -> list[RequestOutput]:
        self.check_health()
        self._wait_for_ticks()
        return self._report()

    @property
    def is_suspended(self) -> bool:
        return self.suspend_manager.suspension is not None

    @takes_turns
    def suspend(
        self,
        mode: str = "offload",
        *,
        weights: str | None = None,
        keep_graphs: bool = True,
        prefix_cache_bytes: int = 2**30,
    ) -> None:
        self.check_health()
        wanted = Suspension.checked(mode, weights, keep_graphs, prefix_cache_bytes)
        if not self.suspend_manager.is_already(wanted):
            self._wait_for_ticks()
            with self._transition("suspend"):
                same_addresses = self.suspend_manager.save(wanted, prefix_cache_bytes // self.info.record_bytes)
                with self._critical():
                    self.suspend_manager.release(wanted, same_addresses)
                    if wanted.weights == "discard":
                        self.updater.discard()

    @takes_turns
    def resume(self, tags: Collection[str] | None = None) -> None:
        self.check_health()
        if self.suspend_manager.asleep.intersection(tags := checked_tags(tags)):
            with self._transition("resume"):
                self.suspend_manager.resume(tags)
            if not self.is_suspended:
                self._capture_if_due()

    @takes_turns
    def update_weights(self, named_tensors: NamedTensors, keep_kv: bool = False) -> None:
        self.check_health()
        keep_kv = Checker(ConfigError).flag("keep_kv", keep_kv)
        update = self.updater.checked(named_tensors)
        self._wait_for_ticks()
        self.resume([WEIGHTS])
        if not keep_kv:  # before the first write, so that no failure leaves old KV beside new weights
            with self._critical():
                self.scheduler.drop_kv()
        with self._platform.trace("update_weights"):
            self.updater.write(update)
        self._check_keys()

    @takes_turns
    def change_loops(self, loops: Mapping[str, Any], loop_limit: int | None = None) -> None:
        """Become the engine that starts with these `loop_layers`, `num_loops` and `loop_step`. None is the plain model.

        The weights stay where they are. The KV pool, the buffers and the graphs are made anew. Defaults that the
        checkpoint has saved were chosen for its own loops, and no longer apply.
        """
        self.check_ready()
        if self.has_unfinished_requests():
            raise EngineStateError("the loops cannot change while a request is open")
        self.worker.with_loops(loops, loop_limit)  # a refusal here leaves the engine as it is
        self._wait_for_ticks()
        with self._critical():
            self.constraints.close()
            self.executor.change_loops(loops, loop_limit)
            info, version = self.info, self.updater.version
            config = replace(self.worker.config, model=self.config.model, revision=self.config.revision)
            self._describe(config, _info(self.worker, info.tokenizer, info.eos, info.sampling_defaults))
            self._make_managers()
            self.updater.version = version

    @property
    def weights_complete(self) -> bool:
        return not self.updater.unwritten

    @takes_turns
    def reset_prefix_cache(self) -> None:
        with interrupts_held():
            self.scheduler.kv.reset_prefix_cache()

    @takes_turns
    def stats(self) -> EngineStats:
        scheduler, kv, runner = self.scheduler, self.scheduler.kv, self.worker.runner
        rows = scheduler.rows_by_loop + scheduler.tokens_by_passes[::-1].cumsum()[::-1]
        return EngineStats(
            ticks=runner.replays + runner.eager_ticks,
            graph_captures=runner.graphs.captures,
            graph_replays=runner.replays,
            eager_ticks=runner.eager_ticks,
            record_bytes=self.info.record_bytes,
            records_total=kv.pool.total,
            records_free=kv.pool.num_free + kv.prefix_cache.output_records,
            records_cached=kv.prefix_cache.idle_records,
            records_peak=kv.peak_records,
            slots_used=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
            prefix_queried_tokens=kv.queried_tokens,
            prefix_hit_tokens=kv.hit_tokens,
            rows_per_depth=tuple(rows[-self.loop_limit :].tolist()),
            offloaded_bytes=self.worker.offloader.offloaded_bytes,
            weight_version=self.updater.version,
            guesses_made=scheduler.drafts_made,
            guesses_accepted=scheduler.drafts_accepted,
            decode_ticks=scheduler.decode_ticks,
            decoded_tokens=int(scheduler.tokens_by_passes.sum()),
        )

    def check_health(self) -> None:
        self.executor.check_health()
        super().check_health()

    def check_ready(self) -> None:
        self.check_health()
        if self.is_suspended:
            raise EngineOnHoldError("the engine is suspended: call resume() first")
        self.updater.require_complete()

    @takes_turns
    def audit(self) -> None:
        """Raise AssertionError if one of the engine's invariants is broken."""
        with self._platform.active():
            self._auditor.check()

    @takes_turns
    def close(self) -> None:
        failed, self._out_of_service = self._out_of_service is not None, "the engine is closed"
        self._requests, self._updated = {}, {}
        with self._transition("close"):
            self.constraints.close()
            self.executor.close()
            self.suspend_manager.suspension = None
            if not failed:
                self.scheduler.close()

    def _enqueue(self, request: Request) -> None:
        for sample in request.samples:
            self.scheduler.add(sample)

    def _cancel(self, requests: Sequence[Request]) -> None:
        for request in requests:
            for sample in reversed(request.samples):
                if sample.finish_reason is None:
                    sample.finish("abort")
                    self.scheduler.remove(sample)

    def _is_on_hold(self) -> bool:
        return self.is_suspended or not self.weights_complete

    def _wait_for_ticks(self) -> None:
        with self._critical():
            while self.scheduler.in_flight:
                self._collect()

    def _capture_if_due(self) -> None:
        if self.worker.runner.graphs.missing and not self.scheduler.has_requests_under_way:
            self._capture()

    def _capture(self) -> None:
        if self.scheduler.has_requests_under_way:
            raise EngineStateError("graphs cannot be captured while a request is live")
        self._wait_for_ticks()
        with self._transition("capture"):
            self.executor.capture()

    @contextmanager
    def _transition(self, name: str) -> Iterator[None]:
        """Wraps work between ticks. Unlike in `_critical`, an error leaves the engine usable."""
        with interrupts_held(), self._platform.active(), self._platform.trace(name):
            yield

    @contextmanager
    def _critical(self) -> Iterator[None]:
        with super()._critical(), self._platform.active():
            yield
            if not self.scheduler.running:  # the caller may not step again, and a waiting stage would spin in NCCL
                self.executor.finish_ticks()


def make_executor(config: EngineConfig) -> Executor:
    if config.download_dir is not None:
        folder = locate(
            config.model,
            revision=config.revision,
            weights=config.load_format != "dummy",
            accept=lambda folder, base: model_from_config(read_config(folder, config.overrides, base)),
            download_dir=config.download_dir,
        )
        config = replace(config, model=folder, revision=None)
    if config.ranks == 1:
        return Executor(config)
    from loopserve.executor.distributed import DistributedExecutor  # slow to import, and one device does not need it

    return DistributedExecutor(config)


def _load(executor: Executor) -> ModelInfo:
    """The tokenizer comes before the weights, so that a fault in it is found without the wait."""
    worker, model = executor.worker, executor.worker.model
    with worker.platform.active():
        try:
            template = cast(str | None, worker.config.chat_template)  # the config has read a file already
            parser = worker.config.tool_call_parser
            tokenizer = Tokenizer.load(worker.tokenizer_folder, model.assistant_role, template, parser)
            defaults = sampling_defaults(worker.folder, worker.config.generation_config)
            eos = model.stop_tokens.union(
                eos_token_ids(worker.folder, worker.hf_config), tokenizer.eos_token_ids if tokenizer else ()
            )
            if len(eos) >= MAX_STOP_TOKEN_IDS:
                raise CheckpointError(
                    f"the checkpoint has {len(eos)} EOS tokens, and the limit is {MAX_STOP_TOKEN_IDS - 1}"
                )
            executor.start()
        except BaseException:
            executor.close()
            raise
    return _info(worker, tokenizer, eos, defaults)


def _info(worker: Worker, tokenizer: Tokenizer | None, eos: frozenset[int], defaults: Mapping[str, Any]) -> ModelInfo:
    model = worker.model
    sizes = model.shape, worker.capacity, worker.kv_cache.record_bytes
    return ModelInfo(
        *(*sizes, worker.loop_defaults, tokenizer, eos, worker.runner.queue_size > 1),
        sampling_defaults=defaults,
        tokenizer_folder=worker.tokenizer_folder,
        raw_logprobs=not worker.runner.state.processed_logprobs,
    )


def _make_scheduler(config: EngineConfig, worker: Worker) -> Scheduler:
    caching = config.enable_prefix_caching and worker.model.shape.shares_prefixes
    if config.pipeline_parallel_size > 1:
        return PipelineScheduler(worker.capacity, caching, config.pipeline_parallel_size)
    return Scheduler(worker.capacity, caching, _costs(worker))


def _costs(worker: Worker) -> Costs:
    spec, platform = worker.spec, worker.platform
    loop, loop_experts = dense_and_expert_sizes(spec.loop_linears)
    once, once_experts = dense_and_expert_sizes([*spec.outer_linears, spec.head])
    layers = spec.shape.num_layers + spec.shape.outer_layers + 4  # the rest of a tick costs about four layers

    def weights(in_loop: Size, outside: Size) -> tuple[float, float, float]:
        return in_loop.nbytes, outside.nbytes, platform.row_cost * 2 * in_loop.elements / max(in_loop.nbytes, 1)

    experts = (
        ExpertCosts(spec.shape.experts, *weights(loop_experts, once_experts)) if spec.shape.experts.count else None
    )
    buckets = tuple(worker.runner.buckets.sizes)
    return Costs(layers * platform.launch_cost, *weights(loop, once), worker.kv_cache.record_bytes, buckets, experts)
