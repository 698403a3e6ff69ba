"""Ministral 3 and Devstral 2: Mistral whose queries grow with their position."""

from dataclasses import replace
from typing import Any

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_window
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_query_scale, read_rope

NAMES = ("Ministral3ForCausalLM",)
MODEL_TYPES = ("ministral3",)

_ROPE = {"rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_ministral3(Decoder(config=config, inventory=inventory))


def describe_ministral3(decoder: Decoder) -> ModelSpec:
    config = decoder.config.with_defaults(max_position_embeddings=262144, rms_norm_eps=1e-5)
    config = with_mistral_yarn(config, _ROPE).if_absent(head_dim=128, num_key_value_heads=8)
    decoder = replace(decoder, config=config)
    rope = replace(read_rope(config, read_head_dim(config)), query_scale=read_query_scale(config))
    layers = []
    for index in range(decoder.depth):
        module = decoder.layer_module(index)
        attention = read_attention(decoder, f"{module}.self_attn", rope=rope, window=read_window(config))
        layers.append(decoder.layer(index, module, attention, read_mlp(decoder, f"{module}.mlp")))
    return decoder.model(layers)


def with_mistral_yarn(config: Config, own: dict[str, Any]) -> Config:
    """What transformers assumes of a config that has no settings for its RoPE."""
    if config.has("rope_scaling"):
        return config
    shared = {"rope_type": "yarn", "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
    return config.with_defaults(rope_parameters=shared | own)
