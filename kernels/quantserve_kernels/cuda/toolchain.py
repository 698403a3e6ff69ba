"""Triton builds C modules while it runs, and loads them from its cache. This names what that lacks."""

from __future__ import annotations

import atexit
import logging
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import triton

from quantserve_kernels.ops import Unusable

log = logging.getLogger(__name__)


def start_triton() -> Any:
    """Triton's driver, whose first use builds such a module."""
    _choose_cache()
    try:
        return triton.runtime.driver.active
    except (RuntimeError, OSError, ImportError, AssertionError, subprocess.CalledProcessError) as error:
        raise Unusable(_why_no_build(error)) from error


def _choose_cache() -> None:
    """A volume that cannot hold programs costs only the time to compile again."""
    folder = triton.knobs.cache.dir
    fault = _why_no_cache(folder)
    if fault is None:
        return
    if _why_no_cache(os.environ.get("TMPDIR", "/tmp")):
        raise Unusable(
            f"Triton loads what it compiles from {folder}, which {fault}. Set TRITON_CACHE_DIR to a folder that can "
            "be written and allows execution; with Docker, use `--tmpfs /tmp:exec`."
        )
    log.warning("Kernels are compiled at every start, since %s %s. Set TRITON_CACHE_DIR.", folder, fault)
    triton.knobs.cache.dir = tempfile.mkdtemp(prefix="triton-")
    atexit.register(shutil.rmtree, triton.knobs.cache.dir, ignore_errors=True)


def _why_no_cache(folder: str) -> str | None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return "is mounted noexec"
    return None


def _why_no_build(error: Exception) -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(compilers)}. Install gcc, or set CC."
    headers = sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        return f"Triton needs Python.h, which is not in {headers}. Install Python's headers, such as python3-dev."
    if isinstance(error, AssertionError) and "libcuda" in str(error):
        return "Triton did not find libcuda.so.1. Run ldconfig, or set TRITON_LIBCUDA_PATH to its folder."
    return f"Triton could not build its launcher: {error} Check that the C library's headers (libc6-dev) are installed."
