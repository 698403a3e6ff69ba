"""Qwen2.5-VL: Qwen2 with a vision tower, most of whose layers attend within windows."""

from dataclasses import replace

from quantserve.models.architectures.qwen2 import describe_qwen2
from quantserve.models.blocks.attention.read import read_head_dim
from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import RopeSpec, read_rope
from quantserve.models.vision.qwen import (
    TowerReader,
    position_sections,
    text_config,
    text_prefix,
    tower_is_wanted,
    vision_config,
)
from quantserve.models.vision.spec import VisionSpec
from quantserve_kernels.activations import Activation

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
    decoder = Decoder(config=text, inventory=inventory, prefix=text_prefix(inventory))
    rope = read_rope(text, read_head_dim(text))
    if not tower_is_wanted(config, inventory):
        return describe_qwen2(decoder, rope)
    model = describe_qwen2(decoder, _with_axes(rope, text))
    return replace(model, vision=_tower(config, inventory, model.hidden_size))


def _with_axes(rope: RopeSpec, text: Config) -> RopeSpec:
    """The first frequencies follow time, the next height and the last width."""
    time, height, width = position_sections(text, [16, 24, 24])
    if time + height + width != len(rope.frequencies):
        text.require(False, "mrope_section", "counts that add up to half a head")
        return rope
    return replace(rope, axes=(0,) * time + (1,) * height + (2,) * width)


def _tower(config: Config, inventory: Inventory, text_width: int) -> VisionSpec:
    config = config.with_defaults(image_token_id=151655)
    vision = vision_config(config).with_defaults(depth=32, patch_size=14)
    tower = TowerReader(config=config, vision=vision, inventory=inventory, layer_norms=False)
    hidden, width = tower.hidden_size, vision.size("intermediate_size", 3420)
    token_side = vision.size("patch_size") * vision.size("spatial_merge_size", 2)
    window_side = vision.size("window_size", 112, least=token_side) // token_side
    unwindowed = vision.items("fullatt_block_indexes", int, [7, 15, 23, 31])

    layers = []
    for index in range(tower.depth):
        mlp = MlpSpec(
            gate=tower.matrix(f"blocks.{index}.mlp.gate_proj", width, hidden),
            up=tower.matrix(f"blocks.{index}.mlp.up_proj", width, hidden),
            down=tower.matrix(f"blocks.{index}.mlp.down_proj", hidden, width),
            activation=read_activation(vision),
        )
        layers.append(tower.layer(index, mlp, None if index in unwindowed else window_side))
    merger = MlpSpec(
        up=tower.matrix("merger.mlp.0", tower.merged_size, tower.merged_size),
        down=tower.matrix("merger.mlp.2", text_width, tower.merged_size),
        activation=Activation.GELU,
    )
    return tower.describe(layers, tower.norm("merger.ln_q"), merger, text_width, _PROCESSOR)
