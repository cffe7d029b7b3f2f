"""The kernels that read nearly all of a tick's bytes, in CUDA: the GEMM, attention and Mamba's scan.

They do what Triton cannot express, such as filling shared memory with weights or KV while the previous kernel still
runs, so that the memory bus stays busy from one kernel to the next. NVRTC compiles them at the first start.

The GEMM has two forms: Hopper's, and a portable one for compute capability 8.0 and later. Prompt attention is only for
Hopper. The others serve every card. docs/architecture.md says which models get Triton's kernels instead.
"""
