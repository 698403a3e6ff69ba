"""What Qwen's vision models have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantserve.errors import Problem
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.rope import rope_settings
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.vision.image_processor import read_image_processor
from quantserve.models.vision.images import read_images
from quantserve.models.vision.spec import VisionAttentionSpec, VisionLayerSpec, VisionNormSpec, VisionSpec

_TOWER_NAMES = ("model.visual", "visual")


def text_config(config: Config) -> Config:
    """The language model's settings. With a `text_config`, copies of them at the top count for nothing."""
    if not config.has("text_config"):
        return config
    text = config.section("text_config")
    tied = config.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
    return replace(text, values={**text.values, "tie_word_embeddings": tied})


def vision_config(config: Config) -> Config:
    """The tower's settings. transformers lets a language model's names for two of them override their own."""
    vision = config.section("vision_config")
    values = dict(vision.values)
    for alias, key in (("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")):
        if vision.has(alias):
            values[key] = values[alias]
    return replace(vision, values=values)


def text_prefix(inventory: Inventory) -> str:
    return "model.language_model" if inventory.holds("model.language_model") else "model"


def position_sections(text: Config, default: list[int]) -> list[int]:
    """How many rotary frequencies follow time, height and width."""
    settings = rope_settings(text)
    sections = settings.items("mrope_section", int, default)
    valid = len(sections) == 3 and all(0 <= count <= 4096 for count in sections)
    settings.require(valid, "mrope_section", "three counts")
    return sections if valid else default


def tower_is_wanted(config: Config, inventory: Inventory) -> bool:
    """If it is not, its tensors are knowingly skipped."""
    held, described = any(map(inventory.holds, _TOWER_NAMES)), config.has("vision_config")
    if inventory.wants_vision and held and described:
        return True
    if inventory.wants_vision and (held or described):
        lacking = "config.json has no vision_config" if held else "The checkpoint holds no vision weights"
        message = f"{lacking}, so only text is served. Pass --language-model-only if that is what you want."
        inventory.warnings.append(Problem("no_vision_tower", message))
    for name in _TOWER_NAMES:
        inventory.skip(name)
    return False


@dataclass(frozen=True, kw_only=True)
class TowerReader:
    """Reads a vision tower's parts, as `Decoder` does a language model's. Names are relative to the tower's."""

    config: Config
    vision: Config
    inventory: Inventory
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
        return self.hidden_size * self.vision.size("spatial_merge_size", 2, most=16) ** 2

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        return self.inventory.matrix(self._name(module), rows, columns, bias=True, quantize=False)

    def vector(self, name: str, *shape: int) -> Vector:
        return self.inventory.vector(self._name(name), *shape)

    def norm(self, module: str) -> VisionNormSpec:
        bias = self.vector(f"{module}.bias", self.hidden_size) if self.layer_norms else None
        return VisionNormSpec(weight=self.vector(f"{module}.weight", self.hidden_size), bias=bias, eps=1e-6)

    def layer(self, index: int, feed_forward: BlockSpec, window_side: int | None = None) -> VisionLayerSpec:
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

    def describe(
        self,
        layers: Sequence[VisionLayerSpec],
        merger_norm: VisionNormSpec,
        merger: BlockSpec,
        text_width: int,
        processor_defaults: dict[str, Any],
    ) -> VisionSpec:
        vision = self.vision
        vision.require(vision.size("out_hidden_size", 3584) == text_width, "out_hidden_size", "the text's hidden_size")
        processor = read_image_processor(self.config, self.inventory, processor_defaults)
        images = read_images(self.config, vision, processor)
        patch, frames = images.patch_size, vision.size("temporal_patch_size", 2, most=16)
        return VisionSpec(
            images=images,
            patch_weight=self.vector("patch_embed.proj.weight", self.hidden_size, 3, frames, patch, patch),
            rope_theta=rope_settings(vision).number("rope_theta", 10000, above=1),
            layers=tuple(layers),
            merger_norm=merger_norm,
            merger=merger,
        )

    def _name(self, relative: str) -> str:
        return f"{self.inventory.first_held(*_TOWER_NAMES)}.{relative}"
