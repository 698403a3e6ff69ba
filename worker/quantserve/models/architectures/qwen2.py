"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_windows
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import RopeSpec, read_rope

NAMES = ("Qwen2ForCausalLM",)
MODEL_TYPES = ("qwen2",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768)
    return describe_qwen2(Decoder(config=config, inventory=inventory), read_rope(config, read_head_dim(config)))


def describe_qwen2(decoder: Decoder, rope: RopeSpec) -> ModelSpec:
    layers = []
    for index, window in enumerate(read_qwen_windows(decoder)):
        module = decoder.layer_module(index)
        attention = read_attention(decoder, f"{module}.self_attn", rope=rope, window=window, qkv_bias=True)
        layers.append(decoder.layer(index, module, attention, read_mlp(decoder, f"{module}.mlp")))
    return decoder.model(layers)


def read_qwen_windows(decoder: Decoder) -> list[int | None]:
    """Qwen's configs name a window that is off unless asked for, and then covers only the later layers."""
    config = decoder.config.if_absent(sliding_window=4096)
    if not (config.flag("use_sliding_window") and config.has("sliding_window")):
        return read_windows(decoder)
    return read_windows(decoder, config.size("sliding_window"), config.size("max_window_layers", 28, least=0))
