"""Read Qwen's tower from a config and a checkpoint, in either of its two generations."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.rope import rope_settings
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.describe.wrapper import find_module
from quantserve.models.vision.layer_specs import VisionAttentionSpec, VisionLayerSpec, VisionNormSpec
from quantserve.models.vision.qwen.images import read_qwen_images
from quantserve.models.vision.qwen.spec import MergerSpec, QwenTowerSpec
from quantserve_kernels.activations import Activation

TOWER = "visual"

# The image processors that were published with each generation.
_QWEN2_5_PROCESSOR = {"size": {"shortest_edge": 4 * 28**2, "longest_edge": 16384 * 28**2}}
_QWEN3_PROCESSOR = {
    "size": {"shortest_edge": 64 * 32**2, "longest_edge": 16384 * 32**2},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}


def read_qwen2_5_tower(config: Config, inventory: Inventory, text_width: int) -> QwenTowerSpec:
    """RMS norms, gated MLPs, and windows in most layers."""
    vision = _vision_config(config).with_defaults(depth=32, patch_size=14)
    tower = _Reader(config=config, vision=vision, inventory=inventory, text_width=text_width, layer_norms=False)
    hidden, width = tower.hidden_size, vision.size("intermediate_size", 3420)
    token_side = vision.size("patch_size") * vision.size("spatial_merge_size")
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
    merger = tower.merger(tower.depth - 1, tower.norm("merger.ln_q"), "merger.mlp.0", "merger.mlp.2")
    return tower.describe(layers, [merger], _QWEN2_5_PROCESSOR)


def read_qwen3_tower(config: Config, inventory: Inventory, text_width: int, *, deepstack: bool) -> QwenTowerSpec:
    """LayerNorms and learned positions. With `deepstack`, some inner layers feed the language model too."""
    vision = _vision_config(config)
    vision = vision.with_defaults(depth=27, hidden_size=1152, patch_size=16, hidden_act="gelu_pytorch_tanh")
    tower = _Reader(config=config, vision=vision, inventory=inventory, text_width=text_width, layer_norms=True)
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
    mergers = [tower.merger(tower.depth - 1, tower.norm("merger.norm"), "merger.linear_fc1", "merger.linear_fc2")]
    if deepstack:
        mergers += _deep_mergers(tower)
    return replace(
        tower.describe(layers, mergers, _QWEN3_PROCESSOR),
        patch_bias=tower.vector("patch_embed.proj.bias", hidden),
        position_table=tower.vector("pos_embed.weight", positions, hidden),
    )


def _deep_mergers(tower: _Reader) -> list[MergerSpec]:
    """The language model takes their features in the order of the tower's layers, however the config lists them."""
    key = "deepstack_visual_indexes"
    indexes = tower.vision.items(key, int, [8, 16, 24])[: tower.depth + 1]
    tower.vision.require(len(set(indexes) & set(range(tower.depth))) == len(indexes), key, "layers of the tower")
    mergers = []
    for number, index in enumerate(indexes):
        module = f"deepstack_merger_list.{number}"
        norm = tower.norm(f"{module}.norm", tower.merged_size)
        mergers.append(tower.merger(index, norm, f"{module}.linear_fc1", f"{module}.linear_fc2"))
    return sorted(mergers, key=lambda merger: merger.after_layer)


def _vision_config(config: Config) -> Config:
    """transformers lets a language model's names for two of the tower's settings override their own."""
    vision = config.section("vision_config").with_defaults(spatial_merge_size=2, temporal_patch_size=2)
    for alias, key in (("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")):
        if vision.has(alias):
            vision = vision.with_values(**{key: vision.values[alias]})
    return vision


@dataclass(frozen=True, kw_only=True)
class _Reader:
    """Reads the tower's parts, as `Decoder` does a language model's. Names are relative to the tower's."""

    config: Config
    vision: Config
    inventory: Inventory
    text_width: int
    layer_norms: bool  # otherwise RMS norms

    @property
    def hidden_size(self) -> int:
        return self.vision.size("hidden_size")

    @property
    def depth(self) -> int:
        return self.vision.size("depth", most=1024)

    @property
    def merged_size(self) -> int:
        """Of a token's patches, side by side."""
        return self.hidden_size * self.vision.size("spatial_merge_size", most=16) ** 2

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        return self.inventory.matrix(self._name(module), rows, columns, bias=True, quantize=False)

    def vector(self, name: str, *shape: int) -> Vector:
        return self.inventory.vector(self._name(name), *shape)

    def norm(self, module: str, width: int | None = None) -> VisionNormSpec:
        width = width or self.hidden_size
        bias = self.vector(f"{module}.bias", width) if self.layer_norms else None
        return VisionNormSpec(weight=self.vector(f"{module}.weight", width), bias=bias, eps=1e-6)

    def layer(self, index: int, feed_forward: MlpSpec, window_side: int | None = None) -> VisionLayerSpec:
        module, hidden = f"blocks.{index}", self.hidden_size
        heads = self.vision.size("num_heads", 16)
        self.vision.require(hidden % (4 * heads) == 0, "hidden_size", "a multiple of four times num_heads")
        qkv = self.matrix(f"{module}.attn.qkv", 3 * hidden, hidden)
        attention = VisionAttentionSpec(
            heads=heads,
            q=qkv.take(range(hidden)),
            k=qkv.take(range(hidden, 2 * hidden)),
            v=qkv.take(range(2 * hidden, 3 * hidden)),
            out=self.matrix(f"{module}.attn.proj", hidden, hidden),
            window_side=window_side,
        )
        return VisionLayerSpec(
            attention_norm=self.norm(f"{module}.norm1"),
            attention=attention,
            feed_forward_norm=self.norm(f"{module}.norm2"),
            feed_forward=feed_forward,
        )

    def merger(self, after_layer: int, norm: VisionNormSpec, up: str, down: str) -> MergerSpec:
        mlp = MlpSpec(
            up=self.matrix(up, self.merged_size, self.merged_size),
            down=self.matrix(down, self.text_width, self.merged_size),
            activation=Activation.GELU,
        )
        return MergerSpec(after_layer=after_layer, norm=norm, mlp=mlp)

    def describe(
        self, layers: Sequence[VisionLayerSpec], mergers: Sequence[MergerSpec], published: Mapping[str, Any]
    ) -> QwenTowerSpec:
        vision = self.vision
        fits_the_text = vision.size("out_hidden_size", 3584) == self.text_width
        vision.require(fits_the_text, "out_hidden_size", "the text's hidden_size")
        images = read_qwen_images(self.config, vision, self.inventory, published)
        patch, frames = images.patch_size, vision.size("temporal_patch_size", most=16)
        return QwenTowerSpec(
            images=images,
            patch_weight=self.vector("patch_embed.proj.weight", self.hidden_size, 3, frames, patch, patch),
            rope_theta=rope_settings(vision).number("rope_theta", 10000, above=1),
            layers=tuple(layers),
            mergers=tuple(mergers),
        )

    def _name(self, relative: str) -> str:
        return f"{find_module(self.inventory, TOWER)}.{relative}"
