"""Mistral: Llama with a sliding window."""

from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec

NAMES = ("MistralForCausalLM",)
MODEL_TYPES = ("mistral", "ministral")  # the second is transformers' name for a Mistral with layer_types


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=131072)
    config = config.if_absent(sliding_window=4096, num_key_value_heads=8)
    decoder = Decoder(config, inventory)
    window = config.size("sliding_window") if config.has("sliding_window") else None
    return decoder.model(decoder.attention_layers(window))
