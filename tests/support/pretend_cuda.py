"""A pretend CUDA device, under which the real `device="cuda"` branches run on a CPU build of torch.

Tensors stay on the CPU, and their storage is tagged with where it would be. The device refuses what a GPU refuses:
mixed devices, a host pointer in a kernel, a sync in a capture. A graph replays the recorded calls on the recorded
memory with the recorded scalars. It cannot show races, the order of streams, sizes of memory, NCCL or speed.
"""

import contextlib
import math
import mmap
import os
import select
import sys
import threading
import time
from collections import Counter, deque
from functools import cache, wraps
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from quantserve_kernels.cuda import gpu, ops, truth

DEVICE = torch.device("cuda", 0)
_PINNED = "pinned"
_MEMORY = 80 * 2**30
_SYNCS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal", "unique", "bincount"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
_plain_torch = torch._C.DisableTorchFunction


class Refused(RuntimeError):
    pass


def _place(tensor):
    with _plain_torch():
        return None if tensor.is_meta else getattr(tensor.untyped_storage(), "place", None)


def _put(tensor, place):
    with _plain_torch():
        tensor.untyped_storage().place = place
    return tensor


def _is_on_gpu(tensor):
    return _place(tensor) is DEVICE


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
            found += _tensors(value)
    return found


def _untouched(shape, dtype=torch.float32):
    """Zeros that cost no time, however many."""
    if not (count := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    memory = bytearray(count) if count < 2**16 else mmap.mmap(-1, count, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@cache
def _binder(kernel):
    """Triton's own, which tells the launches that share a compiled kernel."""
    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


class PretendGpu:
    """`counts` has launches, replays and syncs, and the waits for an event."""

    def __init__(self, *, computes=False, step_seconds=0.0):
        """If it `computes`, kernels run on Triton's interpreter. If not, their outputs are zeros.

        The graphs that are replayed between two events take `step_seconds` together.
        """
        self.computes = computes
        self.step_seconds = step_seconds
        self.is_in_step = False
        self.busy_until = 0.0
        self.counts = Counter()
        self.compiled = {}  # each variant of a kernel, with its name and constants
        self.has_workspace = False
        self.copies_to_host = 0
        self.arriving = deque()  # those that nobody has waited for, each with its number
        self._thread = threading.local()

    @property
    def recording(self):
        return getattr(self._thread, "graph", None)

    @contextlib.contextmanager
    def capture(self, graph, **_):
        if self.has_workspace:
            raise Refused("the graph would use a cuBLAS workspace that is freed with any other graph")
        self._thread.graph = graph
        try:
            yield
        finally:
            self._thread.graph = None

    def clear_workspace(self):
        self.has_workspace = False

    def sync(self, cause):
        if self.recording is not None:
            raise Refused(f"{cause}: operation not permitted when stream is capturing")
        self.counts["sync"] += 1

    def note_launch(self, call, result=None):
        if self.recording is None:
            self.counts["launch"] += 1
        else:
            self.recording.calls.append((call, result))

    def launch(self, interpret, kernel, grid, *args, **constants):
        name = kernel.fn.__name__
        if not all(map(_is_on_gpu, _tensors(args))):
            raise Refused(f"{name}: a pointer is not on the device")
        if min(grid) < 1 or max(grid[1:], default=1) > 65535:
            raise Refused(f"{name}: CUDA takes no grid of {grid}")
        with _plain_torch():
            _, specialization, options = _binder(kernel)(*args, **constants)
            if (variant := (kernel, *specialization, *options.items())) not in self.compiled:
                if self.recording is not None:
                    raise Refused(f"{name} would be compiled during a capture")
                self.compiled[variant] = name, constants
            self.note_launch(lambda: interpret(kernel, grid, *args, **constants))
            if self.computes and self.recording is None:
                interpret(kernel, grid, *args, **constants)


class _Graph:
    def __init__(self, device):
        self.device = device
        self.calls = []

    def replay(self):
        self.device.counts["replay"] += 1
        if not self.device.is_in_step:
            self.device.is_in_step = True
            self.device.busy_until = max(self.device.busy_until, time.perf_counter()) + self.device.step_seconds
        with _plain_torch():
            for call, result in self.calls if self.device.computes else ():
                for into, value in zip(_tensors([result]), _tensors([call()]), strict=False):
                    into.copy_(value)


class _Event:
    """A copy to the host arrives only when it is waited for, so reading it too soon gives a wrong result."""

    def __init__(self, device):
        self.device = device
        self.time = 0.0

    def record(self):
        self.device.is_in_step = False
        self.time = max(self.device.busy_until, time.perf_counter())
        self.copies = self.device.copies_to_host

    def query(self):
        return time.perf_counter() >= self.time

    def synchronize(self):
        self.device.counts["wait"] += 1
        while not self.query():  # CUDA spins too, without the interpreter lock
            select.select([], [], [], 0)
        arriving = self.device.arriving
        while arriving and arriving[0][0] <= self.copies:
            _, into, value = arriving.popleft()
            with _plain_torch():
                into.copy_(value)

    def elapsed_time(self, other):
        return 1000 * (other.time - self.time)


class _Calls(TorchFunctionMode):
    """Every call of torch passes here, on a thread that has entered it."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            asked = function.__self__.__name__
            return answers[asked] if asked in answers and _is_on_gpu(args[0]) else function(*args)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name == "pin_memory":
            if _is_on_gpu(args[0]):
                raise Refused("only dense CPU tensors can be pinned")
            return _put(args[0].clone(), _PINNED)
        if kwargs.pop("pin_memory", False):
            return _put(function(*args, **kwargs), _PINNED)
        if name in ("to", "cpu", "cuda") and not args[0].is_meta:
            return self._move(name, args[0], args[1:], kwargs)
        given = _tensors((*args, *kwargs.values()))
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                self.device.sync("a copy from pageable memory")
        elif kwargs.get("device") is not None or not any(map(_is_on_gpu, given)):
            return function(*args, **kwargs)
        self._check(name, given, args, kwargs)
        if name == "copy_" and _place(args[0]) == _PINNED and kwargs.get("non_blocking"):
            self.device.note_launch(None)
            self.device.copies_to_host += 1
            self.device.arriving.append((self.device.copies_to_host, args[0].fill_(77), args[1].clone()))
            return args[0]
        return self._run(self._as_cublas(name, args, kwargs) or function, name, given, args, kwargs)

    def _run(self, function, name, given, args, kwargs):
        self.device.has_workspace |= name in ("mm", "addmm", "bmm")
        if name in ("mm", "addmm") and not self.device.computes:
            self.device.note_launch(None)
            return kwargs["out"] if "out" in kwargs else _put(_untouched((len(args[0]), args[1].shape[1])), DEVICE)
        if name == "copy_" and not self.device.computes and args[0].is_floating_point():
            self.device.note_launch(None)
            return args[0]
        result = function(*args, **kwargs)
        if name in ("empty", "empty_like", "new_empty"):
            return _put(result if self.device.computes else _untouched(result.shape, result.dtype), DEVICE)
        old = {tensor.untyped_storage()._cdata for tensor in given}
        fresh = [_put(each, DEVICE) for each in _tensors([result]) if each.untyped_storage()._cdata not in old]
        is_in_place = "out" in kwargs or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if fresh or is_in_place:
            self.device.note_launch(lambda: function(*args, **kwargs), result if fresh else None)
        return result

    def _check(self, name, given, args, kwargs):
        if name in ("numpy", "__array__"):
            raise Refused("can't convert cuda device type tensor to numpy")
        is_indexing = name in ("__getitem__", "__setitem__")
        indexes = args[1] if is_indexing and isinstance(args[1], tuple) else args[1:2]
        is_masked = any(getattr(index, "dtype", None) == torch.bool or isinstance(index, list) for index in indexes)
        if name in _SYNCS or (is_indexing and is_masked):
            self.device.sync(name)
        on_host = [tensor for tensor in given if not _is_on_gpu(tensor) and tensor.dim() and not tensor.is_meta]
        if on_host and name != "copy_" and not (is_indexing and _is_on_gpu(args[0])):
            raise Refused(f"{name}: expected all tensors to be on the same device")
        if on_host and not (kwargs.get("non_blocking") and all(_place(tensor) == _PINNED for tensor in on_host)):
            self.device.sync(f"{name} with pageable memory")

    def _move(self, name, tensor, args, kwargs):
        must_copy = kwargs.pop("copy", False)
        if name != "to":
            device, dtype, is_async = torch.device(name), None, False
        elif args and isinstance(args[0], torch.Tensor):
            device, dtype, is_async = DEVICE if _is_on_gpu(args[0]) else args[0].device, args[0].dtype, False
        else:
            device, dtype, is_async, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        ends_on_gpu = _is_on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = ends_on_gpu != _is_on_gpu(tensor)
        if crosses and not (is_async and _place(tensor) == _PINNED):
            self.device.sync("a blocking copy")
        result = tensor.to(dtype=dtype or tensor.dtype, copy=must_copy or crosses)
        if result is not tensor and ends_on_gpu:
            self.device.note_launch(lambda: tensor, result)
            _put(result, DEVICE)
        return result

    @staticmethod
    def _as_cublas(name, args, kwargs):
        """Its rules for shapes, and what it has that a CPU lacks."""
        if name == "mm" and kwargs.pop("out_dtype", None):
            if args[0].dtype != args[1].dtype or args[0].itemsize != 2:
                raise Refused("mm: out_dtype needs equal 16-bit inputs")
            return lambda a, b: a.float() @ b.float()
        if name == "_int_mm" and (len(args[0]) <= 16 or args[1].shape[0] % 8 or args[1].shape[1] % 8):
            raise Refused("_int_mm: needs over 16 rows, and multiples of 8")
        if name == "_scaled_mm" and (args[1].shape[0] % 16 or args[1].shape[1] % 16 or args[1].stride(0) != 1):
            raise Refused("_scaled_mm: needs multiples of 16, and columns that are contiguous")
        return None


def _cuda_module(device):
    h100 = SimpleNamespace(name="Pretend H100", major=9, minor=0, total_memory=_MEMORY)
    h100.multi_processor_count = 2 if device.computes else 132  # the interpreter runs programs one by one
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "current_device": lambda: 0,
        "get_device_capability": lambda _=None: (h100.major, h100.minor),
        "get_device_properties": lambda _=None: h100,
        "get_arch_list": lambda: ["sm_90"],
        "mem_get_info": lambda _=None: (_MEMORY, _MEMORY),
        "empty_cache": lambda: None,
        "synchronize": lambda _=None: device.sync("synchronize"),
        "graph_pool_handle": lambda: 0,
        "Stream": lambda _: SimpleNamespace(device=DEVICE, wait_stream=lambda _: None),
        "current_stream": lambda _=None: None,
        "stream": lambda _: contextlib.nullcontext(),
        "CUDAGraph": lambda: _Graph(device),
        "graph": device.capture,
        "Event": lambda **_: _Event(device),
        "_sleep": lambda _: None,
    }


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def _spare_checks(patch, on_thread):
    """Where `on_thread.is_unchecked`, torch makes the same copies on the CPU, and no call passes through `_Calls`."""
    pin_memory, to, empty = torch.Tensor.pin_memory, torch.Tensor.to, torch.empty

    def either(checked, unchecked):
        return wraps(checked)(lambda *args, **more: (unchecked if on_thread.is_unchecked else checked)(*args, **more))

    patch.setattr(torch.Tensor, "pin_memory", either(pin_memory, torch.Tensor.clone))
    patch.setattr(torch.Tensor, "to", either(to, lambda tensor, *_, **__: tensor.clone()))
    patch.setattr(torch, "empty", either(empty, lambda shape, dtype, pin_memory: empty(shape, dtype=dtype)))


class _OnThread(threading.local):
    is_unchecked = False


@contextlib.contextmanager
def pretend_cuda(*, unchecked_thread=None, **settings):
    """On this thread, and on those that start meanwhile. A benchmark names one that only copies and replays graphs."""
    device, on_thread = PretendGpu(**settings), _OnThread()
    interpret, bootstrap = gpu.Gpu.launch, threading.Thread._bootstrap_inner
    limits = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 227 * 1024})

    def launch(own, *args, **constants):
        device.launch(lambda *args, **constants: interpret(own, *args, **constants), *args, **constants)

    def start_thread(thread):
        on_thread.is_unchecked = thread.name == unchecked_thread
        with contextlib.nullcontext() if on_thread.is_unchecked else _Calls(device):
            bootstrap(thread)

    with pytest.MonkeyPatch.context() as patch, _Calls(device):
        for name, value in _cuda_module(device).items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", device.clear_workspace, raising=False)
        patch.setattr(torch, "Generator", _Generator)
        patch.setattr(gpu, "start_triton", lambda: SimpleNamespace(utils=limits))
        patch.setattr(gpu, "INTERPRETED", False)
        patch.setattr(ops, "INTERPRETED", False)
        patch.setattr(gpu.Gpu, "launch", launch)
        patch.setattr(threading.Thread, "_bootstrap_inner", start_thread)
        if unchecked_thread:
            _spare_checks(patch, on_thread)
        if device.computes:  # checking every candidate would take the interpreter minutes
            patch.setattr(ops.TritonOps, "prepare", lambda *_: None)
        else:
            patch.setattr(truth.KnownProduct, "error", lambda *_: 0.0)
        yield device


def environment(folder, *, more="", **settings):
    """For processes that have the device from their start, and hand it on to theirs. They run `more` code too."""
    (folder / "sitecustomize.py").write_text(
        "from tests.support.pretend_cuda import pretend_cuda\n"
        f"pretending = pretend_cuda(**{settings!r})\n"
        f"pretending.__enter__()\n{more}"
    )
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[2]), *filter(None, sys.path)])
    return os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "XDG_CACHE_HOME": str(folder)}
