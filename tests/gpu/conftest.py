"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.gpu import INTERPRETED, Gpu
from quantserve_kernels.cuda.guard import SETTING
from quantserve_kernels.reference import ReferenceOps


@pytest.fixture(autouse=True)
def _repeatable(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(SETTING, "humming,flashinfer")  # which have tests of their own


@pytest.fixture(autouse=INTERPRETED)
def _quicker_interpreter(monkeypatch):
    """It patches triton.language again for each nested call, and checks for overflows that it never reports."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, Gpu.launch, set()

    def patch_once_a_launch(function):
        if (is_ours := function.__module__.startswith("quantserve")) not in patched:
            patched.add(is_ours)  # ours see triton.language, and Triton's own see its core
            return patch_language(function)
        return None

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_a_launch)
    monkeypatch.setattr(Gpu, "launch", lambda *args, **constants: patched.clear() or launch(*args, **constants))
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=INTERPRETED)
def _remembered_types(monkeypatch):
    """The interpreter spends a third of its time working out the same few types and shapes for each operation."""
    import triton.language as tl
    from triton.runtime import interpreter

    numpy_type, make_type, make_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    numpy_types, types, tensors = {}, {}, {}

    def remembered_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    def remembered_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def remembered_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    monkeypatch.setattr(interpreter, "_get_np_dtype", remembered_numpy_type)
    monkeypatch.setattr(tl.block_type, "__init__", remembered_type)
    monkeypatch.setattr(tl.tensor, "__init__", remembered_tensor)


@pytest.fixture
def poisoned(monkeypatch):
    """Whatever a kernel should write but does not is NaN."""

    def poison(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 127)

        return allocate_poisoned

    monkeypatch.setattr(Gpu, "empty", poison(Gpu.empty))
    monkeypatch.setattr(TritonOps, "empty", poison(TritonOps.empty))


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def ops(device, poisoned):
    return TritonOps(device, torch.bfloat16)


@pytest.fixture(params=["bfloat16", "float16"])
def each_ops(request, device, poisoned):
    return TritonOps(device, getattr(torch, request.param))


@pytest.fixture
def reference(device):
    return ReferenceOps(device, torch.float32)
