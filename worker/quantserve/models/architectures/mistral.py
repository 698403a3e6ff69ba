"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_windows
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope

NAMES = ("MistralForCausalLM", "MinistralForCausalLM")
MODEL_TYPES = ("mistral", "ministral")  # the second is transformers' name for a Mistral with layer_types


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_mistral(Decoder(config=config, inventory=inventory))


def describe_mistral(decoder: Decoder) -> ModelSpec:
    config = decoder.config.with_defaults(max_position_embeddings=131072)
    config = config.if_absent(sliding_window=4096, num_key_value_heads=8)
    decoder = replace(decoder, config=config)
    rope = read_rope(config, read_head_dim(config))
    sliding_window = config.size("sliding_window") if config.has("sliding_window") else None
    layers = []
    for index, window in enumerate(read_windows(decoder, sliding_window)):
        module = decoder.layer_module(index)
        attention = read_attention(decoder, f"{module}.self_attn", rope=rope, window=window)
        layers.append(decoder.layer(index, module, attention, read_mlp(decoder, f"{module}.mlp")))
    return decoder.model(layers)
