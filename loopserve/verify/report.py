"""What a verification found."""

from collections import Counter
from dataclasses import dataclass, field

from loopserve.verify.compare import Differences
from loopserve.verify.load import Work


@dataclass(frozen=True)
class ArmResult:
    name: str
    requests: int
    most_running: int
    differences: Differences
    work: Work
    faults: list[str]
    """Leaks, eager ticks, unequal states, and signs that the arm did not do what it names."""

    @property
    def passed(self) -> bool:
        return not self.differences.total and not self.faults


@dataclass
class Report:
    device: str
    dtype: str
    tolerance: float
    """0 on a GPU, where the kernels are batch-invariant."""
    exit_threshold: float
    cases: int
    depths: Counter[int]
    """How many of the reference's tokens exited at each depth, under the gate without a delay."""
    details: dict[str, str | int] = field(default_factory=dict)
    """The card's sizes, its kernels and the libraries' versions."""
    arms: list[ArmResult] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Arms that do not apply to this model or device, each with the reason."""

    @property
    def passed(self) -> bool:
        return bool(self.arms) and all(arm.passed for arm in self.arms)
