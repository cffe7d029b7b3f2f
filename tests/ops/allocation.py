import torch

from loopserve.layers.kv_cache import KVCache
from loopserve.worker.workspace import Workspace


def allocate_state(allocate, shape, capacity, dtype, int8=False):
    """A workspace and a KV pool's bytes."""
    kv_cache = KVCache(shape, dtype, int8)
    workspace = Workspace(allocate, kv_cache, capacity)
    return workspace, allocate(((capacity.records + 1) * kv_cache.record_bytes,), torch.uint8)
