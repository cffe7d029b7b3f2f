"""A sequence's stay in a slot."""

from dataclasses import dataclass

from loopserve.scheduler.prefix_cache import Node
from loopserve.scheduler.sequence import Ints, Sequence


@dataclass(eq=False)
class RunningSequence:
    """Results are routed by this object, so a late one never reaches the slot's next owner."""

    sequence: Sequence
    slot: int
    prefix: Node
    """The prompt records that it shares."""
    private: Ints
    """The other records that it took at admission."""
    page_table: Ints
    """[position, loop] -> record, for the positions that were known at admission."""
    tokens: Ints
    loops: Ints
    started: int
    """Positions below this are computed, or on their way."""
    ended: bool = False
