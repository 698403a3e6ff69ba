"""Read Gemma 4's tower from a config and a checkpoint."""

from __future__ import annotations

from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.rope import rope_settings
from quantserve.models.describe.wrapper import find_module
from quantserve.models.vision.gemma4.images import read_gemma4_images
from quantserve.models.vision.gemma4.spec import (
    ClippedSpec,
    Gemma4AttentionSpec,
    Gemma4LayerSpec,
    Gemma4MlpSpec,
    Gemma4TowerSpec,
)
from quantserve.models.vision.layer_specs import VisionNormSpec

TOWER, PROJECTOR = "vision_tower", "embed_vision"

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
}


def read_gemma4_tower(config: Config, inventory: Inventory, text_width: int) -> Gemma4TowerSpec:
    vision = config.section("vision_config").with_defaults(**_DEFAULTS)
    hidden, places = vision.size("hidden_size"), vision.size("position_embedding_size")
    # A thin picture has all its tokens in one row.
    images = read_gemma4_images(config, vision, inventory, most_tokens=places // vision.size("pooling_kernel_size"))
    tower, projector = find_module(inventory, TOWER), find_module(inventory, PROJECTOR)

    standardization = None
    if vision.flag("standardize"):
        standardization = inventory.vector(f"{tower}.std_bias", hidden), inventory.vector(f"{tower}.std_scale", hidden)
    modules = [f"{tower}.encoder.layers.{index}" for index in range(vision.size("num_hidden_layers", most=1024))]
    patch_values = 3 * images.patch_size**2
    return Gemma4TowerSpec(
        images=images,
        patch_projection=inventory.matrix(f"{tower}.patch_embedder.input_proj", hidden, patch_values, quantize=False),
        position_table=inventory.vector(f"{tower}.patch_embedder.position_embedding_table", 2, places, hidden),
        rope_theta=rope_settings(vision).number("rope_theta", 100, above=1),
        layers=tuple(_read_layer(vision, inventory, module) for module in modules),
        standardization=standardization,
        token_norm_eps=vision.number("rms_norm_eps", most=1),
        projection=inventory.matrix(f"{projector}.embedding_projection", text_width, hidden, quantize=False),
    )


def _read_layer(vision: Config, inventory: Inventory, module: str) -> Gemma4LayerSpec:
    hidden, width = vision.size("hidden_size"), vision.size("intermediate_size")
    heads, head_dim = vision.size("num_attention_heads"), vision.size("head_dim")
    vision.require(vision.size("num_key_value_heads") == heads, "num_key_value_heads", "num_attention_heads")
    vision.require(head_dim % 4 == 0, "head_dim", "a multiple of four")
    eps = vision.number("rms_norm_eps", most=1)

    def norm(name: str, size: int = hidden) -> VisionNormSpec:
        return VisionNormSpec(weight=inventory.vector(f"{module}.{name}.weight", size), bias=None, eps=eps)

    def linear(name: str, rows: int, columns: int) -> ClippedSpec:
        return _read_clipped(vision, inventory, f"{module}.{name}", rows, columns)

    attention = Gemma4AttentionSpec(
        q=linear("self_attn.q_proj", heads * head_dim, hidden),
        k=linear("self_attn.k_proj", heads * head_dim, hidden),
        v=linear("self_attn.v_proj", heads * head_dim, hidden),
        out=linear("self_attn.o_proj", hidden, heads * head_dim),
        q_norm=norm("self_attn.q_norm", head_dim),
        k_norm=norm("self_attn.k_norm", head_dim),
        v_norm_eps=eps,
    )
    mlp = Gemma4MlpSpec(
        gate=linear("mlp.gate_proj", width, hidden),
        up=linear("mlp.up_proj", width, hidden),
        down=linear("mlp.down_proj", hidden, width),
        activation=read_activation(vision, "hidden_activation"),
    )
    return Gemma4LayerSpec(
        norm_before_attention=norm("input_layernorm"),
        attention=attention,
        norm_after_attention=norm("post_attention_layernorm"),
        norm_before_mlp=norm("pre_feedforward_layernorm"),
        mlp=mlp,
        norm_after_mlp=norm("post_feedforward_layernorm"),
    )


def _read_clipped(vision: Config, inventory: Inventory, module: str, rows: int, columns: int) -> ClippedSpec:
    matrix = inventory.matrix(f"{module}.linear", rows, columns, quantize=False)
    if not vision.flag("use_clipped_linears"):
        return ClippedSpec(matrix=matrix)
    return ClippedSpec(
        matrix=matrix,
        input_bounds=(inventory.scalar(f"{module}.input_min"), inventory.scalar(f"{module}.input_max")),
        output_bounds=(inventory.scalar(f"{module}.output_min"), inventory.scalar(f"{module}.output_max")),
    )
