from functools import partial

import torch

from loopserve.layers.kv_cache import KVCache
from loopserve.ops.state import Masks
from loopserve.worker.workspace import Workspace


def masks_for(workspace):
    pinned = workspace.words.is_cuda
    masks, words = (
        (workspace.capacity.slots, workspace.capacity.masks_per_slot),
        workspace.buffers["mask_copies"].shape[1],
    )
    full = partial(torch.full, fill_value=-1, pin_memory=pinned)
    return Masks(full(masks, dtype=torch.int64), full((*masks, words), dtype=torch.int32))


def allocate_state(allocate, shape, capacity, dtype, int8=False):
    """A workspace and a KV pool's bytes."""
    kv_cache = KVCache(shape, dtype, int8)
    workspace = Workspace(allocate, kv_cache, capacity)
    return workspace, allocate(((capacity.records + 1) * kv_cache.record_bytes,), torch.uint8)
