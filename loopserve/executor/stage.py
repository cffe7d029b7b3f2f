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

from loopserve.executor.links import Link, Links
from loopserve.models.decoder import Decoder
from loopserve.models.placer import Allocate
from loopserve.ops import Ops
from loopserve.ops.state import DeviceState
from loopserve.ops.weights import Residual
from loopserve.worker.model_runner import close_tick, open_tick
from loopserve.worker.pinned import PinnedBuffers
from loopserve.worker.workspace import Workspace


class Parcel:
    """Some of the workspace's words and the residual stream of a bucket's rows, as one tensor."""

    def __init__(self, allocate: Allocate, views: Sequence[Tensor], state: DeviceState) -> None:
        self._state, self._sizes = views, [view.numel() for view in views]
        self._head = -(-sum(self._sizes) // 4) * 4
        self._words = allocate((self._head + state.residual.numel(),), torch.int32)

    def words(self, state: DeviceState) -> Tensor:
        return self._words[: self._head + state.bucket.rows * state.residual.shape[1]]

    def pack(self, state: DeviceState) -> None:
        for packed, view in self._pairs(state):
            packed.copy_(view)

    def send(self, link: Link, state: DeviceState) -> None:
        link.broadcast(self.words(state))

    def receive(self, link: Link, state: DeviceState) -> None:
        link.broadcast(self.words(state))
        for packed, view in self._pairs(state):
            view.copy_(packed)

    def _pairs(self, state: DeviceState) -> list[tuple[Tensor, Tensor]]:
        words = self.words(state)
        parts = *words[: sum(self._sizes)].split(self._sizes), words[self._head :]
        views = *self._state, state.residual[: state.bucket.rows].view(torch.int32)
        return [(part.view(view.shape), view) for part, view in zip(parts, views, strict=True)]


class RowQueue:
    """The rows of the ticks that are away, since rank 0 opens others meanwhile.

    They stay on rank 0. A link that is aborted leaves junk in its buffer, which must never be used as an index.
    """

    def __init__(self, allocate: Allocate, views: Sequence[Tensor], length: int) -> None:
        self._queues = [(view, allocate((length, *view.shape), view.dtype)) for view in views]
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

    def __init__(self, ops: Ops, allocate: Allocate, peers: Link, lanes: int, state: DeviceState) -> None:
        self._ops, self._peers, self._lanes = ops, peers, lanes
        self._own = allocate(tuple(state.residual.shape), torch.float32)
        self._terms = allocate((lanes * state.residual.numel(),), torch.float32)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def project_branch(self, state: DeviceState, x: Tensor, weight: Tensor, following: Tensor | None = None) -> None:
        own = self._own[: state.bucket.rows]
        terms = self._terms[: self._lanes * own.numel()]
        self._ops.project_branch(state, x, weight, following)
        self._ops.export_branch(state, own)
        self._peers.gather(terms, own.view(-1))
        self._ops.import_branch(state, terms.view(self._lanes, *own.shape))


class Stage:
    """Each public method is what one graph holds."""

    def __init__(
        self, allocate: Allocate, ops: Ops, model: Decoder, workspace: Workspace, state: DeviceState, links: Links
    ) -> None:
        self._model, self._links, self._ops = model, links, ops
        if links.peers is not None:
            self._ops = cast(Ops, SummingOps(ops, allocate, links.peers, model.shard.ways, state))
        self._outward = self._onward = Parcel(allocate, workspace.slot_state(), state)
        self._homeward = Parcel(allocate, (), state)
        self._away = RowQueue(allocate, workspace.row_state(), model.shard.stages)
        if model.shard.stage + 1 == model.shard.stages:
            self._onward = self._homeward

    def loop(self, pinned: PinnedBuffers, state: DeviceState) -> None:
        ops, model, links = self._ops, self._model, self._links
        leads = model.shard.leads
        if not leads:
            self._outward.receive(cast(Link, links.previous or links.peers), state)
        open_tick(ops, pinned, state)
        plans = model.stack.plan(ops, state)
        if leads:
            model.enter(ops, state)
            if links.peers is not None:
                self._outward.pack(state)
                self._outward.send(links.peers, state)
        else:
            self._norm(state, model.stack.first_norm, closing=False)
        model.stack.run(ops, state, plans)
        if state.copies_kv:  # it is not known yet who leaves, so every row fills its deeper records
            state.rows.last.copy_(state.rows.position >= 0)
            ops.copy_skipped(state)
        if links.following is not None:
            self._onward.pack(state)
            if not leads:
                self.hand_on(state)
        if leads and links.previous is not None:
            self._away.push()

    def hand_on(self, state: DeviceState) -> None:
        self._onward.send(cast(Link, self._links.following), state)

    def close(self, pinned: PinnedBuffers, state: DeviceState) -> None:
        """On rank 0."""
        if self._links.previous is not None:
            self._homeward.receive(self._links.previous, state)
            self._away.pop()
        self._norm(state, self._model.closing_norm, closing=True)
        self._model.judge(self._ops, state)
        close_tick(self._ops, self._model, pinned, replace(state, copies_kv=False))

    def _norm(self, state: DeviceState, norm: Tensor | None, closing: bool) -> None:
        """Norm `residual` as the end of a block would, by joining an empty branch to it."""
        self._ops.import_branch(state, state.branch[:0])
        self._ops.add_norm(state, Residual(), norm, self._model.eps, closing)
