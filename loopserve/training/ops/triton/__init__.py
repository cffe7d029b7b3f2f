"""`LayerOps` with one kernel for each direction. None uses atomics, or is compiled again for another number of rows."""

from loopserve.training.ops.triton.norms import add_normed, pre_norm
from loopserve.training.ops.triton.padding import pad_heads, unpad
from loopserve.training.ops.triton.swiglu import swiglu

__all__ = ["add_normed", "pad_heads", "pre_norm", "swiglu", "unpad"]
