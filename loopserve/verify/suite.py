"""Makes the cases that the settings ask for, and runs them on the reference engine."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from random import Random

import torch

from loopserve.checkpoint import locate, tokenizer_folder
from loopserve.config import EngineConfig
from loopserve.engine import Engine
from loopserve.errors import CheckpointError, ConfigError, InvalidRequestError
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.weights import WeightMap, on_meta
from loopserve.models.base import Model
from loopserve.models.loading import outline
from loopserve.ops.limits import MIN_SPAN
from loopserve.planning.plan import ExitRule
from loopserve.planning.shapes import ModelShape
from loopserve.settings.checks import Checker
from loopserve.text import Tokenizer
from loopserve.verify import reference
from loopserve.verify.arms import MOST_SAMPLES, Arm, Facts
from loopserve.verify.cases import (
    LONG,
    REPLY_TOKENS,
    SHORT,
    Case,
    built_in_prompts,
    constrained_cases,
    draw_noise,
    draw_sums,
    first_turns,
    next_turn,
    reading_case,
    repeating_case,
    scoring_cases,
    stopping_cases,
    varied_params,
)
from loopserve.verify.compare import CPU_TOLERANCE
from loopserve.verify.reference import Reference, run_alone
from loopserve.verify.report import Report
from loopserve.verify.states import States, record_states
from loopserve.worker.sizing import obstacle_to_speculation

MIN_TOKENS = 8  # with fewer, the first requests of a wave end before the last are admitted
FALLBACK_THRESHOLD = 0.5

MakeEngine = Callable[[EngineConfig], Engine]

_check = Checker(ConfigError)


@dataclass(frozen=True, kw_only=True)
class Settings:
    prompts: Mapping[str, str | Sequence[int]] = field(default_factory=dict)
    """Text or token ids, each under a name for messages. They run beside the built-in prompts."""
    seed: int = 0
    max_tokens: int = 16
    exit_threshold: float | None = None
    """None takes the checkpoint's, or 0.5 if that would turn the gate off."""
    arms: Collection[str] = ()
    """The names of the arms to run. Empty runs all."""

    def __post_init__(self) -> None:
        _check.integer("seed", self.seed, 0, 2**63)
        _check.integer("max_tokens", self.max_tokens, MIN_TOKENS)
        if self.exit_threshold is not None:
            _check.number("exit_threshold", self.exit_threshold, 0, 1)


@dataclass(frozen=True)
class Suite:
    config: EngineConfig
    """The base config, which each arm's options override. Its pool size caps every arm's pool."""
    facts: Facts
    shape: ModelShape
    record_bytes: int
    references: dict[Case, Reference]
    turns: dict[Case, Reference]
    """The references for the turns of episodes. Empty unless an arm runs episodes."""
    states: dict[str, States]
    """The reference engine's hidden states, by the name of the arm that compares them."""

    def references_of(self, arm: Arm) -> dict[Case, Reference]:
        return self.turns if arm.has_episodes else self.references


def prepare(
    config: EngineConfig, settings: Settings, arms: Sequence[Arm], make_engine: MakeEngine
) -> tuple[Suite, Report]:
    folder = locate(config.model, revision=config.revision, weights=False, download_dir=config.download_dir)
    model = outline(config)
    threshold = settings.exit_threshold
    if threshold is None:
        threshold = model.exit_threshold if 0 < model.exit_threshold < 1 else FALLBACK_THRESHOLD
    cases = _cases(model, Tokenizer.load(tokenizer_folder(folder)), config.model == "demo", settings, threshold)
    shape = model.shape
    positions = min(max(case.positions for case in cases), shape.max_positions)
    config = replace(config, max_model_len=positions, max_num_seqs=MOST_SAMPLES)
    one_request = positions * shape.records_per_token * KVCache(shape, torch.float32).record_bytes

    with closing(make_engine(replace(config, kv_cache_memory_bytes=one_request, **reference.OPTIONS))) as engine:
        tolerance = _tolerance(engine)
        references = _references(engine, cases, tolerance)
        has_episodes = any(arm.has_episodes for arm in arms) and not shape.prefix_lm
        turns = _turns(engine, first_turns(cases, positions) if has_episodes else [], tolerance)
        states = {
            arm.name: record_states(engine, list(filter(arm.takes, references))) for arm in arms if arm.compares_states
        }
        platform, record_bytes = engine.worker.platform, engine.stats().record_bytes
        budget = platform.kv_budget(engine.worker.regions.weights.data.nbytes, config.gpu_memory_utilization)

    facts = Facts(
        has_graphs=platform.has_graphs,
        loops=shape.num_loops,
        exits_early=shape.exits_early,
        has_exit_rule=engine.worker.spec.exit_rule != ExitRule.NONE,
        shares_prefixes=shape.shares_prefixes,
        has_text=any(case.params.stop for case in references),
        has_constraints=any(case.params.structured_outputs for case in references),
        longest_prompt=max(len(case.prompt) for case in cases),
        can_speculate=obstacle_to_speculation(config, shape) is None,
        prefix_lm=shape.prefix_lm,
    )
    config = replace(config, kv_cache_memory_bytes=config.kv_cache_memory_bytes or max(budget, one_request))
    device = "the CPU" if engine.device.type == "cpu" else torch.cuda.get_device_name(engine.device)
    dtype = str(engine.dtype).removeprefix("torch.")
    report = Report(device, dtype, tolerance, threshold, len(references) + len(turns), _gate_depths(references))
    report.details = platform.details()
    return Suite(config, facts, shape, record_bytes, references, turns, states), report


def _cases(model: Model, tokenizer: Tokenizer | None, demo: bool, settings: Settings, threshold: float) -> list[Case]:
    shape, random = model.shape, Random(settings.seed)
    room = shape.max_positions - settings.max_tokens
    if room < SHORT:
        raise ConfigError(
            f"max_tokens ({settings.max_tokens}) leaves too few of the model's {shape.max_positions} positions "
            f"for prompts of {SHORT} tokens"
        )
    draw = draw_sums(tokenizer) if demo and tokenizer else draw_noise(shape.vocab_size)
    has_exit_rule = model.build(WeightMap(on_meta, torch.float32)).exit_rule != ExitRule.NONE
    params = varied_params(random, settings.max_tokens, threshold if has_exit_rule else None, shape)
    if shape.prefix_lm:
        params = (replace(each, prompt_logprobs=None) for each in params)
    cases = [
        Case(f"built-in prompt {number}", tokens, next(params), built_in=True)
        for number, tokens in enumerate(built_in_prompts(draw, random, room), 1)
    ]
    if LONG[-1] <= shape.sliding.window <= room - MIN_SPAN // 2:  # too long for the arms with a small pool
        tokens = random.choices(range(shape.vocab_size), k=shape.sliding.window + MIN_SPAN // 2)
        cases.append(Case("a prompt past the sliding window", tokens, next(params), built_in=False))
    for name, prompt in settings.prompts.items():
        if isinstance(prompt, str):
            if tokenizer is None:
                raise InvalidRequestError(f"{name}: the checkpoint has no tokenizer.json. Use token ids")
            prompt = tokenizer.encode(prompt)
        cases.append(Case(name, list(prompt), next(params), built_in=False))
    return cases


def _tolerance(engine: Engine) -> float:
    if engine.device.type != "cpu":
        return 0.0
    if engine.dtype != torch.float32:
        raise ConfigError("on a CPU, results can be compared only in float32: leave dtype at auto")
    return CPU_TOLERANCE


def _references(engine: Engine, cases: Sequence[Case], tolerance: float) -> dict[Case, Reference]:
    for case in cases:
        try:
            engine.check_request(case.prompt, case.params)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{case.name}: {error}") from error
    found = {case: run_alone(engine, case, tolerance) for case in cases}
    for case, alone in found.items():
        for sample in alone.output.outputs:
            if sample.finish_reason == "error":  # every arm would fail in the same way, and so seem to match
                raise CheckpointError(f"{case.name}: {sample.stop_reason}")
    variants = [*stopping_cases([(case, alone.output) for case, alone in found.items()]), reading_case(cases[1], None)]
    variants.append(repeating_case(cases[0]))
    for case, rule in zip(cases, engine.info.exit_rules[-4:], strict=False):  # the other cases cover the gate
        outputs = run_alone(engine, reading_case(case, rule), 0).output.outputs[0].loop_outputs or ()
        signals = [each.exit_signal for loops in outputs for each in loops if each.exit_signal is not None]
        variants.append(reading_case(case, rule, signals))
    with suppress(InvalidRequestError):  # the checkpoint has no tokenizer that llguidance can use
        for case in constrained_cases(cases):
            engine.check_request(case.prompt, case.params)
            variants.append(case)
    scored = {variant: found[case] for case in cases[:2] for variant in scoring_cases(case, found[case].output)}
    return found | scored | {case: run_alone(engine, case, tolerance) for case in variants}


def _turns(engine: Engine, firsts: Sequence[Case], tolerance: float) -> dict[Case, Reference]:
    """Runs four turns for each episode: the first, the second, a third, and the second resumed with no new input."""
    found = {}
    for first in firsts:
        found[first] = run_alone(engine, first, tolerance)
        second = next_turn(first, found[first].output, REPLY_TOKENS)
        found[second] = run_alone(engine, second, tolerance)
        for case in (next_turn(second, found[second].output, given) for given in (REPLY_TOKENS, 0)):
            found[case] = run_alone(engine, case, tolerance)
    return found


def _gate_depths(references: dict[Case, Reference]) -> Counter[int]:
    return Counter(
        depth
        for case, alone in references.items()
        if case.is_gated(0)
        for sample in alone.output.outputs
        for depth in sample.exit_depths[1:]
    )
