import torch

from loopserve.layers.kv_cache import KVCache
from loopserve.ops.state import Masks
from loopserve.worker.workspace import Workspace


def masks_for(workspace):
    pinned = workspace.words.is_cuda
    shapes = (workspace.capacity.slots,), (workspace.capacity.slots, workspace.buffers["mask_copies"].shape[1])
    return Masks(*(torch.full(shape, -1, dtype=torch.int32, pin_memory=pinned) for shape in shapes))


def allocate_state(allocate, shape, capacity, dtype, int8=False):
    """A workspace and a KV pool's bytes."""
    kv_cache = KVCache(shape, dtype, int8)
    workspace = Workspace(allocate, kv_cache, capacity)
    return workspace, allocate(((capacity.records + 1) * kv_cache.record_bytes,), torch.uint8)
