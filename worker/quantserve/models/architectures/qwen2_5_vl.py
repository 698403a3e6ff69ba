"""Qwen2.5-VL: Qwen2 with a vision tower, most of whose layers attend within windows."""

from dataclasses import replace

from quantserve.models.architectures.qwen2 import describe_qwen2
from quantserve.models.blocks.attention.read import read_head_dim
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope
from quantserve.models.describe.wrapper import tower_is_wanted, wrapped_decoder
from quantserve.models.vision.qwen.positions import with_consecutive_axes
from quantserve.models.vision.qwen.read import TOWER, read_qwen2_5_tower

NAMES = ("Qwen2_5_VLForConditionalGeneration",)
MODEL_TYPES = ("qwen2_5_vl", "qwen2_5_vl_text")

_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_position_embeddings": 32768, "max_window_layers": 80}


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    config = config.without("original_max_position_embeddings")  # transformers does not hand it down
    decoder = wrapped_decoder(config, inventory, tied_by_default=False)
    text = decoder.config.with_defaults(**_DEFAULTS)
    decoder = replace(decoder, config=text)
    rope = read_rope(text, read_head_dim(text))
    if not tower_is_wanted(config, inventory, TOWER):
        return describe_qwen2(decoder, rope)
    model = describe_qwen2(decoder, with_consecutive_axes(rope, text, [16, 24, 24]))
    config = config.with_defaults(image_token_id=151655)
    return replace(model, vision=read_qwen2_5_tower(config, inventory, model.hidden_size))
