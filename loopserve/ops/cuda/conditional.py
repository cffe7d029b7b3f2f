"""Conditional nodes, with which a CUDA graph skips kernels. A kernel without work still takes a microsecond.

PyTorch 2.11 has no call for them, so they are made through the driver.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from loopserve.ops.cuda import build
from loopserve.ops.cuda.bindings import call, driver
from loopserve.ops.cuda.launch import Kernel, launch
from loopserve.ops.tiles import GpuInfo


@cache
def _kernel(gpu: GpuInfo) -> Kernel:
    gpu = gpu._replace(hopper=False)  # a conditional node has no programmatic dependent launch
    source = build.source(gpu, {"FLOAT": build.FLOATS[torch.float16]}, "conditional.cu")
    return Kernel("set_condition", gpu, source, blocks=1, threads=1, shared_bytes=0)


def _new_handle(graph: Any) -> Any:
    context = call(driver.cuCtxGetCurrent)
    return call(driver.cuGraphConditionalHandleCreate, graph, context, 0, driver.CU_GRAPH_COND_ASSIGN_DEFAULT)


def _add_node(graph: Any, handle: Any, after: list[Any]) -> tuple[Any, Any]:
    """The node, and the empty graph that is its body."""
    options = driver.CUgraphNodeParams()
    options.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    options.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
    options.conditional.handle, options.conditional.size = handle, 1
    options.conditional.ctx = call(driver.cuCtxGetCurrent)
    return call(driver.cuGraphAddNode, graph, after, None, len(after), options), options.conditional.phGraph_out[0]


@cache
def available(device: torch.device) -> bool:
    """These calls are those of CUDA 13. A driver may still refuse such nodes, so one is tried."""
    if device.type != "cuda" or driver.CUDA_VERSION < 13000:
        return False
    graph = call(driver.cuGraphCreate, 0)
    try:
        _add_node(graph, _new_handle(graph), [])
        call(driver.cuGraphExecDestroy, call(driver.cuGraphInstantiate, graph, 0))
    except RuntimeError:
        return False
    finally:
        call(driver.cuGraphDestroy, graph)
    return True


def _capture_point(stream: int) -> tuple[Any, list[Any]]:
    """The graph that a stream is captured into, and the nodes that the next one follows."""
    _, _, _, graph, after, *_ = driver.cuStreamGetCaptureInfo(stream)
    return graph, list(after)


@contextmanager
def if_positive(count: Tensor, gpu: GpuInfo) -> Iterator[None]:
    """During a capture, what is launched inside becomes a conditional node's body. It must allocate no memory."""
    if not torch.cuda.is_current_stream_capturing():
        launch(_kernel(gpu), [count, False, 0])  # which compiles and loads it before any capture
        yield
        return
    stream = torch.cuda.current_stream(count.device).cuda_stream
    handle = _new_handle(_capture_point(stream)[0])
    launch(_kernel(gpu), [count, True, int(handle)])
    graph, after = _capture_point(stream)
    node, body = _add_node(graph, handle, after)
    replace = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    call(driver.cuStreamUpdateCaptureDependencies, stream, [node], None, 1, replace)
    with ExitStack() as stack:
        # PyTorch's streams come from a small pool, so another thread might be using one of those.
        inner = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        stack.callback(call, driver.cuStreamDestroy, inner)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(driver.cuStreamBeginCaptureToGraph, inner, body, None, None, 0, mode)
        stack.callback(call, driver.cuStreamEndCapture, inner)
        with torch.cuda.stream(torch.cuda.ExternalStream(int(inner), count.device)):
            yield
