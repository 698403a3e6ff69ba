"""Qwen3: Llama with a norm on each query and key head."""

from collections.abc import Callable, Sequence

from quantserve.models.architectures.qwen2 import read_qwen_windows
from quantserve.models.blocks.attention.read import read_attention, read_head_dim
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import RopeSpec, read_rope

NAMES = ("Qwen3ForCausalLM",)
MODEL_TYPES = ("qwen3",)


# It takes the number that a layer has in its tensors' names, and the block's module.
ReadFeedForward = Callable[[Decoder, int, str], BlockSpec]


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(head_dim=128, max_position_embeddings=32768)
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config))
    return describe_qwen3(decoder, rope, read_qwen_windows(decoder), read_plain_mlp)


def describe_qwen3(
    decoder: Decoder, rope: RopeSpec, windows: Sequence[int | None], read_feed_forward: ReadFeedForward
) -> ModelSpec:
    bias = decoder.config.flag("attention_bias")
    layers = []
    for index, window in enumerate(windows):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder, f"{module}.self_attn", rope=rope, window=window, qkv_bias=bias, out_bias=bias, qk_norm=True
        )
        layers.append(decoder.layer(index, module, attention, read_feed_forward(decoder, index, f"{module}.mlp")))
    return decoder.model(layers)


def read_plain_mlp(decoder: Decoder, number: int, module: str) -> BlockSpec:
    return read_mlp(decoder, module)
