"""The OpenMP threads that PyTorch computes with on a CPU."""

import ctypes
import sys

import torch

_PAUSE_SOFT = 1  # omp_pause_soft, which keeps OpenMP's settings


def release_thread_pool() -> None:
    """End the calling thread's OpenMP pool. Its next parallel operation starts a new one.

    GNU OpenMP keeps a pool for each thread that has used it. If all pools together outnumber the CPUs, their threads
    sleep between operations instead of spinning, even if only one pool is busy. That can cost a third of the rate.
    """
    if torch.get_num_threads() == 1:
        return  # no pool is in use, and a forked child would wait forever for the threads of its parent's
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_PAUSE_SOFT)
