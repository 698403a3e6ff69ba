"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and often with LongRoPE."""

from quantserve.models.blocks.attention.read import read_attention, read_head_dim, read_window
from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope, rope_settings, rope_type

NAMES = ("Phi3ForCausalLM",)
MODEL_TYPES = ("phi3",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    config = _with_longrope_by_its_name(config)
    decoder = Decoder(config=config, inventory=inventory)
    rope = read_rope(config, read_head_dim(config), partial=True, types=("default", "longrope"))
    layers = []
    for index in range(decoder.depth):
        module = decoder.layer_module(index)
        attention = read_attention(decoder, f"{module}.self_attn", rope=rope, window=read_window(config), fused=True)
        layers.append(decoder.layer(index, module, attention, _read_mlp(decoder, f"{module}.mlp")))
    return decoder.model(layers)


def _with_longrope_by_its_name(config: Config) -> Config:
    """The first releases called it su or yarn."""
    settings = rope_settings(config)
    if rope_type(settings) not in ("su", "yarn"):
        return config
    return config.without("rope_scaling").with_values(rope_parameters={**settings.values, "rope_type": "longrope"})


def _read_mlp(decoder: Decoder, module: str) -> MlpSpec:
    inventory, hidden, width = decoder.inventory, decoder.hidden_size, decoder.config.size("intermediate_size")
    gate_up = inventory.matrix(f"{module}.gate_up_proj", 2 * width, hidden)
    return MlpSpec(
        gate=gate_up.take(range(width)),
        up=gate_up.take(range(width, 2 * width)),
        down=inventory.matrix(f"{module}.down_proj", hidden, width),
        activation=decoder.activation,
    )
