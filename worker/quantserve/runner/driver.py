"""Say why torch has no GPU: all that it tells by itself is that none is available."""

from __future__ import annotations

import ctypes
import os
import warnings
from pathlib import Path

import torch

from quantserve.errors import OptionError

_FIRST_DRIVER = {12: 525, 13: 580}  # of each major version of CUDA
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


class GpuUnusable(OptionError):
    """It has a reason of its own, since another node may do."""

    reason = "GpuUnusable"


def has_gpu() -> bool:
    with warnings.catch_warnings(action="ignore"):  # `require_gpu` says the same, with the remedy
        return torch.cuda.is_available()


def seems_to_have_gpu() -> bool:
    """Whether a user would expect a GPU to be used here, though torch has none."""
    if _is_hidden():
        return False
    if torch.version.cuda is None and driver_cuda_version() is None:
        return False  # nothing that is installed asks for a GPU, and a container sees all of its host's cards
    return _has_card()


def require_gpu() -> None:
    if not has_gpu():
        raise GpuUnusable(f"{_why_no_gpu()} To run on the CPU instead, give --device cpu.")


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver runs."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.pointer(version)) or not version.value:
        return None  # the toolkit's stub, which is only for linking
    return version.value // 1000, version.value % 1000 // 10


def _why_no_gpu() -> str:
    build = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{build} was built without CUDA. Install a CUDA build, or use the quantserve-cuda image."
    if _is_hidden():
        return f"CUDA_VISIBLE_DEVICES is '{os.environ['CUDA_VISIBLE_DEVICES']}', which hides every GPU. Unset it."

    major = int(torch.version.cuda.partition(".")[0])
    needed = f"driver {_FIRST_DRIVER[major]}" if major in _FIRST_DRIVER else f"a driver for CUDA {major}"
    needs = f"{build} is built for CUDA {torch.version.cuda}, which needs {needed} or later"
    found = driver_cuda_version()
    if found is None:
        return (
            f"No NVIDIA driver was found (libcuda.so.1), and {needs}. Install it. "
            "A container gets it from NVIDIA's container toolkit, as with `docker run --gpus all`."
        )
    if found[0] < major:
        remedy = "Update the driver"
        if found[0] in _FIRST_DRIVER:
            remedy += f", or use a CUDA {found[0]} build of torch (for the image, see TORCH_CUDA_INDEX)"
        return f"The NVIDIA driver is too old: it runs CUDA up to {found[0]}.{found[1]}, and {needs}. {remedy}."

    cause = "it finds no GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
    return f"The NVIDIA driver is new enough, but CUDA did not start: {cause}. See what nvidia-smi says."


def _is_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_card() -> bool:
    """The bus shows a card even when it has no driver. Sandboxes and WSL show no bus, but they bring the driver."""
    devices = list(_PCI_DEVICES.glob("*"))
    if any(_reads(path / "vendor", _NVIDIA) and _reads(path / "class", _DISPLAY_CLASS) for path in devices):
        return True
    return driver_cuda_version() is not None and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def _reads(path: Path, prefix: str) -> bool:
    try:
        return path.read_text().startswith(prefix)
    except OSError:
        return False
