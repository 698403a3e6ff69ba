"""CUDA graphs that share one pool of memory."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # the pool would die with the last graph that is dropped

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A first run, on the stream that will record, compiles kernels and lets cuBLAS and NCCL start.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.synchronize(self._device)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events meanwhile, which the default mode would count as a fault.
        recording = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        with _no_collection(), _own_workspace(), recording:
            result = step()
        if self._first is None:
            self._first = graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Have cuBLAS take its workspace from the graphs' pool. Dropping any graph frees the one that its stream keeps."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting an earlier engine's graph would call CUDA in a way that spoils the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
