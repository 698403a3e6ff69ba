"""Qwen3.5: Gated DeltaNet with gated attention every few layers, an MTP head and a vision tower."""

import math
from dataclasses import replace

from quantserve.models.describe.blocks import DeltaNetSpec, MlpSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec, MtpSpec
from quantserve.models.describe.multimodal import (
    Tower,
    position_sections,
    text_config,
    text_prefix,
    tower_is_wanted,
    vision_config,
)
from quantserve.models.describe.vision import VisionSpec

NAMES = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
MODEL_TYPES = ("qwen3_5", "qwen3_5_text")

_PROCESSOR = {
    "size": {"shortest_edge": 64 * 32**2, "longest_edge": 16384 * 32**2},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    text = text_config(config).with_defaults(head_dim=256, max_position_embeddings=32768)
    text = text.if_absent(partial_rotary_factor=0.25)
    text.require(text.flag("attn_output_gate", True), "attn_output_gate", "true")
    bias = text.flag("attention_bias")
    decoder = Decoder(
        text,
        inventory,
        text_prefix(inventory),
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        gated_attention=True,
        partial_rope=True,
        norm_offset=1.0,
    )
    kinds, interval = ("linear_attention", "full_attention"), text.size("full_attention_interval", 4)
    usual = [kinds[(index + 1) % interval == 0] for index in range(decoder.depth)]
    layers = []
    for index, kind in enumerate(decoder.layer_types(kinds, usual)):
        module = f"{decoder.prefix}.layers.{index}"
        mixer = decoder.attention(module) if kind == "full_attention" else _delta_net(decoder, f"{module}.linear_attn")
        layers.append(decoder.layer(index, module, mixer))
    model = replace(decoder.model(layers), mtp=_mtp(decoder))
    if not tower_is_wanted(config, inventory):
        return model
    sections = position_sections(text, [11, 11, 10])
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(len(model.rope.frequencies)))
    return replace(model, rope=replace(model.rope, axes=axes), vision=_tower(config, inventory, model.hidden_size))


def _delta_net(decoder: Decoder, module: str) -> DeltaNetSpec:
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    heads, key_heads = config.size("linear_num_value_heads", 32), config.size("linear_num_key_heads", 16)
    config.require(heads % key_heads == 0, "linear_num_key_heads", "a divisor of linear_num_value_heads")
    key_dim, value_dim = config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128)
    keys, values = key_heads * key_dim, heads * value_dim
    channels = 2 * keys + values
    parts = range(keys), range(keys, 2 * keys), range(2 * keys, channels)
    qkv = inventory.matrix(f"{module}.in_proj_qkv", channels, hidden)
    kernel = inventory.vector(f"{module}.conv1d.weight", channels, 1, config.size("linear_conv_kernel_dim", 4, least=2))
    return DeltaNetSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        qkv=tuple(map(qkv.take, parts)),
        convolution=tuple(map(kernel.take, parts)),
        z=inventory.matrix(f"{module}.in_proj_z", values, hidden),
        a=inventory.matrix(f"{module}.in_proj_a", heads, hidden, quantize=False),
        b=inventory.matrix(f"{module}.in_proj_b", heads, hidden, quantize=False),
        a_log=inventory.vector(f"{module}.A_log", heads),
        dt_bias=inventory.vector(f"{module}.dt_bias", heads),
        norm=replace(decoder.norm(f"{module}.norm", value_dim), offset=0.0),
        out=inventory.matrix(f"{module}.out_proj", hidden, values),
    )


def _mtp(decoder: Decoder) -> MtpSpec | None:
    inventory, hidden = decoder.inventory, decoder.hidden_size
    if not (inventory.wants_mtp and inventory.holds("mtp")):
        inventory.skip("mtp")
        return None
    return MtpSpec(
        embedding_norm=decoder.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=decoder.norm("mtp.pre_fc_norm_hidden"),
        join=inventory.matrix("mtp.fc", hidden, 2 * hidden),
        layer=decoder.layer(decoder.depth, "mtp.layers.0", decoder.attention("mtp.layers.0")),
        norm=decoder.norm("mtp.norm"),
    )


def _tower(config: Config, inventory: Inventory, text_width: int) -> VisionSpec:
    vision = vision_config(config).with_defaults(depth=27, hidden_size=1152, patch_size=16)
    activation = vision.choice("hidden_act", ("gelu_pytorch_tanh", "gelu"), "unsupported_activation")
    tower = Tower(config.with_defaults(image_token_id=248056), vision, inventory, layer_norms=True)
    hidden, width = tower.hidden_size, vision.size("intermediate_size", 4304)
    positions = vision.size("num_position_embeddings", 2304)
    vision.require(math.isqrt(positions) ** 2 == positions, "num_position_embeddings", "a square")

    def mlp(block: str) -> MlpSpec:
        up = tower.matrix(f"{block}.mlp.linear_fc1", width, hidden)
        down = tower.matrix(f"{block}.mlp.linear_fc2", hidden, width)
        return MlpSpec(None, up, down, "none" if activation == "gelu" else "tanh")

    return replace(
        tower.describe(mlp, ("merger.norm", "merger.linear_fc1", "merger.linear_fc2"), text_width, _PROCESSOR),
        patch_bias=tower.vector("patch_embed.proj.bias", hidden),
        positions=tower.vector("pos_embed.weight", positions, hidden),
    )
