"""The kernels that read nearly all of a tick's bytes, in CUDA for Hopper: the GEMM, decode attention and Mamba's scan.

They do what Triton cannot express, such as filling shared memory with weights or KV while the previous kernel still
runs, so that the memory bus stays busy from one kernel to the next. NVRTC compiles them at the first start.

The first two take 16-bit models with heads of up to 256 channels and up to eight query heads for a KV head. Anything
else, and any other card, gets the Triton kernels. That choice never depends on the batch.
"""
