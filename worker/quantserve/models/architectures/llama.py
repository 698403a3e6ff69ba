"""Llama 1 to 3, and the many models that share its layout, such as SmolLM."""

from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec

NAMES = ("LlamaForCausalLM",)
MODEL_TYPES = ("llama",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    bias = config.flag("attention_bias")
    decoder = Decoder(config, inventory, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias"))
    return decoder.model(decoder.attention_layers())
