"""A GGUF file's keys and tensors, as transformers would have them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from quantserve.checkpoint.files import Files
from quantserve.checkpoint.gguf.families import find_family
from quantserve.checkpoint.gguf.renaming import rename
from quantserve.checkpoint.gguf.stored_model import StoredModel
from quantserve.checkpoint.tensors import TensorInfo


def translate(
    keys: Mapping[str, Any], tensors: Mapping[str, TensorInfo], files: Files
) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The config, and the tensors by the names that the families ask for.

    `tensors` has those of every file of a split set. `files` serves to read RoPE's factors, which are tensors
    here and numbers in a config. A key of the architecture or a tensor that its family leaves unread is refused.
    """
    family = find_family(keys.get("general.architecture"))
    stored = StoredModel(keys, tensors, files)
    config, names = family.read(stored)
    stored.refuse_unread_keys()
    return config, rename(stored, names)
