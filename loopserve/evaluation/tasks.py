"""lm-eval's tasks as workloads of a sweep. lm-eval builds the prompts and computes the metrics."""

import difflib
import json
import math
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from loopserve.batch.job import Job
from loopserve.batch.messages import flag_name
from loopserve.errors import ConfigError, LoopserveError
from loopserve.evaluation.identity import CONTENTS
from loopserve.evaluation.intervals import Interval, normal_interval, wilson_interval
from loopserve.evaluation.lm_eval_model import LoopserveLM
from loopserve.evaluation.samples import Query, Run, Sample, digest
from loopserve.evaluation.settings import SWEPT, Setting
from loopserve.evaluation.workloads import Grade, Record, Workload
from loopserve.llm import LLM
from loopserve.sampling_params import SamplingParams

_ACCURACIES = ("acc", "exact_match", "acc_norm", "em", "acc_mutual_info", "math_verify")
_PLACES = ("dataset_kwargs", "metadata")
_SEED, _OTHER_SEED = 0, 1234  # lm-eval's defaults, so that the few-shot examples are those of its own command
# Scoring either follows these settings or is not affected by them.
_SUIT_SCORING = ("min_loops", "exit_delay", "max_tokens", "stop", "seed")

Parts = Mapping[str, Any]
"""What `TaskManager.load` gives."""


class _Checked(LoopserveError):
    """Stops lm-eval once `TaskWorkload.check` has seen its requests."""


@dataclass
class TaskSource:
    """What `eval --tasks` runs. Making one fetches the data, so that a wrong name does not wait for the model."""

    job: Job
    sampling: Mapping[str, Any]
    """The sampling flags that were typed. They replace a task's settings, even at their default values."""
    names: Sequence[str]
    """Each may be a pattern such as `arc_*`, or the path of a task's file."""
    include_paths: Sequence[Path]
    num_fewshot: int | None
    limit: int | None
    metric: str | None

    def __post_init__(self) -> None:
        self.loaded: dict[str, Parts] = {}
        """Each task, or group that has a score of its own."""
        for path in self.include_paths:
            if not path.is_dir():
                raise ConfigError(f"--include-path {path} is not a folder")
        with _task_errors("reading --include-path"):
            manager = TaskManager(include_path=[str(path) for path in self.include_paths])
        for name in [match for pattern in self.names for match in _matches(manager, pattern)]:
            self._load(manager, name)
        tasks = [task for parts in self.loaded.values() for task in parts["tasks"].values()]
        self.draws_at_random = any(normalize_gen_kwargs(_generation_kwargs(task))["do_sample"] for task in tasks)
        if not any(task.OUTPUT_TYPE == "generate_until" for task in tasks):
            neutral = SamplingParams(temperature=0)
            for name, value in self.sampling.items():
                if name not in _SUIT_SCORING and value != getattr(neutral, name):
                    raise ConfigError(f"{flag_name(name)} does not apply to tasks that only score given answers")

    def identity(self) -> dict[str, Any]:
        contents = digest([sorted(self.sampling), *(_contents(parts, self.limit) for parts in self.loaded.values())])
        return {"--tasks": self.names, "--num-fewshot": self.num_fewshot, "--metric": self.metric, CONTENTS: contents}

    def workloads(self, llm: LLM, deepest: Setting) -> Sequence[Workload]:
        workloads = [TaskWorkload(name, self, llm, self.limit) for name in self.loaded]
        for workload in workloads:
            workload.check(deepest)
        return workloads

    def _load(self, manager: TaskManager, name: str) -> None:
        _seed()
        with _task_errors(f"loading {name}"):
            parts = manager.load([name])
            if name in parts["groups"] and parts["groups"][name].aggregate_metric_list:
                self.loaded[name] = parts
            else:
                self.loaded |= {member: manager.load([task]) for member, task in parts["tasks"].items()}
        for member, task in parts["tasks"].items():
            self._configure(member, task)

    def _configure(self, name: str, task: Any) -> None:
        """Sets the number of examples, and refuses a task that cannot follow the flags."""
        if getattr(task, "UNSAFE_CODE", False):
            raise ConfigError(f"{name} runs code that the model writes. Run it in a sandbox with `simple_evaluate`")
        filters = [each["name"] for each in task.get_config("filter_list") or ()] or ["none"]
        if self.metric is not None and not set(self.metric.split(",", 1)) <= {*task.aggregation(), *filters}:
            raise ConfigError(
                f"{name} has no metric {self.metric!r}. Its metrics are {', '.join(task.aggregation())}, "
                f"and its filters {', '.join(filters)}"
            )
        if swept := [setting for setting in SWEPT if setting in _generation_kwargs(task)]:
            raise ConfigError(f"the sweep sets the loops, so {name} cannot have {swept[0]} in its generation_kwargs")
        default, wanted = task.get_config("num_fewshot"), self.num_fewshot
        if default == 0 and wanted:
            raise ConfigError(f"{name} sets num_fewshot to 0 itself, so it cannot take --num-fewshot {wanted}")
        task.set_config(key="num_fewshot", value=(default or 0) if wanted is None else wanted)


@dataclass(frozen=True)
class TaskWorkload:
    task: str
    source: TaskSource
    llm: LLM
    limit: int | None

    def describe(self) -> str:
        return self.task

    def check(self, setting: Setting) -> None:
        """Checks the first document's requests, so that a broken task fails before any result is replaced."""

        def stop(queries: Sequence[Query]) -> list[list[Sample]]:
            for query in queries:
                self.llm.engine.check_request(query.prompt, query.params)
            raise _Checked

        with suppress(_Checked):
            replace(self, limit=1).grade(setting, stop)

    def grade(self, setting: Setting, run: Run) -> Grade:
        job, sampling, parts = self.source.job, self.source.sampling, self.source.loaded[self.task]
        params = setting.apply(SamplingParams(**sampling))
        loops = {name: getattr(params, name) for name in SWEPT}
        model = LoopserveLM(self.llm, run=run, **{**sampling, **loops})
        _seed()
        for task in parts["tasks"].values():
            task.set_fewshot_seed(_OTHER_SEED)
        with _task_errors(f"running {self.task}"):
            results = evaluate(
                model,
                task_dict=parts,
                limit=self.limit,
                bootstrap_iters=0,
                system_instruction=job.system,
                apply_chat_template=job.chat,
                fewshot_as_multiturn=job.chat,
            )
        metrics = {
            key: float(value)
            for key, value in results["results"][self.task].items()
            if "," in key and "_stderr," not in key and isinstance(value, int | float | np.number)
        }
        key = self._choose(list(metrics))
        name, _, filter_name = key.partition(",")
        records = [
            _record(task, parts["tasks"][task].OUTPUT_TYPE, sample, name)
            for task, samples in results["samples"].items()
            for sample in samples
            if sample["filter"] == filter_name and name in sample
        ]
        value, scores = metrics[key], [record["score"] for record in records]
        is_accuracy = name in _ACCURACIES or (name.endswith("_acc") and 0 <= value <= 1)
        label = name if filter_name == "none" else key
        accuracy, interval = value if is_accuracy else None, _interval(value, scores)
        rises = results.get("higher_is_better", {}).get(self.task, {}).get(name) is not False
        return Grade(label, value, interval, accuracy, records, {"metrics": metrics}, model.truncated_contexts, rises)

    def _choose(self, keys: Sequence[str]) -> str:
        """The key of the metric to show. lm-eval's keys are `metric,filter`."""
        metric = self.source.metric
        for wanted in _ACCURACIES if metric is None else [metric]:
            if key := next((key for key in keys if wanted in (key, *key.split(",", 1))), None):
                return key
        if metric is not None or not keys:
            raise ConfigError(f"{self.task} has no metric {metric or 'that is a number'}. It has: {'  '.join(keys)}")
        return keys[0]


def _seed() -> None:
    random.seed(_SEED)
    np.random.seed(_OTHER_SEED)


def _generation_kwargs(task: Any) -> dict[str, Any]:
    return task.get_config("generation_kwargs") or {}


def _contents(parts: Parts, limit: int | None) -> str:
    """The tasks' settings and documents as text, without the places that they were read from."""
    contents = []
    for task in parts["tasks"].values():
        config = {name: value for name, value in task.dump_config().items() if name not in _PLACES}
        contents.append([config, list(islice(task.eval_docs, limit))])
    return json.dumps(contents, default=lambda value: getattr(value, "__qualname__", type(value).__name__))


def _matches(manager: TaskManager, pattern: str) -> list[str]:
    if pattern.endswith((".yaml", ".yml")) and Path(pattern).is_file():
        return [pattern]
    matches: list[str] = manager.match_tasks([pattern])
    if not matches:
        near = difflib.get_close_matches(pattern[:80], manager.all_tasks)
        hint = f"Did you mean {', '.join(near)}?" if near else "For a task of your own, give --include-path."
        raise ConfigError(f"lm-eval has no task named {pattern!r}. {hint}")
    return matches


@contextmanager
def _task_errors(doing: str) -> Iterator[None]:
    """Turns any error of a task's code or data into a `LoopserveError`, and sends what it prints to standard error."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except LoopserveError:
        raise
    except Exception as error:
        raise LoopserveError(f"lm-eval failed while {doing}: {type(error).__name__}: {error}") from error


def _record(task: str, kind: str, sample: Mapping[str, Any], metric: str) -> Record:
    responses, score = sample["filtered_resps"], sample[metric]
    record = {
        "subtask": task,
        "prompt_index": sample["doc_id"],
        "prompt": sample["arguments"][0][0],
        "answer": sample["target"],
        "responses": sample["resps"],
        "score": score,
    }
    if kind != "loglikelihood_rolling":
        if kind == "generate_until":
            extracted = responses[0] if len(responses) == 1 else responses
        elif kind == "multiple_choice":
            lengths = [max(len(arguments[1].removeprefix(" ")), 1) for arguments in sample["arguments"]]
            scale = lengths if metric == "acc_norm" else 1
            extracted = np.argmax(np.array([logprob for logprob, _ in responses]) / scale)
        else:
            extracted = [is_greedy for _, is_greedy in responses]
        record |= {"extracted": extracted, "correct": bool(score) if _is_binary(score) else None}
    plain: Record = json.loads(json.dumps(record, default=_plain))
    return plain


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else handle_non_serializable(value)


def _is_binary(score: object) -> bool:
    return isinstance(score, int | float | np.number | np.bool_) and score in (0, 1)


def _interval(value: float, scores: Sequence[Any]) -> Interval | None:
    """None unless the metric is the mean of its documents' scores."""
    if not scores or not all(isinstance(score, int | float) for score in scores):
        return None
    if not math.isclose(sum(scores) / len(scores), value, abs_tol=1e-9):
        return None
    return (wilson_interval if all(map(_is_binary, scores)) else normal_interval)(scores, [1] * len(scores))
