"""What `eval --tasks` runs. lm-eval is imported only once the flags have passed their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopserve.batch.job import Job
from loopserve.batch.messages import flag_name
from loopserve.errors import InputError
from loopserve.evaluation.plot import check_plot
from loopserve.evaluation.samples import digest
from loopserve.evaluation.settings import Setting
from loopserve.evaluation.workloads import Workload
from loopserve.sampling_params import SamplingParams
from loopserve.settings.checks import Checker

if TYPE_CHECKING:
    from loopserve.evaluation.tasks import LoadedTask
    from loopserve.llm import LLM

CONTENTS = "the tasks or their data have"  # a refusal adds "changed"
# Scoring either follows these settings or is not affected by them.
_SUIT_SCORING = ("min_loops", "exit_delay", "max_tokens", "stop", "seed")


@dataclass
class TaskSource:
    job: Job
    sampling: Mapping[str, Any]
    """The sampling flags that were typed."""
    names: Sequence[str]
    include_paths: Sequence[Path]
    num_fewshot: int | None
    limit: int | None
    metric: str | None
    _loaded: "list[LoadedTask]" = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names = [name.strip() for text in self.names for name in text.split(",") if name.strip()]
        if not self.names:
            raise InputError("--tasks names no task")
        if self.num_fewshot is not None:
            Checker(InputError).integer("--num-fewshot", self.num_fewshot, 0)
        if find_spec("lm_eval") is None:
            raise InputError("--tasks needs lm-eval, which is in the extra `eval`: pip install -e '.[eval]'")

    def identity(self) -> dict[str, Any]:
        """Call `load` first. A sampling flag replaces a task's setting even at its default value."""
        contents = digest([sorted(self.sampling), *(task.contents(self.limit) for task in self._loaded)])
        return {"--tasks": self.names, "--num-fewshot": self.num_fewshot, "--metric": self.metric, CONTENTS: contents}

    def load(self, plot: Path | None) -> None:
        """Fetches the data, so that a wrong name does not wait for the model."""
        from loopserve.evaluation.tasks import load_tasks

        self._loaded = load_tasks(self.names, self.include_paths, self.num_fewshot, self.metric)
        if not any(task.generates for task in self._loaded):
            neutral = SamplingParams(temperature=0)
            for name, value in self.sampling.items():
                if name not in _SUIT_SCORING and value != getattr(neutral, name):
                    raise InputError(f"{flag_name(name)} does not apply to tasks that only score given answers")
        if plot is not None:
            check_plot(plot, len(self._loaded))

    @property
    def draws_at_random(self) -> bool:
        return any(task.draws_at_random for task in self._loaded)

    def workloads(self, llm: "LLM", deepest: Setting) -> Sequence[Workload]:
        from loopserve.evaluation.tasks import TaskWorkload

        options = self.sampling, self.limit, self.job.chat, self.job.system, self.metric
        workloads = [TaskWorkload(task, llm, *options) for task in self._loaded]
        for workload in workloads:
            workload.check(deepest)
        return workloads
