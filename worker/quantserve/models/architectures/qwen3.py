"""Qwen3: Llama with a norm on each query and key head."""

from quantserve.models.architectures.qwen2 import read_qwen_windows
from quantserve.models.blocks.attention.read import read_attention, read_head_dim
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope

NAMES = ("Qwen3ForCausalLM",)
MODEL_TYPES = ("qwen3",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=32768)
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config))
    bias = config.flag("attention_bias")
    layers = []
    for index, window in enumerate(read_qwen_windows(decoder)):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder, f"{module}.self_attn", rope=rope, window=window, qkv_bias=bias, out_bias=bias, qk_norm=True
        )
        layers.append(decoder.layer(index, module, attention, read_mlp(decoder, f"{module}.mlp")))
    return decoder.model(layers)
