"""Try kernels without being brought down by the same one twice.

Most failures only drop a kernel. A fault, such as an illegal address, spoils the CUDA context until the process ends.
So it is written down, and the next start leaves that kernel out.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from quantserve_kernels.cuda.choices import choices_file
from quantserve_kernels.cuda.gpu import Gpu
from quantserve_kernels.ops import Unusable
from quantserve_kernels.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

SETTING = "QUANTSERVE_EXCLUDE_KERNELS"
_NAMES = ("tile", "grouped tile", "dequantize", "8-bit activations", "4-bit activations", "humming", "flashinfer")
_SIZED = re.compile(r"(grouped )?tile (1|16|32|64|128|256)")
# CUDA's wording. A lost GPU or an ECC error spoils the context too, but no kernel is to blame.
_FAULT = re.compile(
    r"illegal (memory access|instruction)|misaligned address|invalid program counter|hardware stack error"
    r"|operation not supported on global/shared address space|unspecified launch failure|device-side assert"
    r"|launch timed out"
)


class Guard:
    """A method's name starts with its kernel's, as in `tile 16, split 2`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._faults = choices_file(gpu).with_suffix(".faults")  # a file for each, since ranks may write at once
        faulted = {path.name for path in self._faults.glob("*")}
        for kernel in sorted(faulted):
            log.warning(
                "Skipping kernel '%s', which faulted at an earlier start. To try it again, delete '%s'.",
                kernel, self._faults / kernel,
            )  # fmt: skip
        self.excluded = frozenset(faulted | _read_setting())

    def allows(self, method: str) -> bool:
        kernel = _kernel_of(method)
        return kernel not in self.excluded and kernel.rstrip(" 0123456789") not in self.excluded

    def why_wrong(self, method: str, measure_error: Callable[[], float], tolerance: float) -> str | None:
        """None if the method, which `measure_error` runs, is right."""
        self._synchronize()  # an earlier fault is not this method's
        try:
            with self.watching(method):
                error = measure_error()
        except Exception as failure:
            if isinstance(failure, Unusable) or is_out_of_memory(failure):
                raise  # want of memory says nothing of the kernel, and the engine knows what to lower
            return f"{type(failure).__name__}: {failure}"
        return (
            None
            if error <= tolerance
            else f"it differs from the reference by {error:.2g}, where {tolerance} is allowed"
        )

    @contextmanager
    def watching(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            try:
                self._synchronize()  # each library words a fault in its own way, and this repeats it in CUDA's
            except RuntimeError as lasting:
                raise Unusable(self._blame(_kernel_of(method), str(lasting).partition("\n")[0])) from lasting
            raise

    def _synchronize(self) -> None:
        if self._gpu.device.type == "cuda":
            torch.cuda.synchronize(self._gpu.device)

    def _blame(self, kernel: str, error: str) -> str:
        if not _FAULT.search(error):
            return f"{self._gpu.name} stopped working ({error}). Check it with nvidia-smi."
        setting = f"{SETTING}='{kernel}'"
        try:
            self._faults.mkdir(parents=True, exist_ok=True)
            (self._faults / kernel).write_text(error)
            remedy = f"The next start skips it if it keeps {self._faults.parent}, or is given {setting}"
        except OSError:
            remedy = f"Start again with {setting}"
        return f"Kernel '{kernel}' faulted on {self._gpu.name} ({error}). {remedy}. Please report this."


def _kernel_of(method: str) -> str:
    return method.partition(",")[0]


def _read_setting() -> set[str]:
    names = {name.strip() for name in os.environ.get(SETTING, "").split(",")} - {""}
    for name in sorted(names):
        if name not in _NAMES and not _SIZED.fullmatch(name):
            raise Unusable(
                f"{SETTING} names {name!r:.80}, which is no kernel. Use any of {', '.join(_NAMES)}, "
                "or one tile, as in 'tile 64'."
            )
    return names
