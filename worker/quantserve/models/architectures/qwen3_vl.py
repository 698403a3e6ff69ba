"""Qwen3-VL: Qwen3 with a vision tower, some of whose inner layers feed the first layers of the text (deepstack)."""

from dataclasses import replace

from quantserve.models.architectures.qwen3 import ReadFeedForward, describe_qwen3, read_plain_mlp
from quantserve.models.blocks.attention.read import read_head_dim
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import read_rope
from quantserve.models.describe.wrapper import tower_is_wanted, wrapped_decoder
from quantserve.models.vision.qwen.positions import with_interleaved_axes
from quantserve.models.vision.qwen.read import TOWER, read_qwen3_tower

NAMES = ("Qwen3VLForConditionalGeneration",)
MODEL_TYPES = ("qwen3_vl",)


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    decoder = wrapped_decoder(config, inventory, tied_by_default=False)
    decoder = replace(decoder, config=decoder.config.with_defaults(head_dim=128))
    return describe_qwen3_vl(config, decoder, read_plain_mlp)


def describe_qwen3_vl(config: Config, decoder: Decoder, read_feed_forward: ReadFeedForward) -> ModelSpec:
    text = decoder.config.with_defaults(rope_theta=5e5, max_position_embeddings=128000)
    decoder = replace(decoder, config=text)
    rope = read_rope(text, read_head_dim(text))
    windows = [None] * decoder.depth
    if not tower_is_wanted(config, decoder.inventory, TOWER):
        return describe_qwen3(decoder, rope, windows, read_feed_forward)
    model = describe_qwen3(decoder, with_interleaved_axes(rope, text, [24, 20, 20]), windows, read_feed_forward)
    config = config.with_defaults(image_token_id=151655)
    return replace(model, vision=read_qwen3_tower(config, decoder.inventory, model.hidden_size, deepstack=True))
