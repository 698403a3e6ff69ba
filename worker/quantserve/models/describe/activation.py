"""Activation functions, by transformers' names for them."""

from quantserve.models.describe.config import Config
from quantserve_kernels.activations import Activation

_BY_NAME = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu2": Activation.RELU_SQUARED,
}


def read_activation(config: Config, key: str = "hidden_act") -> Activation:
    """SiLU if the config names none."""
    return _BY_NAME[config.choice(key, tuple(_BY_NAME), "unsupported_activation")]
