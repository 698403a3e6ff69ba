"""Finds a model's files, in a folder, on the hub or in a store, and reads their headers and configs without torch."""

from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.locate import (
    fetch_checkpoint,
    open_adapter,
    open_checkpoint,
    open_files,
    open_side_files,
    read_gguf_keys,
    side_files,
)
from quantserve.checkpoint.tensors import TensorInfo

__all__ = [
    "Checkpoint",
    "TensorInfo",
    "fetch_checkpoint",
    "open_adapter",
    "open_checkpoint",
    "open_files",
    "open_side_files",
    "read_gguf_keys",
    "side_files",
]
