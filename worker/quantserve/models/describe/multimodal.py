"""What Qwen's vision models have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from quantserve.errors import Problem
from quantserve.models.describe.blocks import AttentionSpec, LayerSpec, MlpSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.image_processor import read_image_processor
from quantserve.models.describe.images import describe_images
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.rope import rope_settings
from quantserve.models.describe.tensors import Matrix, Norm, Vector
from quantserve.models.describe.vision import VisionSpec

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


@dataclass(frozen=True)
class Tower:
    """Describes a vision tower, as `Decoder` does a language model. Names are relative to the tower's."""

    config: Config
    vision: Config
    inventory: Inventory
    layer_norms: bool

    @property
    def hidden_size(self) -> int:
        return self.vision.size("hidden_size")

    def describe(
        self,
        mlp: Callable[[str], MlpSpec],
        merger: tuple[str, str, str],
        text_width: int,
        processor_defaults: dict[str, Any],
        window: Callable[[int], int | None] = lambda layer: None,
    ) -> VisionSpec:
        """`merger` names its norm and its two matrices."""
        vision, hidden, heads = self.vision, self.hidden_size, self.vision.size("num_heads", 16)
        vision.require(hidden % (4 * heads) == 0, "hidden_size", "a multiple of four times num_heads")
        vision.require(vision.size("out_hidden_size", 3584) == text_width, "out_hidden_size", "the text's hidden_size")
        processor = read_image_processor(self.config, self.inventory, processor_defaults)
        images = describe_images(self.config, vision, processor)
        merged, patch = hidden * images.merge_size**2, images.patch_size
        layers = [self._layer(index, heads, window(index), mlp) for index in range(vision.size("depth", most=1024))]
        return VisionSpec(
            images=images,
            heads=heads,
            head_dim=hidden // heads,
            rope_theta=rope_settings(vision).number("rope_theta", 10000, above=1),
            patch_weight=self.vector("patch_embed.proj.weight", hidden, 3, images.frames, patch, patch),
            patch_bias=None,
            positions=None,
            layers=tuple(layers),
            merger_norm=self._norm(merger[0]),
            merger=MlpSpec(None, self.matrix(merger[1], merged, merged), self.matrix(merger[2], text_width, merged)),
        )

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        return self.inventory.matrix(self._name(module), rows, columns, bias=True, quantize=False)

    def vector(self, name: str, *shape: int) -> Vector:
        return self.inventory.vector(self._name(name), *shape)

    def _name(self, relative: str) -> str:
        return f"{self.inventory.first_held(*_TOWER_NAMES)}.{relative}"

    def _norm(self, module: str) -> Norm:
        bias = self.vector(f"{module}.bias", self.hidden_size) if self.layer_norms else None
        return Norm(self.vector(f"{module}.weight", self.hidden_size), 1e-6, bias=bias)

    def _layer(self, index: int, heads: int, window: int | None, mlp: Callable[[str], MlpSpec]) -> LayerSpec:
        block, hidden = f"blocks.{index}", self.hidden_size
        qkv = self.matrix(f"{block}.attn.qkv", 3 * hidden, hidden)
        q, k, v = (qkv.take(range(part * hidden, (part + 1) * hidden)) for part in range(3))
        out = self.matrix(f"{block}.attn.proj", hidden, hidden)
        attention = AttentionSpec(self._name(block), heads, heads, hidden // heads, q, k, v, out, window=window)
        return LayerSpec(index, self._norm(f"{block}.norm1"), attention, self._norm(f"{block}.norm2"), mlp(block))
