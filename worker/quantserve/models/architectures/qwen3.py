"""Qwen3: Llama with a norm on each query and key head."""

from quantserve.models.architectures.qwen2 import describe_qwen
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec

NAMES = ("Qwen3ForCausalLM",)
MODEL_TYPES = ("qwen3",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=32768)
    bias = config.flag("attention_bias")
    return describe_qwen(Decoder(config, inventory, qkv_bias=bias, out_bias=bias, qk_norm=True))
