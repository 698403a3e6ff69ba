"""Check a plan against the device that a rank was given, and explain what goes wrong there."""

from __future__ import annotations

import torch

from quantserve.errors import OptionError, OutOfMemory
from quantserve.models.blocks.experts.spec import experts_by_layer
from quantserve.plan import Plan
from quantserve.runner.driver import GpuUnusable, require_gpu
from quantserve_kernels.ops import Unusable
from quantserve_kernels.out_of_memory import is_out_of_memory

_FIRST_WITH_BFLOAT16 = (8, 0)


def claim_gpu(device: torch.device) -> None:
    require_gpu()
    index = device.index or 0
    if index >= torch.cuda.device_count():
        raise OptionError(
            f"This rank needs GPU {index}, but torch {torch.__version__} sees {torch.cuda.device_count()}. "
            "Check CUDA_VISIBLE_DEVICES, or use fewer ranks."
        )
    with advising(f"opening GPU {index}", "Another process has filled it; nvidia-smi says which"):
        _check_torch_has_code_for(device)
        torch.cuda.set_device(device)
        torch.cuda.mem_get_info(device)  # which needs a context
    # From sm_90 torch prefers cuDNN's attention, which plans for up to a second at each new shape, as of a picture.
    torch.backends.cuda.enable_cudnn_sdp(False)


def check_can_join(device: torch.device, ranks: int) -> None:
    """NCCL does not connect MIG slices, and Ray counts only the GPUs that they are cut from."""
    if ranks == 1 or device.type != "cuda":
        return
    require_gpu()
    name = torch.cuda.get_device_properties(0).name  # a process with a slice sees no other device
    if " MIG " in name:
        raise OptionError(
            f"{name} is a MIG slice, and {ranks} ranks cannot work together on slices. "
            "Use one slice with no tensor or pipeline parallelism, or whole GPUs."
        )


def _check_torch_has_code_for(device: torch.device) -> None:
    """Machine code (sm) runs on later chips of its own major version, and PTX (compute) on any later chip."""
    major, minor = torch.cuda.get_device_capability(device)
    chip = 10 * major + minor
    built = []
    for target in torch.cuda.get_arch_list():
        kind, _, number = target.rstrip("af").partition("_")
        if not number.isdigit() or (int(number) <= chip and (kind == "compute" or int(number) // 10 == major)):
            return
        built.append(int(number))
    if not built:
        return
    remedy = "a newer CUDA build of torch"
    if chip < min(built):
        remedy = "a CUDA 12.6 build of torch with --kernels reference, or --device cpu"
    raise GpuUnusable(
        f"{torch.cuda.get_device_properties(device).name} is sm_{chip}, and torch {torch.__version__} is built "
        f"for sm_{min(built)} to sm_{max(built)}. Use {remedy}."
    )


def dtype_on(device: torch.device, plan: Plan) -> torch.dtype:
    """The plan's, except that an old GPU has float16 for `--dtype auto`, which takes the same memory."""
    is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_BFLOAT16
    if is_old_gpu and plan.options.dtype == "auto":
        return torch.float16
    return getattr(torch, plan.dtype)


def may_cache_in_fixed_point(plan: Plan) -> bool:
    """Not with experts: it flips a near tie in the FP8 fixtures, which then miss the accuracy table."""
    return plan.options.dtype == "auto" and not experts_by_layer(plan.model)


class advising:
    """Gives a failure its remedy. It is no generator, so that every step can enter the same one at little cost."""

    def __init__(self, doing: str, remedy: str = "Free the device, or lower --gpu-memory-utilization") -> None:
        self._out_of_memory = f"Out of memory {doing}. {remedy}."

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, Unusable):
            raise OptionError(str(error)) from None
        if isinstance(error, MemoryError | RuntimeError) and is_out_of_memory(error):
            raise OutOfMemory(self._out_of_memory) from error
