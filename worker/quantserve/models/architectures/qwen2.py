"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec

NAMES = ("Qwen2ForCausalLM",)
MODEL_TYPES = ("qwen2",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_qwen(Decoder(config.with_defaults(max_position_embeddings=32768), inventory, qkv_bias=True))


def describe_qwen(decoder: Decoder) -> ModelSpec:
    """Qwen's configs name a window that is off unless asked for, and then covers only the later layers."""
    config = decoder.config.if_absent(sliding_window=4096)
    if not (config.flag("use_sliding_window") and config.has("sliding_window")):
        return decoder.model(decoder.attention_layers())
    first_windowed = config.size("max_window_layers", 28, least=0)
    return decoder.model(decoder.attention_layers(config.size("sliding_window"), first_windowed))
