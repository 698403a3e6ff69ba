"""Granite, dense: Llama with multipliers on the embeddings, attention scores, blocks' outputs and logits."""

from dataclasses import replace

from quantserve.models.blocks.attention.spec import read_attention, read_head_dim, read_windows
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope

NAMES = ("GraniteForCausalLM",)
MODEL_TYPES = ("granite",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    decoder = Decoder(config=config, inventory=inventory, residual_scale=config.number("residual_multiplier", 1))
    rope = read_rope(config, read_head_dim(config))
    scale = config.number("attention_multiplier", 1)
    bias = config.flag("attention_bias")
    layers = []
    for index, window in enumerate(read_windows(decoder)):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder, f"{module}.self_attn", rope=rope, window=window, scale=scale, qkv_bias=bias, out_bias=bias
        )
        mlp = read_mlp(decoder, f"{module}.mlp", bias=config.flag("mlp_bias"))
        layers.append(decoder.layer(index, module, attention, mlp))
    return replace(
        decoder.model(layers),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )
