"""loopserve in TRL's GRPO: the engine draws the rollouts, and a looped model is scored at their depths."""

from importlib.metadata import version
from importlib.util import find_spec

from loopserve.system.extras import missing_extra

if find_spec("trl") is None:
    raise ModuleNotFoundError(missing_extra(f"{__name__} needs TRL", "train"))
else:
    from packaging.version import Version

    for _library, _oldest in (("trl", "1.20"), ("transformers", "5.17")):  # the trainer overrides their private methods
        if Version(version(_library)) < Version(_oldest):
            raise ImportError(missing_extra(f"{__name__} needs {_library} {_oldest} or later", "train"))

from loopserve.training.trl.rollout import LoopserveRollout
from loopserve.training.trl.trainer import LoopedGRPOTrainer

__all__ = ["LoopedGRPOTrainer", "LoopserveRollout"]
