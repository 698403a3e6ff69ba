"""The scales that some checkpoints store for an fp8 KV cache."""

from __future__ import annotations

import math

from quantserve.checkpoint import Checkpoint
from quantserve.errors import CheckpointError

# Under the attention module, the best first. The last pair is one scale for both, from older FP8 checkpoints.
_SCALE_PAIRS = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("kv_scale", "kv_scale"),
)
# These round activations that stay unrounded here.
_UNUSED = (
    "q_scale",
    "q_proj.q_scale",
    "prob_scale",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
    "k_proj.k_bias",
    "v_proj.v_bias",
)
_NAMES = frozenset(_UNUSED).union(*_SCALE_PAIRS)


def kv_scale_tensors(checkpoint: Checkpoint, attention: str) -> frozenset[str]:
    """The stored tensors that concern only this attention module's cache."""
    return frozenset(name for suffix in _NAMES if (name := f"{attention}.{suffix}") in checkpoint.tensors)


def is_kv_scale(name: str) -> bool:
    """Whether a tensor under a projection belongs to the cache instead."""
    return ".".join(name.split(".")[-2:]) in _NAMES


def kv_scales(checkpoint: Checkpoint, attention: str) -> tuple[float, float] | None:
    """What keys and values are divided by. Of scales for each head the largest serves, since it clips nothing."""
    for pair in _SCALE_PAIRS:
        key, value = (f"{attention}.{suffix}" for suffix in pair)
        if key in checkpoint.tensors and value in checkpoint.tensors:
            return _scale(checkpoint, key), _scale(checkpoint, value)
    return None


def _scale(checkpoint: Checkpoint, name: str) -> float:
    scale = max(checkpoint.read(name).float().flatten().tolist(), default=0.0)
    if not 0 < scale < math.inf:
        raise CheckpointError.of("corrupt_tensor", f"{name} is {scale}, which is no scale. Use --kv-cache-dtype auto.")
    return scale
