"""The cost model of drafts: what a token takes under each way of drafting, and how many rows a tick should have.

Times are in bytes that the device could read in that time.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopserve.planning.shapes import ExpertShape

Floats: TypeAlias = NDArray[np.float64]

BLOCKS = np.array([1, 2, 3, 4, 6])
MARGIN = 1.03  # drafting must be predicted to be this much faster than plain decoding


class ExpertCosts(NamedTuple):
    """As in `Costs`, for the weights of all experts. A tick reads those that its rows choose."""

    shape: ExpertShape
    loop: float
    head: float
    row: float

    def tick(self, rows: Floats, head_share: float | Floats) -> Floats:
        share = np.hypot(self.shape.share_read(rows), rows * self.shape.share * self.row)
        return (self.loop + self.head * head_share) * share


class Costs(NamedTuple):
    launches: float
    """The part of a tick that is the same for any model of its depth."""
    loop: float
    """Reading the weights of one loop, other than those of experts."""
    head: float
    """Reading those of the head, with any prelude and coda."""
    row: float
    """Multiplying one row, as a share of reading the weights. A GEMM takes a little more than the longer of the two."""
    position: float
    """Reading one record."""
    buckets: tuple[int, ...]
    """The numbers of rows that ticks are rounded up to."""
    experts: ExpertCosts | None = None

    def tick(self, rows: Floats, head_share: float | Floats = 1.0) -> Floats:
        """Without attention. `head_share` is the share of the ticks that run the head."""
        time = self.launches + (self.loop + self.head * head_share) * np.hypot(1, rows * self.row)
        return time if self.experts is None else time + self.experts.tick(rows, head_share)

    def reads(self, context: Floats) -> Floats:
        """Of one more read of each of these contexts. If they are few and short, launches hide much of it."""
        kv = context * self.position
        cost: Floats = kv * kv.sum() / np.hypot(kv.sum(), self.launches / 2)
        return cost


class Samples(NamedTuple):
    """What is expected of the samples that decode. Each array is indexed by sample, and then by any draft loop."""

    context: Floats
    loops: Floats
    max_loops: Floats
    wrong: Floats
    """The share of the predictions after that loop that change later."""
    delay: Floats
    """The mean number of further loops until a prediction has settled."""


class PerToken(NamedTuple):
    ticks: Floats
    reads: Floats
    """Of the sample's context."""
    rows: Floats


class Choice(NamedTuple):
    """By sample. A `draft_loop` of 0 is plain decoding."""

    draft_loop: NDArray[np.int64]
    block: NDArray[np.int64]
    per_token: PerToken


def per_token(samples: Samples, draft_loops: NDArray[np.int64], width: int) -> PerToken:
    """Indexed [sample, way]. The ways are each draft loop with each block, after plain decoding.

    A sample drafts one position at a time, without a pause, while its full blocks take the deeper loops. Once a
    block shows a wrong draft, all that came after that is lost, and drafting starts again from there.
    """
    first, block = draft_loops.repeat(len(BLOCKS)), np.tile(BLOCKS, len(draft_loops))
    wrong, delay = (each.repeat(len(BLOCKS), 1) for each in (samples.wrong.clip(1e-3), samples.delay))
    loops, max_loops = samples.loops[:, None], samples.max_loops[:, None]
    blocks = wrong / (1 - (1 - wrong) ** block)
    drafting = blocks * block * first + delay
    deeper = np.maximum(loops - first + (max_loops - loops) * (1 - 1 / block), 0)  # a block waits for its last exit
    lost = delay * delay / wrong / (2 * first)  # rows of later blocks that ran before the wrong draft was found
    ticks = np.where(first < max_loops, np.maximum(drafting, (loops + (block - 1) * first) / width), np.inf)
    reads = drafting + blocks * deeper + lost / block
    rows = drafting + deeper + lost + delay * (blocks * block - 1) / wrong
    return PerToken(*(np.concatenate([loops, each], 1) for each in (ticks, reads, rows)))


def choose_drafts(
    costs: Costs, samples: Samples, draft_loops: NDArray[np.int64], width: int, sizes: Floats, plain_heads: float
) -> Choice:
    """The quickest way for each sample, at whichever of the tick's `sizes` is the quickest for all.

    A token pays for its reads, and for its share of each tick: by samples, or by rows if those are short.
    """
    ways, count = per_token(samples, draft_loops, width), len(samples.context)
    is_plain = np.arange(ways.ticks.shape[1]) == 0
    tick = costs.tick(sizes[:, None, None], np.where(is_plain, plain_heads, 1.0))
    time = tick * np.maximum(ways.ticks / count, ways.rows / sizes[:, None, None])
    time = (time + ways.reads * costs.reads(samples.context)[:, None]) * np.where(is_plain, 1, MARGIN)
    way = time[time.min(2).sum(1).argmin()].argmin(1)
    draft_loop = np.append(0, draft_loops.repeat(len(BLOCKS)))[way]
    block = np.append(1, np.tile(BLOCKS, len(draft_loops)))[way]
    return Choice(draft_loop, block, PerToken(*(each[np.arange(count), way] for each in ways)))


def choose_copies(costs: Costs, context: Floats, right: Floats, rows: int) -> NDArray[np.int64]:
    """How many copied tokens in a row pay, if each is `right` that often, in a tick of about this many rows.

    One that is right saves a read of the context and its share of a tick. One that is wrong costs its row.
    """
    one, full, fuller = costs.tick(np.array([1.0, rows, rows + 16]))
    saved, lost = costs.reads(context) + one / len(context), (fuller - full) / 16
    copies: Floats = np.log(lost / (saved + lost)) / np.log(right.clip(1e-3, 0.999))
    return copies.astype(np.int64)


def choose_rows(costs: Costs, sizes: Floats, needed: Floats, optional: Floats, worth: float, read: float) -> int:
    """The size that would have done most work for its time in recent ticks, which wanted these rows.

    An optional row does `worth` of the work of a needed one, which brings a `read` of KV with it.
    """
    given = np.minimum(sizes[:, None], needed)
    work = (given + worth * np.minimum(sizes[:, None] - given, optional)).mean(1)
    return int(sizes[(work / (costs.tick(sizes) + given.mean(1) * read)).argmax()])
