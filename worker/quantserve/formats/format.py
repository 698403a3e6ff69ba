"""All that the rest of quantserve knows of one format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantserve.checkpoint import Checkpoint
from quantserve.formats.module import Module
from quantserve.formats.stored import StoredWeight


@dataclass(frozen=True, kw_only=True)
class Format:
    """None of its functions may import torch."""

    method: str
    """The `quant_method` in a checkpoint's config."""

    describe: Callable[[Module], StoredWeight | None]
    """Claims a module's tensors. Returns None if they are not in this format."""

    weight_types: Callable[[Checkpoint], set[str]]
    """What the checkpoint holds, in the words of --quantization, such as int4."""

    aliases: tuple[str, ...] = ()
    """Other values of --quantization that mean this method in vLLM."""

    marker: str | None = None
    """The last part of a tensor's name that shows a module to be quantized, where the dtype of `weight` does not."""

    unsupported_feature: Callable[[dict[str, Any]], str | None] | None = None
    """Names anything in the quantization settings that cannot be served."""

    check_samples: Callable[[Checkpoint], None] | None = None
    """Reads a few bytes, to raise before the download what loading would raise after it. Gets every checkpoint."""

    may_quantize_only_kv_cache: bool = False
    """Whether its settings may stand over float weights, if they name no weight type."""
