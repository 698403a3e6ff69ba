"""Gemma 3: norms after each block too, windows in most layers with a RoPE of their own, and a SigLIP tower."""

import math
from dataclasses import replace
from typing import Any

from quantserve.models.blocks.attention.read import read_alternating_windows, read_attention, read_head_dim, read_window
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec, SublayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import RopeSpec, read_rope
from quantserve.models.describe.wrapper import tower_is_wanted, wrapped_decoder
from quantserve.models.vision.siglip.read import PROJECTOR, TOWER, read_siglip

NAMES = ("Gemma3ForConditionalGeneration", "Gemma3ForCausalLM")
MODEL_TYPES = ("gemma3", "gemma3_text")

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# Published configs leave out every value that is transformers' default.
SHARED_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    model = _language_model(wrapped_decoder(config, inventory))
    if config.has("text_config"):  # only transformers' class for text alone caps the logits
        model = replace(model, logit_soft_cap=None)
    if not tower_is_wanted(config, inventory, TOWER, PROJECTOR):
        return model
    return replace(model, vision=read_siglip(config, inventory, model.hidden_size))


def _language_model(decoder: Decoder) -> ModelSpec:
    config = decoder.config.with_defaults(**SHARED_DEFAULTS, vocab_size=262208, num_hidden_layers=26)
    config = config.if_absent(sliding_window=4096)
    if config.flag("use_bidirectional_attention"):
        why = "quantserve computes only causal attention. Choose another model"
        config.refuse("use_bidirectional_attention", why, "unsupported_architecture")
    if config.has("attn_logit_softcapping"):
        why = "quantserve does not cap attention scores, and no Gemma 3 does. Choose another model"
        config.refuse("attn_logit_softcapping", why, "unsupported_architecture")
    # Without them, the context is max_position_embeddings, which counts the scaling already.
    decoder = replace(decoder, config=config.without(*ROPE_KEYS), activation_key="hidden_activation", norm_offset=1.0)
    full_rope, window_rope = _ropes(config)
    scale, bias = config.number("query_pre_attn_scalar", 256) ** -0.5, config.flag("attention_bias")

    layers = []
    windows = read_alternating_windows(decoder, read_window(config), config.size("sliding_window_pattern", 6))
    for index, window in enumerate(windows):
        module = decoder.layer_module(index)
        attention = read_attention(
            decoder,
            f"{module}.self_attn",
            rope=window_rope if window else full_rope,
            window=window,
            scale=scale,
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
        )
        attention = replace(attention, sees_whole_images=True)
        sublayers = gemma_sublayers(decoder, module, attention, read_mlp(decoder, f"{module}.mlp"))
        layers.append(LayerSpec(index=index, sublayers=sublayers))
    return gemma_model(decoder, layers)


def _ropes(config: Config) -> tuple[RopeSpec, RopeSpec]:
    """Of full attention and of windows. Older configs have two bases, and a scaling for the first alone."""
    head_dim, parameters = read_head_dim(config), config.section("rope_parameters")
    check_rope_by_layer_type(config)
    full = {"rope_theta": config.number("rope_theta", 1e6), **parameters.section("full_attention").values}
    scaling = config.section("rope_scaling").values
    full |= {"rope_type": scaling["type"]} if "type" in scaling else {}
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4), **parameters.section("sliding_attention").values}
    return read_layer_rope(config, full | dict(scaling), head_dim), read_layer_rope(config, local, head_dim)


def check_rope_by_layer_type(config: Config) -> None:
    """transformers passes over a setting that is under neither type of layer."""
    parameters = config.section("rope_parameters")
    for key in parameters.values.keys() - {"full_attention", "sliding_attention"}:
        why = "each type of layer has its own RoPE. Put it under rope_parameters.full_attention"
        parameters.refuse(key, why, "unsupported_rope")


def read_layer_rope(config: Config, settings: dict[str, Any], head_dim: int) -> RopeSpec:
    own = config.without(*ROPE_KEYS, "original_max_position_embeddings").with_values(rope_parameters=settings)
    return read_rope(own, head_dim, types=("default", "linear", "yarn", "proportional"))


def gemma_sublayers(decoder: Decoder, module: str, attention: BlockSpec, mlp: BlockSpec) -> tuple[SublayerSpec, ...]:
    return (
        decoder.sublayer(f"{module}.input_layernorm", attention, f"{module}.post_attention_layernorm"),
        decoder.sublayer(f"{module}.pre_feedforward_layernorm", mlp, f"{module}.post_feedforward_layernorm"),
    )


def gemma_model(decoder: Decoder, layers: list[LayerSpec]) -> ModelSpec:
    config = decoder.config
    soft_cap = config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None
    return replace(decoder.model(layers), embedding_scale=math.sqrt(decoder.hidden_size), logit_soft_cap=soft_cap)
