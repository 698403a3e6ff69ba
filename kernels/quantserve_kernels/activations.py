"""The activation functions that every backend computes. No torch, so that a model's description can name one."""

from enum import IntEnum


class Activation(IntEnum):
    """Numbered as in cpu/csrc/kernels/activation.h."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    SIGMOID = 3
