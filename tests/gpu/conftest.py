"""These tests run on the GPU if there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.gpu import INTERPRETED, Gpu
from quantserve_kernels.reference import ReferenceOps


@pytest.fixture(autouse=True)
def _repeatable(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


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
