"""Every op in plain torch: the definition that the fast backends are tested against."""

from quantserve_kernels.reference.ops import ReferenceOps

__all__ = ["ReferenceOps"]
