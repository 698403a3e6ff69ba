"""The NVIDIA backend: Triton kernels, cuBLAS where it wins, and CUDA graphs."""

from quantserve_kernels.cuda.ops import TritonOps

__all__ = ["TritonOps"]
