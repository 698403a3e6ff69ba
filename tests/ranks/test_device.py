"""First contact with a GPU, whose driver, chip and errors are faked."""

import ctypes
import os
import resource
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import triton
from triton.runtime.build import compile_module_from_src

from quantserve import Engine
from quantserve.collectives import rendezvous
from quantserve.errors import OptionError, OutOfMemory, RankFailure
from quantserve.options import make_options
from quantserve.ranks.start import choose_device
from quantserve.runner import driver
from quantserve.runner.device import advising, claim_gpu
from quantserve.runner.rank import Rank
from quantserve_kernels.cuda import toolchain
from quantserve_kernels.ops import Unusable
from tests.support.fixtures import TINY

GPU = torch.device("cuda", 0)
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1154'),
    dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 10485760 bytes"),
]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    """Sets up a machine on which torch has none."""

    def machine(*, torch_cuda="13.0", driver_cuda=None, card="0x030200", visible=None):
        def load(name):
            if driver_cuda is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(cuDriverGetVersion=lambda version: version.__setitem__(0, driver_cuda) or 0)

        (slot := tmp_path / "0000:17:00.0").mkdir()
        (slot / "vendor").write_text("0x10de\n")
        (slot / "class").write_text(f"{card}\n")
        monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError("Error 802: system not yet initialized")))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return machine


@pytest.fixture
def gpu(monkeypatch):
    def machine(name="NVIDIA H100 80GB HBM3", capability=(9, 0), built=CUDA_13):
        answers = {
            "is_available": True,
            "device_count": 1,
            "set_device": None,
            "mem_get_info": (1, 1),
            "get_device_capability": capability,
            "get_device_properties": SimpleNamespace(name=name),
            "get_arch_list": built.split(),
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    yield machine
    torch.backends.cuda.enable_cudnn_sdp(True)


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ({}, "No NVIDIA driver.*CUDA 13.0, which needs driver 580.*--gpus all"),
        ({"driver_cuda": 12040}, "too old: it runs CUDA up to 12.4.*needs driver 580.*a CUDA 12 build"),
        ({"driver_cuda": 11080, "torch_cuda": "12.6"}, r"up to 11.8.*needs driver 525 or later. Update the driver\."),
        ({"driver_cuda": 13000, "torch_cuda": "13.2"}, "new enough.*Error 802"),
        ({"driver_cuda": 13000, "torch_cuda": None}, "built without CUDA"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_before_the_model_is_looked_for(no_gpu, machine, said):
    no_gpu(**machine)
    for device in "auto", "cuda":
        with pytest.raises(OptionError, match=said) as refusal:
            Engine("/no/such/model", device=device)
        assert refusal.value.reason == "GpuUnusable"
    assert choose_device(make_options("m", device="cpu")) == "cpu"


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ({"card": "0x068000"}, "No NVIDIA driver"),  # a bridge
        ({"torch_cuda": None}, "built without CUDA"),
        ({"driver_cuda": 13000, "visible": ""}, "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_where_no_gpu_is_expected_auto_takes_the_cpu(no_gpu, machine, said):
    no_gpu(**machine)
    assert choose_device(make_options("m")) == "cpu"
    with pytest.raises(OptionError, match=said):
        claim_gpu(GPU)


@pytest.mark.parametrize(
    ("capability", "built", "said"),
    [
        ((7, 0), CUDA_13, "sm_70.*sm_75 to sm_120. Use a CUDA 12.6 build of torch with --kernels reference"),
        ((12, 0), CUDA_12_6, "sm_120.*a newer CUDA build"),
        ((7, 0), CUDA_12_6, None),
        ((8, 9), CUDA_13, None),
        ((9, 0), "sm_90a", None),
        ((13, 0), CUDA_13, None),
    ],
)
def test_a_chip_is_refused_if_torch_has_no_code_for_it(gpu, capability, built, said):
    gpu(capability=capability, built=built)
    if said:
        with pytest.raises(OptionError, match=said):
            claim_gpu(GPU)
    else:
        claim_gpu(GPU)


def test_cudnn_plans_no_attention(gpu):
    gpu()
    assert torch.backends.cuda.cudnn_sdp_enabled()
    claim_gpu(GPU)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()


def test_one_mig_slice_is_taken_and_several_are_refused(gpu):
    gpu("NVIDIA H100 80GB HBM3 MIG 2g.20gb")
    assert choose_device(make_options("m")) == "cuda"
    with pytest.raises(OptionError, match=r"2g\.20gb is a MIG slice, and 2 ranks"):
        choose_device(make_options("m", pipeline_parallel_size=2))
    gpu()
    assert choose_device(make_options("m", pipeline_parallel_size=2)) == "cuda"


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_out_of_memory_gets_advice_whoever_reports_it(gpu, monkeypatch, error):
    gpu()
    monkeypatch.setattr(torch.cuda, "mem_get_info", raising(error))
    with pytest.raises(OutOfMemory, match="opening GPU 0"):
        claim_gpu(GPU)


def test_any_call_to_a_rank_gets_that_advice(monkeypatch):
    monkeypatch.setattr(Rank, "count_experts", raising(OUT_OF_MEMORY[1]))
    with pytest.raises(OutOfMemory, match="--gpu-memory-utilization"):
        Engine(TINY / "base", device="cpu", verify=False, kv_cache_memory_bytes=2**20)


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access", "out of resource: shared memory"])
def test_other_errors_are_not_taken_for_it(text):
    with pytest.raises(RuntimeError, match=text), advising("in a step"):
        raise RuntimeError(text)


@pytest.mark.parametrize(("limit", "said"), [(2**23, "only 8192 KiB.*LimitMEMLOCK"), (-1, "NCCL_DEBUG")])
def test_a_failure_to_connect_over_rdma_names_the_limit_on_locked_memory(monkeypatch, tmp_path, limit, said):
    monkeypatch.setattr(rendezvous, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_reduce", raising(dist.DistBackendError("Call to ibv_reg_mr failed")))
    with pytest.raises(RankFailure, match=f"{said}.*ibv_reg_mr"):
        rendezvous.time_all_reduce(torch.device("cpu"))


@pytest.fixture
def triton_builds(monkeypatch, tmp_path):
    """Triton's own build of a module that needs no driver."""

    class Drivers:
        @property
        def active(self):
            source = """#include <Python.h>
                static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
                PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }"""
            return compile_module_from_src(source, "launcher")

    monkeypatch.setattr(triton.runtime, "driver", Drivers())
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "cache")
        yield


def test_a_missing_compiler_or_header_is_named(triton_builds, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-cc")
        with pytest.raises(Unusable, match="C compiler, and there is no no-such-cc"):
            toolchain.start_triton()
    monkeypatch.setattr("sysconfig.get_paths", lambda *_, **__: {"include": str(tmp_path)})
    with pytest.raises(Unusable, match=r"Python\.h.*python3-dev") as refusal:
        toolchain.start_triton()
    assert isinstance(refusal.value.__cause__, subprocess.CalledProcessError)


def test_a_cache_that_cannot_hold_programs_is_left_for_one_that_can(triton_builds, monkeypatch, tmp_path, caplog):
    noexec = [triton.knobs.cache.dir]
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC if path in noexec else 0))
    assert not toolchain.start_triton().__file__.startswith(noexec[0])
    assert "is mounted noexec" in caplog.text

    (tmp_path / "file").touch()
    triton.knobs.cache.dir = str(tmp_path / "file" / "cache")
    noexec.append(os.environ.get("TMPDIR", "/tmp"))
    with pytest.raises(Unusable, match=r"cannot be written.*TRITON_CACHE_DIR.*--tmpfs /tmp:exec"):
        toolchain.start_triton()
