"""What one tick is to do."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loopserve.scheduling.script import ScriptRows
from loopserve.scheduling.sequence import Ints
from loopserve.scheduling.tenancy import Tenancy


@dataclass(eq=False)
class Plan:
    admitted: list[Tenancy]
    live: Ints
    """The slot of each live row: those that decode, `width` times over."""
    grants: Ints
    """[live row, grant width]: the records that each may take."""
    owed: NDArray[np.bool_]
    """By live row: whether its grant is still to be settled, which it is not once its tenancy has ended."""
    script: ScriptRows
    tenants: list[Tenancy | None]
    """By slot, as of this tick. One that leaves is struck out, so that its outputs do not live on in a queued tick."""
    width: int = 1
    """The positions that each slot may run. The device drops those of a wider wave."""
    overlaps: int = 0
    """How many of the ticks just before it share no slot state with it, and so need not have ended when it starts."""

    @property
    def rows(self) -> int:
        return len(self.live) + len(self.script.slot)

    @property
    def fronts(self) -> int:
        return len(self.live) // self.width

    def tenancy(self, row: int) -> Tenancy | None:
        """None if it has ended."""
        live = len(self.live)
        tenancy = self.tenants[int(self.live[row] if row < live else self.script.slot[row - live])]
        return None if tenancy is None or tenancy.ended else tenancy
