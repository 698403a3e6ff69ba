import pytest
import torch

from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.cpu._native import instruction_sets
from quantserve_kernels.cpu.processor import Processor
from quantserve_kernels.reference import ReferenceOps
from tests.support.remote_kernels import BUILDS, RemoteProcessor


@pytest.fixture(scope="session", params=[*dict(instruction_sets()), *BUILDS])
def processor(request):
    """Every path that this machine has, and then those that it can emulate or sanitize."""
    if request.param not in BUILDS:
        yield Processor(3, request.param)
        return
    build = BUILDS[request.param]
    remote = RemoteProcessor(build.command(request.config.cache.mkdir("kernels")), build.isa)
    yield remote
    remote.close()


@pytest.fixture
def ops(processor):
    return NativeOps(torch.float32, 3, processor)


@pytest.fixture
def reference():
    return ReferenceOps(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
