"""Llama 1 to 3, and the many models that share its layout, such as SmolLM."""

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_windows
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope

NAMES = ("LlamaForCausalLM",)
MODEL_TYPES = ("llama",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config))
    bias = config.flag("attention_bias")
    layers = []
    for index, window in enumerate(read_windows(decoder)):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder, f"{module}.self_attn", rope=rope, window=window, qkv_bias=bias, out_bias=bias
        )
        mlp = read_mlp(decoder, f"{module}.mlp", bias=config.flag("mlp_bias"))
        layers.append(decoder.layer(index, module, attention, mlp))
    return decoder.model(layers)
