"""One rank's share of the tick.

Rank 0 opens a tick and embeds its rows. The state then goes through the layers of every stage, and returns to rank 0,
which closes the tick: gate, exits, head and sampler. The other ranks decide nothing. They open the same rows from the
same commands and a copy of rank 0's slots, so no rank can disagree about an exit.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from loopserve.models.decoder import Decoder
from loopserve.models.placer import Allocate
from loopserve.ops import Ops
from loopserve.ops.state import Batch
from loopserve.ops.weights import Junction
from loopserve.parallel.links import Link, Links
from loopserve.runtime.mailbox import Mailbox
from loopserve.runtime.runner import close_tick, open_tick
from loopserve.runtime.workspace import Workspace


class Parcel:
    """Some of the workspace's words and the residual stream of a bucket's rows, as one tensor."""

    def __init__(self, allocate: Allocate, state: Sequence[Tensor], batch: Batch) -> None:
        self._state, self._sizes = state, [view.numel() for view in state]
        self._head = -(-sum(self._sizes) // 4) * 4
        self._words = allocate((self._head + batch.residual.numel(),), torch.int32)

    def words(self, batch: Batch) -> Tensor:
        return self._words[: self._head + batch.bucket.rows * batch.residual.shape[1]]

    def pack(self, batch: Batch) -> None:
        for packed, view in self._pairs(batch):
            packed.copy_(view)

    def send(self, link: Link, batch: Batch) -> None:
        link.broadcast(self.words(batch))

    def receive(self, link: Link, batch: Batch) -> None:
        link.broadcast(self.words(batch))
        for packed, view in self._pairs(batch):
            view.copy_(packed)

    def _pairs(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        words = self.words(batch)
        parts = *words[: sum(self._sizes)].split(self._sizes), words[self._head :]
        views = *self._state, batch.residual[: batch.bucket.rows].view(torch.int32)
        return [(part.view(view.shape), view) for part, view in zip(parts, views, strict=True)]


class RowQueue:
    """The rows of the ticks that are away, since rank 0 opens others meanwhile.

    They stay on rank 0. A link that is aborted leaves junk in its buffer, which must never be used as an index.
    """

    def __init__(self, allocate: Allocate, state: Sequence[Tensor], length: int) -> None:
        self._queues = [(view, allocate((length, *view.shape), view.dtype)) for view in state]
        self._length, self._back, self._front = length, allocate((1,), torch.int64), allocate((1,), torch.int64)

    def push(self) -> None:
        for view, queue in self._queues:
            queue.index_copy_(0, self._back, view[None])
        self._back.add_(1).remainder_(self._length)

    def pop(self) -> None:
        for view, queue in self._queues:
            torch.index_select(queue, 0, self._front, out=view[None])
        self._front.add_(1).remainder_(self._length)


class SummingOps:
    """`Ops` whose branches are summed over the ranks of a stage.

    The terms are gathered and added in rank order, because an all-reduce picks its order by the size of the batch.
    """

    def __init__(self, ops: Ops, allocate: Allocate, peers: Link, lanes: int, batch: Batch) -> None:
        self._ops, self._peers, self._lanes = ops, peers, lanes
        self._own = allocate(tuple(batch.residual.shape), torch.float32)
        self._terms = allocate((lanes * batch.residual.numel(),), torch.float32)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def project_branch(self, batch: Batch, x: Tensor, weight: Tensor, following: Tensor | None = None) -> None:
        own = self._own[: batch.bucket.rows]
        terms = self._terms[: self._lanes * own.numel()]
        self._ops.project_branch(batch, x, weight, following)
        self._ops.fold_branch(batch, own)
        self._peers.gather(terms, own.view(-1))
        self._ops.join_branch(batch, terms.view(self._lanes, *own.shape))


class Stage:
    """Each public method is what one graph holds."""

    def __init__(
        self, allocate: Allocate, ops: Ops, model: Decoder, workspace: Workspace, batch: Batch, links: Links
    ) -> None:
        self._model, self._links, self._ops = model, links, ops
        if links.peers is not None:
            self._ops = cast(Ops, SummingOps(ops, allocate, links.peers, model.shard.ways, batch))
        self._outward = self._onward = Parcel(allocate, workspace.slot_state(), batch)
        self._homeward = Parcel(allocate, (), batch)
        self._away = RowQueue(allocate, workspace.row_state(), model.shard.stages)
        if model.shard.stage + 1 == model.shard.stages:
            self._onward = self._homeward

    def loop(self, mailbox: Mailbox, batch: Batch) -> None:
        ops, model, links = self._ops, self._model, self._links
        leads = model.shard.leads
        if not leads:
            self._outward.receive(cast(Link, links.previous or links.peers), batch)
        open_tick(ops, mailbox, batch)
        plans = model.stack.plan(ops, batch)
        if leads:
            model.enter(ops, batch)
            if links.peers is not None:
                self._outward.pack(batch)
                self._outward.send(links.peers, batch)
        else:
            self._norm(batch, model.stack.first_norm, closing=False)
        model.stack.run(ops, batch, plans)
        if batch.copies_kv:  # it is not known yet who leaves, so every row fills its deeper records
            batch.rows.last.copy_(batch.rows.position >= 0)
            ops.copy_skipped(batch)
        if links.following is not None:
            self._onward.pack(batch)
            if not leads:
                self.hand_on(batch)
        if leads and links.previous is not None:
            self._away.push()

    def hand_on(self, batch: Batch) -> None:
        self._onward.send(cast(Link, self._links.following), batch)

    def close(self, mailbox: Mailbox, batch: Batch) -> None:
        """On rank 0."""
        if self._links.previous is not None:
            self._homeward.receive(self._links.previous, batch)
            self._away.pop()
        self._norm(batch, self._model.closing_norm, closing=True)
        self._model.judge(self._ops, batch)
        close_tick(self._ops, self._model, mailbox, replace(batch, copies_kv=False))

    def _norm(self, batch: Batch, norm: Tensor | None, closing: bool) -> None:
        """Norm `residual` as the end of a block would, by joining an empty branch to it."""
        self._ops.join_branch(batch, batch.branch[:0])
        self._ops.add_norm(batch, Junction(), norm, self._model.eps, closing)
