import torch

from loopserve.layers.kv_cache import KVCache
from loopserve.worker.workspace import Workspace


def allocate_state(allocate, shape, capacity, dtype):
    """A workspace and a KV pool."""
    kv_cache = KVCache(shape, dtype)
    workspace = Workspace(allocate, shape, capacity, dtype, kv_cache.record_bytes)
    return workspace, kv_cache.pool(allocate(((capacity.records + 1) * kv_cache.record_bytes,), torch.uint8))
