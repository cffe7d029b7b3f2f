"""The engine: requests in, ticks down, tokens up."""

import itertools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from loopserve.checks import Checker
from loopserve.config import EngineConfig
from loopserve.engine.audit import Auditor
from loopserve.engine.delivery import deliver
from loopserve.engine.input_processor import InputProcessor, Prompt
from loopserve.engine.interrupts import interrupts_held
from loopserve.engine.machine import Machine, build
from loopserve.engine.request import Request
from loopserve.engine.residency import MODES, TAGS, WEIGHT_FATES, WEIGHTS, InUse, Residency, Suspension
from loopserve.engine.updates import NamedTensors, Updates
from loopserve.errors import ConfigError, EngineStateError, InvalidRequestError
from loopserve.outputs import EngineStats, RequestOutput
from loopserve.params import SamplingParams
from loopserve.scheduler.scheduler import Scheduler
from loopserve.worker.platform import choose_platform

_check = Checker(ConfigError)


class Engine:
    """Made by `LLM`, as `llm.engine`. One thread at a time may use it."""

    def __init__(self, config: EngineConfig) -> None:
        self._machine, self._scheduler, self._residency, self._updates = self._assemble(config)
        machine, shape = self._machine, self._machine.model.shape
        self._platform, self._runner = machine.platform, machine.runner
        self._input_processor = InputProcessor(machine, config.max_model_len)
        self._auditor = Auditor(machine, self._scheduler)
        self._requests: dict[str, Request] = {}  # until `step` has returned their last output
        self._news: dict[Request, None] = {}
        self._labels = itertools.count()
        self._rows_per_depth = np.zeros(machine.capacity.loops + 1, np.int64)
        self._out_of_service: str | None = None
        self._before_waiting: Callable[[], None] = lambda: None  # the best moment in a step to wake another thread

        self.config = config
        self.tokenizer = machine.tokenizer
        self.num_loops = shape.num_loops
        """The default of `max_loops`."""
        self.loop_limit = shape.loop_limit
        """The most that `max_loops` may be."""
        self.max_model_len = machine.capacity.positions
        self.device: torch.device = machine.platform.device
        self.dtype: torch.dtype = machine.runner.state.pool.dtype

    def check_request(self, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Raise what `add_request` would raise for this prompt, and queue nothing."""
        self._prepare("", prompt, params)

    def add_request(self, request_id: str, prompt: Prompt, params: SamplingParams | None = None) -> None:
        """Queue a request. Its id is free again once it is aborted, or `step` has returned it as finished."""
        self._submit(self._prepare(request_id, prompt, params))

    def abort_request(self, request_id: str) -> RequestOutput | None:
        """End a request and return its last output, which `step` will not repeat. None if there is no such request."""
        request = self._requests.pop(request_id, None)
        if request is None:
            return None
        self._abort(request)
        return request.report()

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[RequestOutput]:
        """Keep the device's queue full, read the oldest tick, and return the requests that have news."""
        self._advance()
        return self._report()

    @property
    def is_suspended(self) -> bool:
        return self._residency.suspension is not None

    def suspend(
        self,
        mode: str = "offload",
        *,
        weights: str | None = None,
        keep_graphs: bool = True,
        prefix_cache_bytes: int = 2**30,
    ) -> None:
        """Stop between two ticks, and hand memory back. Requests can still be added and aborted.

        `mode` says what becomes of KV: "persist" leaves it in place, "offload" moves what is in use to host memory,
        with up to `prefix_cache_bytes` of cached prefixes, and "recompute" drops it. `weights` is "keep", "offload"
        or "discard"; by default they stay under "persist" and are offloaded otherwise.
        """
        self._require_service()
        _check.choice("mode", mode, MODES)
        weights = ("keep" if mode == "persist" else "offload") if weights is None else weights
        wanted = Suspension(
            mode, _check.choice("weights", weights, WEIGHT_FATES), _check.flag("keep_graphs", keep_graphs)
        )
        _check.integer("prefix_cache_bytes", prefix_cache_bytes, 0)
        if (current := self._residency.suspension) is not None:
            if current == wanted and self._residency.asleep == wanted.tags:
                return
            raise EngineStateError(
                f"the engine is already suspended (mode {current.mode!r}, weights {current.weights!r}): resume it first"
            )
        self._drain()
        with interrupts_held(), self._platform.active():
            cached = prefix_cache_bytes // self._machine.record_bytes
            in_use = InUse.of(self._scheduler, cached) if self._residency.offloads_kv(mode) else None
            keeps_graphs = self._residency.save(wanted, in_use)  # a failure up to here leaves the engine running
            if mode == "recompute":
                self._scheduler.drop_kv()
            self._residency.release(wanted, keeps_graphs)
            if weights == "discard":
                self._updates.discard()

    def resume(self, tags: Collection[str] | None = None) -> None:
        """Take memory back: all of it, or only "weights" or "kv_cache". If that fails, nothing has changed."""
        self._require_service()
        tags = TAGS if tags is None else [_check.choice("each tag", tag, TAGS) for tag in _check.items("tags", tags)]
        if self._residency.asleep.intersection(tags):
            with interrupts_held(), self._platform.active():
                self._residency.restore(tags)
                self._residency.wake(tags)
            if not self.is_suspended:
                self._capture_if_due()

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite some or all weights, by their checkpoint names. Suspended weights are woken first.

        The prefix cache is emptied and guesses are dropped. Requests in flight go on with the KV that they have.
        """
        self._require_service()
        pairs = self._updates.checked(named_tensors)
        self._drain()
        self.resume([WEIGHTS])
        self._updates.write(pairs)

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests keep the records that they use."""
        with interrupts_held():
            self._scheduler.cache.clear()

    def stats(self) -> EngineStats:
        scheduler, runner = self._scheduler, self._runner
        rows = self._rows_per_depth + scheduler.speculation.rows_kept
        return EngineStats(
            ticks=runner.replays + runner.eager_ticks,
            graph_captures=runner.graphs.captures,
            graph_replays=runner.replays,
            eager_ticks=runner.eager_ticks,
            record_bytes=self._machine.record_bytes,
            records_total=scheduler.pool.total,
            records_free=scheduler.pool.free,
            records_cached=scheduler.cache.idle_records,
            records_peak=scheduler.peak_records,
            slots_used=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
            prefix_queried_tokens=scheduler.queried_tokens,
            prefix_hit_tokens=scheduler.hit_tokens,
            rows_per_depth=tuple(rows[-self.loop_limit :].tolist()),
            offloaded_bytes=self._residency.offloaded_bytes,
            weight_version=self._updates.version,
            guesses_made=scheduler.speculation.made,
            guesses_accepted=scheduler.speculation.accepted,
            decode_ticks=scheduler.decode_ticks,
            decoded_tokens=scheduler.decoded_tokens,
        )

    def close(self) -> None:
        """Drop all requests and release all memory. Safe in any state, and more than once."""
        failed, self._out_of_service = self._out_of_service is not None, "the engine is closed"
        self._requests, self._news = {}, {}
        with interrupts_held(), self._platform.active():
            self._platform.synchronize()
            self._runner.close()
            self._residency.close()
            if not failed:
                self._scheduler.close()

    def _assemble(self, config: EngineConfig) -> tuple[Machine, Scheduler, Residency, Updates]:
        if config.ranks > 1:
            raise ConfigError("an engine with tensor_parallel_size or pipeline_parallel_size above 1 is made by LLM")
        machine = build(config, choose_platform(config.device))
        caching = config.enable_prefix_caching and machine.model.shape.shares_prefixes
        scheduler = Scheduler(machine.capacity, caching, machine.costs)
        return machine, scheduler, Residency(machine), Updates(machine, on_change=scheduler.weights_changed)

    def _prepare(self, request_id: str, prompt: Prompt, params: SamplingParams | None) -> Request:
        """Tokenise and check. This changes nothing, so any thread may do it."""
        if not isinstance(request_id, str):
            raise Checker(InvalidRequestError).refuse("request_id", "a string", request_id)
        return self._input_processor.accept(request_id, prompt, params)

    def _submit(self, request: Request) -> None:
        self._require_service()
        if request.label in self._requests:
            raise InvalidRequestError(f"the request id {request.label!r} is already in use")
        self._requests[request.label] = request
        self._enqueue(request)

    def _complete(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams | None]
    ) -> Generator[RequestOutput, None, None]:
        """Run a batch, and yield its results in order. News of other requests is kept for `step`."""
        self._require_awake()
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            try:
                requests.append(self._prepare(str(next(self._labels)), prompt, own))
            except InvalidRequestError as error:
                raise (InvalidRequestError(f"prompt {index}: {error}") if len(prompts) > 1 else error) from None
        try:
            for request in requests:
                self._enqueue(request)
            for request in requests:
                while request.unfinished:
                    self._advance()
                yield request.report()
        finally:
            for request in reversed(requests):
                self._abort(request)

    def _advance(self) -> None:
        """The step: plan, launch, collect."""
        self._require_awake()
        self._capture_if_due()
        scheduler, runner = self._scheduler, self._runner
        with self._critical():
            while runner.has_room and (plan := scheduler.plan(only_retained=runner.graphs.missing)):
                runner.launch(plan)
            self._before_waiting()
            if scheduler.in_flight:
                self._collect()

    def _collect(self) -> None:
        results = self._runner.collect()
        plan = self._scheduler.settle(results.used, results.loops, results.outcomes)
        depth = plan.prefill.depth
        loops = np.concatenate([results.loops[: plan.decode_seqs].clip(0), depth[depth < plan.prefill.loops] + 1])
        self._rows_per_depth += np.bincount(loops, minlength=len(self._rows_per_depth))
        for sample in deliver(plan, results, self._updates.version, self.tokenizer):
            if sample.finish_reason is not None:
                self._scheduler.remove(sample)
            if self._requests.get(sample.request.label) is sample.request:
                self._news[sample.request] = None

    def _report(self) -> list[RequestOutput]:
        news, self._news = self._news, {}
        for request in news:
            if not request.unfinished:
                del self._requests[request.label]
        return [request.report() for request in news]

    def _drain(self) -> None:
        with self._critical():
            while self._scheduler.in_flight:
                self._collect()

    def _capture_if_due(self) -> None:
        if self._runner.graphs.missing and not self._scheduler.retains_requests:
            self._capture()

    def _capture(self) -> None:
        if self._scheduler.retains_requests:
            raise EngineStateError("graphs cannot be captured while a request is live")
        self._drain()
        with interrupts_held(), self._platform.active():
            self._runner.capture()

    def _enqueue(self, request: Request) -> None:
        for sample in request.samples:
            self._scheduler.add(sample)

    def _abort(self, request: Request) -> None:
        self._news.pop(request, None)
        if request.unfinished and self._out_of_service is None:
            with self._critical():
                for sample in reversed(request.samples):
                    if sample.finish_reason is None:
                        sample.finish("abort")
                        self._scheduler.remove(sample)

    def _audit(self) -> None:
        with self._platform.active():
            self._auditor.check()

    @contextmanager
    def _critical(self) -> Iterator[None]:
        """Host and device state change together in here. After an error they may disagree, so the engine stops."""
        with interrupts_held(), self._platform.active():
            try:
                yield
            except BaseException as error:
                self._out_of_service = f"the engine has failed ({error!r}): close it and make a new one"
                raise

    def _require_service(self) -> None:
        if self._out_of_service is not None:
            raise EngineStateError(self._out_of_service)

    def _require_awake(self) -> None:
        self._require_service()
        if self.is_suspended:
            raise EngineStateError("the engine is suspended: call resume() first")
        self._updates.require_complete()
