"""What one tick is to do."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loopserve.scheduler.prefill import PrefillRows
from loopserve.scheduler.running import RunningSequence
from loopserve.scheduler.sequence import Ints


@dataclass(eq=False)
class Plan:
    admitted: list[RunningSequence]
    decode_slots: Ints
    """The slot of each live row: those that decode, `width` times over."""
    new_records: Ints
    """[live row, grant width]: the records that each may take."""
    owed: NDArray[np.bool_]
    """By live row: whether its grant is still to be settled, which it is not once its tenancy has ended."""
    prefill: PrefillRows
    by_slot: list[RunningSequence | None]
    """By slot, as of this tick. One that leaves is struck out, so that its outputs do not live on in a queued tick."""
    width: int = 1
    """The positions that each slot may run. The device drops those of a wider wave."""
    overlaps: int = 0
    """How many of the ticks just before it share no slot state with it, and so need not have ended when it starts."""

    @property
    def rows(self) -> int:
        return len(self.decode_slots) + len(self.prefill.slot)

    @property
    def decode_seqs(self) -> int:
        return len(self.decode_slots) // self.width

    def running(self, row: int) -> RunningSequence | None:
        """None if it has ended."""
        decoding = len(self.decode_slots)
        running = self.by_slot[int(self.decode_slots[row] if row < decoding else self.prefill.slot[row - decoding])]
        return None if running is None or running.ended else running
