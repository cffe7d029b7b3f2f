"""What a tick exchanges with other ranks.

Rank 0 makes the input of each of the model's stages. The residual then goes through the layers on every rank and
returns to rank 0, which keeps the states and runs the gate, the head and the sampler. The other ranks decide nothing.
They prepare the same rows from the same commands and a copy of rank 0's slots, so no rank can disagree about an exit.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from loopserve.config import DEFAULT_BATCHED_TOKENS, EngineConfig
from loopserve.layers.weights import Allocate
from loopserve.ops import Ops
from loopserve.ops.state import DeviceState
from loopserve.planning.shapes import MOST_DRAFT_ROWS, Shard
from loopserve.worker.communicator import Communicator, Link, Links
from loopserve.worker.memory import BumpAllocator, TorchRegion, measure
from loopserve.worker.workspace import Workspace, report_header


def exchange_bytes(config: EngineConfig, hidden_size: int) -> int:
    """The most that the buffers of an `Exchange` take, apart from a few words for each slot and row."""
    decode_rows = max(config.max_num_seqs or 0, MOST_DRAFT_ROWS)
    rows = decode_rows + (config.max_num_batched_tokens or DEFAULT_BATCHED_TOKENS)
    return (config.tensor_parallel_size + 3) * rows * hidden_size * 4


class _Packet:
    """Some of the workspace's words and the residual of a bucket's rows, as one tensor to send."""

    def __init__(self, allocate: Allocate, views: Sequence[Tensor], state: DeviceState) -> None:
        self._views, self._sizes = views, [view.numel() for view in views]
        self._header = -(-sum(self._sizes) // 4) * 4
        self._words = allocate((self._header + state.residual.numel(),), torch.int32)

    def words(self, state: DeviceState) -> Tensor:
        return self._words[: self._header + state.bucket.rows * state.residual.shape[1]]

    def pack(self, state: DeviceState) -> None:
        for packed, view in self._pairs(state):
            packed.copy_(view)

    def receive(self, link: Link, state: DeviceState) -> None:
        link.broadcast(self.words(state))
        for packed, view in self._pairs(state):
            view.copy_(packed)

    def _pairs(self, state: DeviceState) -> list[tuple[Tensor, Tensor]]:
        words = self.words(state)
        parts = *words[: sum(self._sizes)].split(self._sizes), words[self._header :]
        views = *self._views, state.residual[: state.bucket.rows].view(torch.int32)
        return [(part.view(view.shape), view) for part, view in zip(parts, views, strict=True)]


class _RowQueue:
    """Keeps the rows of the ticks that other stages are working on, while rank 0 starts new ones.

    They could travel with the residual, but an aborted link leaves junk, which must never be used as an index.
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


class Exchange:
    def __init__(
        self, communicator: Communicator | None, shard: Shard, workspace: Workspace, state: DeviceState
    ) -> None:
        self._is_driver, self._memory = shard.is_driver, None
        self._peers, self._previous, self._next = communicator.links if communicator else Links()

        def build(allocate: Allocate) -> None:
            self._with_slots = _Packet(allocate, [workspace.span("slots"), workspace.span("decode")], state)
            self._residual = _Packet(allocate, (), state)
            self._rows = workspace.span("counts"), workspace.span("rows")
            self._onward = self._residual if shard.pp_rank + 1 == shard.pp_size else self._with_slots
            header = workspace.transfers.report[1 : report_header(workspace.capacity)]
            self._away = _RowQueue(allocate, [*self._rows, header], shard.pp_size)
            if self._peers is not None:
                self._term = allocate(tuple(state.residual.shape), torch.float32)
                self._shared_rows = allocate((sum(map(len, self._rows)),), torch.int32)
                self._terms = allocate((shard.tp_size, *state.residual.shape), torch.float32)

        if communicator is not None:
            # NCCL may hold on to the memory that a graph gives it, so these buffers stay through every suspend.
            self._memory = TorchRegion(measure(build), state.pool.device)
            build(BumpAllocator(self._memory.data.zero_()))

    def receive(self, state: DeviceState) -> None:
        """On the other ranks, take the slots and the residual from the previous stage or from rank 0."""
        if not self._is_driver:
            self._with_slots.receive(cast(Link, self._previous or self._peers), state)

    def share_input(self, state: DeviceState, is_first: bool) -> None:
        """Rank 0 gives a stage's input to the ranks that share its layers. A tick's first is what `receive` takes."""
        if self._peers is None:
            return
        packet = self._with_slots if is_first else self._residual
        if self._is_driver:
            packet.pack(state)
            self._peers.broadcast(packet.words(state))
        elif not is_first:
            packet.receive(self._peers, state)

    def share_rows(self) -> None:
        """Before a coda, rank 0 gives those ranks its rows, which say who has exited."""
        if self._peers is not None:
            torch.cat(self._rows, out=self._shared_rows)
            self._peers.broadcast(self._shared_rows)
            for view, received in zip(self._rows, self._shared_rows.split(list(map(len, self._rows))), strict=True):
                view.copy_(received)

    def sum_branch(self, ops: Ops, state: DeviceState) -> None:
        """Sum a branch's output over the ranks that share the layer.

        The terms are gathered and added in rank order, because an all-reduce picks its order by the size of the batch.
        """
        if self._peers is not None:
            term = self._term[: state.bucket.rows]
            terms = self._terms.view(-1)[: len(self._terms) * term.numel()]
            ops.export_branch(state, term)
            self._peers.all_gather(terms, term.view(-1))
            ops.import_branch(state, terms.view(-1, *term.shape))

    def pass_on(self, state: DeviceState) -> None:
        """After this rank's layers. Rank 0 only packs, and sends once the next stage is free."""
        if self._next is not None:
            self._onward.pack(state)
            if self._is_driver:
                self._away.push()
            else:
                self.send(state)

    def send(self, state: DeviceState) -> None:
        cast(Link, self._next).broadcast(self._onward.words(state))

    def take_back(self, state: DeviceState) -> None:
        """On a pipeline's rank 0, take the oldest tick's residual from the last stage."""
        if self._previous is not None:
            self._residual.receive(self._previous, state)
            self._away.pop()

    def close(self) -> None:
        if self._memory is not None:
            self._memory.release()
