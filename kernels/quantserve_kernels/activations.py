"""The activation functions that every backend computes. No torch, so that a model's description can name one."""

from dataclasses import dataclass
from enum import IntEnum


class Activation(IntEnum):
    """Numbered as in cpu/csrc/kernels/activation.h."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    SIGMOID = 3
    RELU_SQUARED = 4


@dataclass(frozen=True, kw_only=True)
class ClampedSwiglu:
    """gpt-oss's gate: `g * sigmoid(alpha * g) * (u + 1)`, with g at most `limit` and u within `limit` of zero."""

    alpha: float
    limit: float
