"""Granite, dense: Llama with multipliers on the embeddings, attention scores, blocks' outputs and logits."""

from collections.abc import Callable
from dataclasses import replace

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_windows
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope

NAMES = ("GraniteForCausalLM",)
MODEL_TYPES = ("granite",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_granite(config, inventory, _read_mlp)


def _read_mlp(decoder: Decoder, layer: str) -> BlockSpec:
    return read_mlp(decoder, f"{layer}.mlp", bias=decoder.config.flag("mlp_bias"))


def describe_granite(
    config: Config, inventory: Inventory, read_feed_forward: Callable[[Decoder, str], BlockSpec]
) -> ModelSpec:
    decoder = Decoder(config=config, inventory=inventory, residual_scale=config.number("residual_multiplier", 1))
    rope = read_rope(config, read_head_dim(config))
    config = config.if_absent(attention_multiplier=1)  # null means the usual scale
    scale = config.number("attention_multiplier") if config.has("attention_multiplier") else None
    bias = config.flag("attention_bias")
    layers = []
    for index, window in enumerate(read_windows(decoder)):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder, f"{module}.self_attn", rope=rope, window=window, scale=scale, qkv_bias=bias, out_bias=bias
        )
        layers.append(decoder.layer(index, module, attention, read_feed_forward(decoder, module)))
    return replace(
        decoder.model(layers),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
