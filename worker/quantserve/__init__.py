"""Serve quantized language models. Only the names in `__all__` are public; all else may change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from quantserve.errors import QuantServeError

if TYPE_CHECKING:
    from quantserve.replica.engine import Engine

__all__ = ["Engine", "QuantServeError"]


def __getattr__(name: str) -> object:
    # Lazy, because the operator's image has no torch.
    if name == "Engine":
        from quantserve.replica.engine import Engine

        return Engine
    raise AttributeError(f"module 'quantserve' has no attribute {name!r}")
