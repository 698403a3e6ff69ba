"""A GGUF file's keys and tensors, as transformers would have them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from quantserve.checkpoint.files import Files
from quantserve.checkpoint.tensors import TensorInfo


def translate(
    keys: Mapping[str, Any], stored: Mapping[str, TensorInfo], files: Files
) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The config, and the tensors by the names that the families ask for. Raises CheckpointError.

    `stored` has the tensors of every file of a split set, by GGUF's names, with their dimensions outermost first.
    `files` serves to read RoPE's factors, which are tensors here and numbers in a config.
    """
    raise NotImplementedError
