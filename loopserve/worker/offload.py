"""One device's side of a suspend and a resume: copying to the host, releasing memory and taking it back.

Each has a first step that may fail and loses nothing. No tick may be queued during any of them.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from loopserve.errors import DeviceMemoryError
from loopserve.layers.weights import WeightMap
from loopserve.worker.memory import Region
from loopserve.worker.model_runner import ModelRunner
from loopserve.worker.platform import Platform

SLAB_BYTES = 64 * 2**20  # a power of two, since PyTorch rounds up to one where it must pin the slabs
WEIGHTS, KV_CACHE = TAGS = ("weights", "kv_cache")


class Regions(NamedTuple):
    weights: Region
    kv: Region
    work: Region


class InUse(TypedDict):
    """What an offload of KV must save. It travels to other ranks as JSON."""

    pages: list[int]
    lengths: list[tuple[int, int]]
    """Each slot in use, with the positions that it can reach."""
    prefill_rows: int
    kept_logits: int


class HostBuffer:
    """Pinned memory from which tensors are read back in the order in which they were written.

    It grows by slabs and keeps them, since pinning is slow. Copies are queued on the device's stream.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._slabs: list[Tensor] = []
        self._at = 0
        self.written_bytes = 0

    @property
    def held_bytes(self) -> int:
        return len(self._slabs) * SLAB_BYTES

    def rewind(self) -> None:
        self._at = 0

    def reserve(self, size: int) -> None:
        """Make room for `size` bytes in all. Pinning many slabs at once is faster than one by one."""
        if (missing := -(-size // SLAB_BYTES) - len(self._slabs)) > 0:
            self._slabs.extend(self._platform.host_slabs(missing, SLAB_BYTES))

    def write(self, tensor: Tensor) -> None:
        for host, device in self._pieces(tensor.contiguous()):
            host.copy_(device, non_blocking=True)
        self.written_bytes += tensor.nbytes

    def read(self, tensor: Tensor) -> None:
        whole = tensor.contiguous()
        for host, device in self._pieces(whole):
            device.copy_(host, non_blocking=True)
        if whole is not tensor:
            tensor.copy_(whole)

    def free(self) -> None:
        self._slabs.clear()

    def _pieces(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        rest = tensor.view(-1).view(torch.uint8)
        while len(rest):
            index, offset = divmod(self._at, SLAB_BYTES)
            host = self._slabs[index][offset : offset + len(rest)]
            yield host, rest[: len(host)]
            rest = rest[len(host) :]
            self._at += len(host)


class Offloader:
    def __init__(
        self, platform: Platform, regions: Regions, runner: ModelRunner, pages: Tensor, weights: WeightMap
    ) -> None:
        """`pages` is the KV pool as [page, word]."""
        self._platform, self._regions, self._runner, self._pages = platform, regions, runner, pages
        self._weights = weights
        self.host_weights, self.host_kv = HostBuffer(platform), HostBuffer(platform)
        self.offloaded_bytes = 0
        self._weights_saved = False
        self._in_use: InUse | None = None
        self._restored: list[Region] = []

    def offloads_kv(self, mode: str) -> bool:
        return mode == "offload" and not self._platform.uses_host_memory

    def save(self, mode: str, weights: str, in_use: InUse | None) -> bool:
        """The first step of a suspend. Returns whether the memory will come back at the same addresses."""
        leaving = self._leaving(mode, weights)
        self._weights_saved, self._in_use = weights == "offload" and self._regions.weights in leaving, in_use
        if self._weights_saved:
            self.host_weights.reserve(self._regions.weights.data.nbytes)
            self.host_weights.rewind()
            self.host_weights.write(self._regions.weights.data)
        if in_use is not None:
            self.save_kv(in_use)
        self._platform.synchronize()
        return all(region.stable for region in leaving)

    def release(self, mode: str, weights: str, keep_graphs: bool) -> None:
        if not keep_graphs:
            self._runner.graphs.delete()
        self._release(self._leaving(mode, weights))
        if self._in_use is not None:
            self.offloaded_bytes += self._page_bytes(self._in_use)

    def restore(self, tags: Collection[str]) -> None:
        """A resume. It is all or nothing, and `undo_restore` reverses it if another rank has failed."""
        regions = self._regions
        owned = {WEIGHTS: [regions.weights], KV_CACHE: [regions.kv, regions.work]}
        self._restored = absent = [
            region for tag in TAGS if tag in tags for region in owned[tag] if not region.resident
        ]
        self._platform.empty_cache()
        try:
            for region in absent:
                region.restore()
            if regions.weights in absent and self._weights_saved:
                self.host_weights.rewind()
                self.host_weights.read(regions.weights.data)
            elif regions.weights in absent:
                self._weights.fill_constants()
            if regions.work in absent:
                self._runner.initialise()
                if self._in_use is not None:
                    self.restore_kv(self._in_use)
            self._platform.synchronize()
        except BaseException as error:
            self.undo_restore()
            if isinstance(error, DeviceMemoryError | torch.OutOfMemoryError):
                raise DeviceMemoryError(
                    f"{error}. The engine is still suspended and has lost nothing: free some memory and try again"
                ) from error
            raise

    def undo_restore(self) -> None:
        self._platform.synchronize()
        self._release(self._restored)

    def save_kv(self, in_use: InUse) -> None:
        views = list(self._saved_views(in_use))
        self.host_kv.reserve(sum(view.nbytes for view in views) + self._page_bytes(in_use))
        self.host_kv.rewind()
        for view in views:
            self.host_kv.write(view)
        for ids, staged in self._batches(in_use["pages"]):
            self.host_kv.write(torch.index_select(self._pages, 0, ids, out=staged))

    def restore_kv(self, in_use: InUse) -> None:
        """Pages go back under their own ids, so the page tables and the scheduler stay as they are."""
        self.host_kv.rewind()
        for view in self._saved_views(in_use):
            self.host_kv.read(view)
        for ids, staged in self._batches(in_use["pages"]):
            self.host_kv.read(staged)
            self._pages.index_copy_(0, ids, staged)

    def close(self) -> None:
        self.host_weights.free()
        self.host_kv.free()

    def _page_bytes(self, in_use: InUse) -> int:
        return len(in_use["pages"]) * self._pages.nbytes // len(self._pages)

    def _saved_views(self, in_use: InUse) -> Iterator[Tensor]:
        return self._runner.workspace.saved_views(
            dict(in_use["lengths"]), in_use["prefill_rows"], in_use["kept_logits"]
        )

    def _leaving(self, mode: str, weights: str) -> list[Region]:
        regions, leaving = self._regions, []
        if weights == "discard" or (weights == "offload" and not self._platform.uses_host_memory):
            leaving.append(regions.weights)
        if mode == "recompute" or self.offloads_kv(mode):
            leaving += [regions.kv, regions.work]
        return leaving

    def _release(self, regions: Collection[Region]) -> None:
        for region in regions:
            if region.resident:
                region.release()
        self._platform.empty_cache()

    def _batches(self, pages: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Scattered pages cross the bus in large pieces, by way of the staging buffer."""
        staging = self._runner.workspace.transfers.staging
        for ids in torch.tensor(pages, dtype=torch.int64, device=staging.device).split(len(staging)) if pages else ():
            yield ids, staging[: len(ids)]
