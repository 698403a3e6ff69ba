"""Qwen2.5-VL: Qwen2 with a vision tower, most of whose layers attend within windows."""

from dataclasses import replace

from quantserve.models.architectures.qwen2 import describe_qwen
from quantserve.models.describe.blocks import MlpSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.multimodal import (
    Tower,
    position_sections,
    text_config,
    text_prefix,
    tower_is_wanted,
    vision_config,
)
from quantserve.models.describe.vision import VisionSpec

NAMES = ("Qwen2_5_VLForConditionalGeneration",)
MODEL_TYPES = ("qwen2_5_vl", "qwen2_5_vl_text")

_PROCESSOR = {
    "size": {"shortest_edge": 4 * 28**2, "longest_edge": 16384 * 28**2},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    text = text_config(config.without("original_max_position_embeddings"))  # transformers does not hand it down
    text = text.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5, max_position_embeddings=32768, max_window_layers=80)
    model = describe_qwen(Decoder(text, inventory, text_prefix(inventory), qkv_bias=True))
    if not tower_is_wanted(config, inventory):
        return model
    axes = tuple(axis for axis, count in enumerate(position_sections(text, [16, 24, 24])) for _ in range(count))
    text.require(len(axes) == len(model.rope.frequencies), "mrope_section", "counts that add up to half a head")
    return replace(model, rope=replace(model.rope, axes=axes), vision=_tower(config, inventory, model.hidden_size))


def _tower(config: Config, inventory: Inventory, text_width: int) -> VisionSpec:
    vision = vision_config(config).with_defaults(depth=32, patch_size=14)
    vision.choice("hidden_act", ("silu", "swish"), "unsupported_activation")
    tower = Tower(config.with_defaults(image_token_id=151655), vision, inventory, layer_norms=False)
    hidden, width = tower.hidden_size, vision.size("intermediate_size", 3420)
    token_side = vision.size("patch_size") * vision.size("spatial_merge_size", 2)
    window = vision.size("window_size", 112, least=token_side) // token_side
    unwindowed = vision.items("fullatt_block_indexes", int, [7, 15, 23, 31])

    def mlp(block: str) -> MlpSpec:
        gate, up = (tower.matrix(f"{block}.mlp.{name}", width, hidden) for name in ("gate_proj", "up_proj"))
        return MlpSpec(gate, up, tower.matrix(f"{block}.mlp.down_proj", hidden, width))

    merger = "merger.ln_q", "merger.mlp.0", "merger.mlp.2"
    return tower.describe(mlp, merger, text_width, _PROCESSOR, lambda layer: None if layer in unwindowed else window)
