"""Finds a model's files, in a folder or on the hub, and reads their headers and configs without torch."""

from quantserve.checkpoint.checkpoint import Checkpoint
from quantserve.checkpoint.locate import fetch_checkpoint, open_checkpoint, open_side_files, read_gguf_keys, side_files
from quantserve.checkpoint.tensors import TensorInfo

__all__ = [
    "Checkpoint",
    "TensorInfo",
    "fetch_checkpoint",
    "open_checkpoint",
    "open_side_files",
    "read_gguf_keys",
    "side_files",
]
