"""Qwen3.5: Gated DeltaNet with gated attention every few layers, an MTP head and a vision tower."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from quantserve.models.blocks.attention.read import read_attention, read_head_dim
from quantserve.models.blocks.delta_net.read import read_delta_net
from quantserve.models.blocks.mlp.spec import MlpSpec, read_mlp
from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec, LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.mtp import MtpSpec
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

NAMES = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
MODEL_TYPES = ("qwen3_5", "qwen3_5_text")

_PROCESSOR = {
    "size": {"shortest_edge": 64 * 32**2, "longest_edge": 16384 * 32**2},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}

# It takes the number that a layer has in its tensors' names, and the block's module.
ReadFeedForward = Callable[[Decoder, int, str], BlockSpec]


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    return describe_qwen3_5(config, inventory, lambda decoder, _, module: read_mlp(decoder, module))


def describe_qwen3_5(config: Config, inventory: Inventory, read_feed_forward: ReadFeedForward) -> ModelSpec:
    decoder = read_hybrid_decoder(text_config(config), inventory, text_prefix(inventory))
    text = decoder.config
    rope = read_rope(text, read_head_dim(text), partial=True)
    if not tower_is_wanted(config, inventory):
        return Hybrid(decoder=decoder, rope=rope, read_feed_forward=read_feed_forward).model()
    model = Hybrid(decoder=decoder, rope=_with_axes(rope, text), read_feed_forward=read_feed_forward).model()
    return replace(model, vision=_tower(config, inventory, model.hidden_size))


def read_hybrid_decoder(text: Config, inventory: Inventory, prefix: str) -> Decoder:
    text = text.with_defaults(head_dim=256, max_position_embeddings=32768).if_absent(partial_rotary_factor=0.25)
    text.require(text.flag("attn_output_gate", True), "attn_output_gate", "true")
    return Decoder(config=text, inventory=inventory, prefix=prefix, norm_offset=1.0)


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    """Reads the language model and its MTP head, which Qwen3.5-MoE and Qwen3-Next share but for their blocks."""

    decoder: Decoder
    rope: RopeSpec
    read_feed_forward: ReadFeedForward
    interleaved: bool = False  # as `read_delta_net` takes it

    def model(self) -> ModelSpec:
        layers = []
        for index, kind in enumerate(self._layer_types()):
            layers.append(self._layer(index, self.decoder.layer_module(index), kind))
        return replace(self.decoder.model(layers), mtp=self._mtp())

    def _layer_types(self) -> list[str]:
        decoder = self.decoder
        interval = decoder.config.size("full_attention_interval", 4)
        usual = ["linear_attention"] * decoder.depth
        for index in range(interval - 1, decoder.depth, interval):
            usual[index] = "full_attention"
        return decoder.layer_types(("linear_attention", "full_attention"), usual)

    def _layer(self, number: int, module: str, kind: str) -> LayerSpec:
        decoder = self.decoder
        mixer: BlockSpec
        if kind == "full_attention":
            bias = decoder.config.flag("attention_bias")
            mixer = read_attention(
                decoder, f"{module}.self_attn", rope=self.rope, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True
            )
        else:
            mixer = read_delta_net(decoder, f"{module}.linear_attn", interleaved=self.interleaved)
        return decoder.layer(number, module, mixer, self.read_feed_forward(decoder, number, f"{module}.mlp"))

    def _mtp(self) -> MtpSpec | None:
        decoder = self.decoder
        inventory, hidden = decoder.inventory, decoder.hidden_size
        if not (inventory.wants_mtp and inventory.holds("mtp")):
            inventory.skip("mtp")
            return None
        return MtpSpec(
            embedding_norm=decoder.norm("mtp.pre_fc_norm_embedding"),
            hidden_norm=decoder.norm("mtp.pre_fc_norm_hidden"),
            join=inventory.matrix("mtp.fc", hidden, 2 * hidden),
            layer=replace(self._layer(0, "mtp.layers.0", "full_attention"), index=decoder.depth),
            norm=decoder.norm("mtp.norm"),
        )


def _with_axes(rope: RopeSpec, text: Config) -> RopeSpec:
    """The frequencies follow time, height and width in turn. Once an axis has had its count, time takes its turns."""
    sections = position_sections(text, [11, 11, 10])
    axes = []
    for pair in range(len(rope.frequencies)):
        turn, axis = divmod(pair, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return replace(rope, axes=tuple(axes))


def _tower(config: Config, inventory: Inventory, text_width: int) -> VisionSpec:
    config = config.with_defaults(image_token_id=248056)
    vision = vision_config(config)
    vision = vision.with_defaults(depth=27, hidden_size=1152, patch_size=16, hidden_act="gelu_pytorch_tanh")
    tower = TowerReader(config=config, vision=vision, inventory=inventory, layer_norms=True)
    hidden, width = tower.hidden_size, vision.size("intermediate_size", 4304)
    positions = vision.size("num_position_embeddings", 2304)
    vision.require(math.isqrt(positions) ** 2 == positions, "num_position_embeddings", "a square")

    layers = []
    for index in range(tower.depth):
        mlp = MlpSpec(
            up=tower.matrix(f"blocks.{index}.mlp.linear_fc1", width, hidden),
            down=tower.matrix(f"blocks.{index}.mlp.linear_fc2", hidden, width),
            activation=read_activation(vision),
        )
        layers.append(tower.layer(index, mlp))
    merger = MlpSpec(
        up=tower.matrix("merger.linear_fc1", tower.merged_size, tower.merged_size),
        down=tower.matrix("merger.linear_fc2", text_width, tower.merged_size),
        activation=Activation.GELU,
    )
    return replace(
        tower.describe(layers, tower.norm("merger.norm"), merger, text_width, _PROCESSOR),
        patch_bias=tower.vector("patch_embed.proj.bias", hidden),
        positions=tower.vector("pos_embed.weight", positions, hidden),
    )
