"""What the stand-in does between its GEMMs, in PyTorch. `standin_kernels` fuses each of these on a GPU."""

import torch
from torch import Tensor
from torch.nn import functional


def rms(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def add_norm(state: Tensor, branch: Tensor, branch_norm: Tensor | None, norm: Tensor, eps: float) -> Tensor:
    """Adds the branch to `state` in place, and returns the normed sum."""
    state += branch if branch_norm is None else rms(branch, branch_norm, eps)
    return rms(state, norm, eps)


def rotate(stacked: Tensor, cos_sin: Tensor, lengths: Tensor, kv: Tensor) -> Tensor:
    """Applies RoPE, stores K and V, and returns Q as [row, head, channel].

    `stacked` is [row, Q | K | V], with equally many rows for each sequence: its last positions before `lengths`.
    `cos_sin` is [position, pair of channels, cosine or sine], and `kv` is [sequence, position, K or V, head, channel].
    """
    batch, _, _, kv_heads, head_dim = kv.shape
    heads = stacked.view(batch, len(stacked) // batch, -1, head_dim)
    positions = lengths[:, None] + torch.arange(-heads.shape[1], 0, device=kv.device)
    pairs = torch.view_as_complex(heads[:, :, :-kv_heads].float().unflatten(3, (-1, 2)))
    rotated = torch.view_as_real(pairs * torch.view_as_complex(cos_sin)[positions, None]).flatten(3).to(kv.dtype)
    sequences = torch.arange(batch, device=kv.device)[:, None]
    kv[sequences, positions] = torch.stack([rotated[:, :, -kv_heads:], heads[:, :, -kv_heads:]], 2)
    return rotated[:, :, :-kv_heads].flatten(0, 1)


def swiglu(both: Tensor) -> Tensor:
    """The columns of gate and up alternate."""
    return functional.silu(both[:, ::2]) * both[:, 1::2]
