"""Runs the arms, on one engine at a time."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from random import Random
from typing import NamedTuple

from loopserve.config import DEFAULT_BATCHED_TOKENS, EngineConfig
from loopserve.engine import Engine
from loopserve.errors import ConfigError
from loopserve.scheduler.speculation import random_schedules
from loopserve.settings.checks import Checker
from loopserve.verify.arms import ARMS, Arm
from loopserve.verify.cases import Case
from loopserve.verify.compare import Differences
from loopserve.verify.evidence import faults
from loopserve.verify.load import ClosedLoop, Submission, run_first_turns, submissions, warm
from loopserve.verify.report import ArmResult, Report
from loopserve.verify.states import record_states, state_faults
from loopserve.verify.suite import MakeEngine, Settings, Suite, prepare


class _Trial(NamedTuple):
    arm: Arm
    batch: list[Submission]
    records: int


def verify(
    config: EngineConfig,
    settings: Settings | None = None,
    *,
    make_engine: MakeEngine = Engine,
    on_progress: Callable[[Report], object] = lambda report: None,
) -> Report:
    """Compare every arm with each request run alone. `on_progress` is called after the reference and after each arm.

    `config.kv_cache_memory_bytes` caps the pools, which are otherwise as large as the arms need.
    """
    settings = settings or Settings()
    # The cases set their own loops, which other defaults would change.
    config = replace(config, generation_config="vllm", exit_rule=None, exit_threshold=None, max_loops=None)
    for name in settings.arms:
        Checker(ConfigError).choice("each arm", name, [arm.name for arm in ARMS])
    arms = [arm for arm in ARMS if arm.name in settings.arms or not settings.arms]
    suite, report = prepare(config, settings, arms, make_engine)
    report.skipped = {
        arm.name: arm.needs.reason_to_skip for arm in arms if arm.needs and not arm.needs.met(suite.facts)
    }
    on_progress(report)
    trials = [_trial(arm, suite, settings.seed) for arm in arms if arm.name not in report.skipped]
    for engine_config, group in _by_engine(trials, suite):
        with closing(make_engine(engine_config)) as engine:
            for trial in group:
                report.arms.append(_run(engine, trial, suite, report.tolerance))
                on_progress(report)
    return report


def _trial(arm: Arm, suite: Suite, seed: int) -> _Trial:
    def records(case: Case) -> int:
        """The most records that a request holds, including the new records of the ticks that are queued for it."""
        positions = len(case.prompt) + case.params.n * (case.positions - len(case.prompt) + 4)
        return positions * suite.shape.records_per_token + suite.shape.extra_loops

    cases = list(filter(arm.takes, suite.references_of(arm)))
    small = max(records(case) for case in suite.references if case.built_in)
    if arm.small_pool:
        cases = [case for case in cases if records(case) <= small]
    random = Random(f"{seed} {arm.name}")
    batch = submissions(
        cases, arm.concurrency, random, shares=arm.cache is not None, cancels=arm.cancels, grows=arm.small_pool
    )
    ample = sum(sorted(records(item.case) for item in batch)[-arm.concurrency :])
    return _Trial(arm, batch, small if arm.small_pool else ample)


def _by_engine(trials: Sequence[_Trial], suite: Suite) -> list[tuple[EngineConfig, list[_Trial]]]:
    groups: dict[tuple[str, bool], list[_Trial]] = {}
    for trial in trials:
        groups.setdefault((repr(replace(suite.config, **trial.arm.options)), trial.arm.small_pool), []).append(trial)
    engines = []
    for group in groups.values():
        size = max(trial.records for trial in group) * suite.record_bytes
        size = min(size, suite.config.kv_cache_memory_bytes or size)
        config = replace(suite.config, kv_cache_memory_bytes=size, **group[0].arm.options)
        if suite.facts.prefix_lm:  # a prompt must fit one tick
            rows = max(config.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS, suite.facts.longest_prompt)
            config = replace(config, max_num_batched_tokens=rows)
        engines.append((config, group))
    return engines


def _run(engine: Engine, trial: _Trial, suite: Suite, tolerance: float) -> ArmResult:
    arm = trial.arm
    engine.reset_prefix_cache()
    if arm.cache == "warm":
        (run_first_turns if arm.has_episodes else warm)(engine, trial.batch)
    schedules = random_schedules(Random(arm.name), engine.info.capacity)
    engine.scheduler.speculation.forced = schedules if arm.speculates else None
    seen = ClosedLoop(engine, trial.batch, arm.concurrency, arm.updates_weights).run()
    differences = Differences(tolerance)
    for case, output in seen.outputs:
        differences.add(case.name, output, suite.references_of(arm)[case])
    found = list(faults(engine, seen))
    if arm.shows and not arm.shows.holds(seen):
        found.append(arm.shows.complaint)
    if arm.compares_states and not differences.ties:  # states are expected to differ after a tie
        states = record_states(engine, list(filter(arm.takes, suite.references)))
        found += state_faults(states, suite.states[arm.name], tolerance)
    return ArmResult(arm.name, len(seen.outputs), seen.most_running, differences, seen.work, found)
