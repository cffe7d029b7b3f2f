"""Everything that differs between a CPU and a GPU."""

import gc
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from loopserve.errors import ConfigError, DeviceMemoryError
from loopserve.ops import Ops, reference
from loopserve.system.openmp import release_thread_pool
from loopserve.worker.host_memory import available_host_memory
from loopserve.worker.memory import Region, TorchRegion

CPU_KV_SHARE = 0.25  # of the memory that is left
GPU_MARGIN = 512 * 2**20  # left free for graphs, kernel code and a weight on its way in


class Graph(Protocol):
    def replay(self) -> None: ...


class Platform:
    """A CPU: each operation is done when its call returns, and there are no graphs."""

    has_graphs = False
    run_ahead = 1
    """Ticks to keep queued."""
    speculates = False
    """The default. A CPU is not batch-invariant, so drafts would change the bits of a request that runs alone."""
    row_cost, launch_cost = 1 / 10, 5e6
    """Multiplying a row, as a share of reading 16-bit weights, and launching a layer, in bytes read."""
    uses_host_memory = True
    """Whether the device's memory is the host's, so that there is nowhere to offload to."""
    host_sharers = 1
    """The ranks that take their KV from this machine's memory."""

    def __init__(self) -> None:
        self.device, self.name = torch.device("cpu"), "the CPU"
        self.ops: Ops = reference

    @contextmanager
    def active(self) -> Iterator[None]:
        """All device work happens inside this, whatever stream, autocast or gradient mode the caller is in."""
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            yield

    def details(self) -> dict[str, str | int]:
        """What a report of speed or exactness says of the device, besides its name."""
        return {"torch": str(torch.__version__)}

    def trace(self, name: str) -> AbstractContextManager[object]:
        """An NVTX range, which a profiler such as Nsight Systems shows."""
        return nullcontext()

    def region(self, size: int) -> Region:
        return TorchRegion(size, self.device)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def host_slabs(self, count: int, size: int) -> Iterator[Tensor]:
        """Large host buffers of `size` bytes, for copies only."""
        return (self.host_buffer((size,), torch.uint8) for _ in range(count))

    def compiling(self) -> AbstractContextManager[bool]:
        return self.ops.compiling()

    def fence(self) -> Callable[[], None]:
        """A function that waits for the work that is queued now."""
        return lambda: None

    def synchronize(self) -> None:
        """Wait for all work on the device, the caller's too."""

    def empty_cache(self) -> None:
        """Hand PyTorch's unused memory back to the driver."""

    def release_threads(self) -> None:
        """End the threads that compute for the calling thread, so that they do not slow those of another."""
        release_thread_pool()

    def memory_limit(self, utilization: float) -> int:
        """The bytes that an engine may take, when it holds none yet."""
        return available_host_memory()

    def kv_budget(self, held: int, utilization: float, buffers: int = 0) -> int:
        """The bytes that KV may take, when the engine already holds `held` and will also need `buffers`."""
        return int((available_host_memory() - buffers) * CPU_KV_SHARE / self.host_sharers)

    def graph_pool(self) -> Any:
        raise NotImplementedError

    def capture(self, work: Callable[[], None], pool: Any) -> Graph:
        raise NotImplementedError


class CudaPlatform(Platform):
    has_graphs = True
    run_ahead = 3
    speculates = True
    row_cost, launch_cost = 1 / 128, 2e7

    def __init__(self, device: torch.device) -> None:
        try:
            from loopserve.ops import triton as kernels
        except ImportError as error:
            raise ConfigError(f'a GPU needs Triton, which failed to import ({error}); or pass device="cpu"') from error
        from loopserve.worker.mapped import can_map

        self._hashing = threading.Thread(target=_hash_triton, name="loopserve start")
        self._hashing.start()
        self.device, self.ops = device, kernels
        self.name = f"{torch.cuda.get_device_name(device)} ({device})"
        self._stream = torch.cuda.Stream(device)
        self.maps_memory = can_map(device)
        self.uses_host_memory = bool(torch.cuda.get_device_properties(device).is_integrated)

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def details(self) -> dict[str, str | int]:
        import triton

        from loopserve.ops.triton.launch import gpu_info

        facts, gpu = torch.cuda.get_device_properties(self.device), gpu_info(self.device)
        return {
            "capability": f"{facts.major}.{facts.minor}",
            "multiprocessors": gpu.multiprocessors,
            "shared_KiB": gpu.shared_bytes // 1024,
            "memory_GiB": round(facts.total_memory / 2**30),
            "kernels": gpu.kernels,
            **super().details(),
            "triton": triton.__version__,
        }

    def trace(self, name: str) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = torch.cuda.nvtx.range(f"loopserve.{name}")
        return scope

    def region(self, size: int) -> Region:
        from loopserve.worker.mapped import MappedRegion

        return MappedRegion(size, self.device) if self.maps_memory else TorchRegion(size, self.device)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise DeviceMemoryError(f"out of memory: host memory could not be pinned ({error})") from error

    def host_slabs(self, count: int, size: int) -> Iterator[Tensor]:
        from loopserve.worker.pinning import registered_slabs

        if count * size > available_host_memory():  # faulting these pages in would get the process killed
            raise DeviceMemoryError(f"out of memory: the host lacks {count * size / 2**30:.2f} GiB to pin")
        for slab in registered_slabs(count, size, self.device):
            count -= 1
            yield slab
        yield from super().host_slabs(count, size)  # not every system can register memory

    def compiling(self) -> AbstractContextManager[bool]:
        self._hashing.join()
        return super().compiling()

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record(self._stream)
        return event.synchronize

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def release_threads(self) -> None:
        """The card computes, so there are none."""

    def memory_limit(self, utilization: float) -> int:
        return self.kv_budget(0, utilization)

    def kv_budget(self, held: int, utilization: float, buffers: int = 0) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        if self.uses_host_memory:  # the driver counts the page cache as taken, and knows of no container's limit
            free = available_host_memory()
        return min(int(total * utilization) - held, free - GPU_MARGIN) - buffers

    def graph_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], None], pool: Any) -> Graph:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting another engine's graphs or memory now would break the capture
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
            if collecting:
                gc.enable()
        return graph


def _hash_triton() -> None:
    """Triton's cache keys hold a hash of its own 500 MB, which it computes once. That can run while weights load."""
    with suppress(ImportError):  # the function is not public
        from triton.runtime.cache import triton_key

        triton_key()


def choose_platform(name: object) -> Platform:
    device = choose_device(name)
    return Platform() if device.type == "cpu" else CudaPlatform(device)


def auto_dtype(hf_config: Mapping[str, Any], device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if (hf_config.get("dtype") or hf_config.get("torch_dtype")) == "float16" else torch.bfloat16


def why_no_gpu() -> str | None:
    """Why `device="auto"` takes the CPU, or None if it takes a GPU."""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        too_old = f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}, and the kernels need 8.0"
        return too_old if major < 8 else None
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"PyTorch sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
    return f"PyTorch finds no GPU, or no driver for CUDA {torch.version.cuda}"


def has_nvidia_gpu() -> bool:
    """Whether this machine has one that the user has not hidden, even if PyTorch cannot use it."""
    return torch.cuda.is_available() or (os.path.exists("/dev/nvidiactl") and "CUDA_VISIBLE_DEVICES" not in os.environ)


def shares_a_gpu(device: object) -> bool:
    """Whether the `device` option names a GPU twice, which NCCL refuses."""
    names = [name.strip() for name in str(device).split(",")]
    return len(set(names)) < len(names)


def choose_device(name: object) -> torch.device:
    if name == "auto":
        name = "cpu" if why_no_gpu() else "cuda"
    kind, colon, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not (number.isascii() and number.isdigit())):
        raise ConfigError(f'device must be "auto", "cpu", "cuda" or "cuda:N", got {name!r}')
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= torch.cuda.device_count():
        reason = f"PyTorch sees {torch.cuda.device_count()} CUDA devices" if torch.cuda.is_available() else why_no_gpu()
        raise ConfigError(f"device {name!r} is not available: {reason}")
    device = torch.device("cuda", int(number) if number else torch.cuda.current_device())
    if torch.cuda.get_device_capability(device)[0] < 8:
        raise ConfigError(f"{torch.cuda.get_device_name(device)} is too old: the kernels need compute capability 8.0")
    return device
