"""The scheduler's vocabulary."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopserve.outputs import SampleData
from loopserve.params import SamplingParams

Ints: TypeAlias = NDArray[np.int32]

NO_RECORDS: Ints = np.empty(0, np.int32)


@dataclass(eq=False, kw_only=True)
class SequenceGroup:
    """What the samples of a request share, with every default resolved. Its loop counts include the prelude."""

    prompt: Ints
    params: SamplingParams
    max_tokens: int
    max_loops: int
    prelude: int = 0
    """1 if the model has a prelude and a coda."""
    threshold: float
    stop_tokens: frozenset[int]
    trace: Ints
    """The loops to run at each position after the prompt."""
    cache_salt: str | None = None
    retained: bool = False
    """Set once a sample is admitted, until a suspend drops all KV. Graphs are not captured while such a job lives."""


@dataclass(eq=False)
class Sequence:
    """One sample. Its tokens and exits are all that is needed to rebuild it."""

    group: SequenceGroup
    noise_key: int
    data: SampleData = field(default_factory=SampleData)
    wants_scores: bool = False
    cached_tokens: int | None = None
    """The prefix hit at its first admission."""

    @property
    def generated(self) -> int:
        return len(self.data.token_ids)

    @property
    def scores_prompt(self) -> bool:
        """Scores need every position's state, so such a prompt takes nothing from the prefix cache."""
        return self.wants_scores and not self.generated

    def loops_by_position(self) -> Ints:
        """The loops behind each position whose token and exit are known. The last token has no KV yet."""
        prompt = np.full(len(self.group.prompt), self.group.max_loops, np.int32)
        return np.concatenate([prompt, np.array(self.data.exit_depths[1:], np.int32) + self.group.prelude])

    def tokens_by_position(self) -> Ints:
        return np.concatenate([self.group.prompt, np.array(self.data.token_ids, np.int32)])
