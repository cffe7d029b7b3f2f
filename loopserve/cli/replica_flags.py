"""The flags that put replicas where the engine would be."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from loopserve.checks import Checker
from loopserve.cli.errors import InputError
from loopserve.cli.flag_groups import FlagGroup, flag
from loopserve.cli.options import EngineFlags

if TYPE_CHECKING:
    from loopserve.llm import LLM


@dataclass(frozen=True, kw_only=True)
class ReplicaFlags(FlagGroup):
    target = object

    replicas: int | None = flag("Spread the prompts over N copies of the model. Needs loopserve[ray].", metavar="N")
    ray_address: str | None = flag(
        "The Ray cluster for the replicas: HOST:PORT or auto. Default: a local Ray is started.", metavar="ADDRESS"
    )

    def __post_init__(self) -> None:
        if self.replicas is not None:
            Checker(InputError).integer("--replicas", self.replicas, 1)
        elif self.ray_address is not None:
            raise InputError("--ray-address needs --replicas")

    def load(self, engine: EngineFlags) -> "LLM":
        if self.replicas is None:
            return engine.load()
        from loopserve.replicas.llm import ReplicatedLLM

        return ReplicatedLLM(**self.given(), **engine.arguments())
