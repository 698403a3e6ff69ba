"""The CPU backend: the ops as calls into a small threaded C extension. Importing it fails if that is not built."""

from quantserve_kernels.cpu.ops import NativeOps

__all__ = ["NativeOps"]
