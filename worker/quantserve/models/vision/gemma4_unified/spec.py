"""Describe the unified Gemma 4's embedder, and read it from a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve.models.describe.wrapper import find_module
from quantserve.models.vision.gemma4.images import read_gemma4_images
from quantserve.models.vision.layer_specs import VisionNormSpec, read_layer_norm
from quantserve.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from quantserve.models.run.loader import Loader
    from quantserve.models.vision.spec import Tower

EMBEDDER, PROJECTOR = "vision_embedder", "embed_vision"
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class UnifiedEmbedderSpec(VisionSpec):
    """A token is one patch."""

    pixel_norm: VisionNormSpec  # like the next one's inputs, it goes pixel by pixel
    patch_projection: Matrix
    patch_norm: VisionNormSpec
    position_table: Vector  # [places, 2, hidden]: for a patch's column, and for its row
    position_norm: VisionNormSpec
    token_norm_eps: float  # of a norm without a weight
    projection: Matrix

    @property
    def most_ranks(self) -> int:
        return 1

    def split(self, rank: int, ranks: int) -> Self:
        return self

    def build(self, loader: Loader) -> Tower:
        from quantserve.models.vision.gemma4_unified.tower import UnifiedEmbedder

        return UnifiedEmbedder(self, loader)


def read_unified_embedder(config: Config, inventory: Inventory, text_width: int, window: int) -> UnifiedEmbedderSpec:
    """An image must fit in the text's `window`: transformers lets its tokens see past that, and we do not."""
    vision = config.section("vision_config")
    hidden, places = vision.size("mm_embed_dim", 3840), vision.size("mm_posemb_size", 1120)
    vision.require(vision.size("output_proj_dims", 3840) == hidden, "output_proj_dims", "mm_embed_dim")
    images = read_gemma4_images(config, vision, inventory, most_tokens=min(places, window))
    patch_values = 3 * images.token_side**2

    # transformers 5 holds all of it under the projector's name.
    projector = find_module(inventory, PROJECTOR)
    embedder = inventory.first_held(find_module(inventory, EMBEDDER), projector)
    projector = inventory.first_held(f"{projector}.multimodal_embedder", projector)
    return UnifiedEmbedderSpec(
        images=replace(images, patch_size=images.token_side, merge_size=1),
        pixel_norm=read_layer_norm(inventory, f"{embedder}.patch_ln1", patch_values, _LAYER_NORM_EPS),
        patch_projection=inventory.matrix(f"{embedder}.patch_dense", hidden, patch_values, bias=True, quantize=False),
        patch_norm=read_layer_norm(inventory, f"{embedder}.patch_ln2", hidden, _LAYER_NORM_EPS),
        position_table=inventory.vector(f"{embedder}.pos_embedding", places, 2, hidden),
        position_norm=read_layer_norm(inventory, f"{embedder}.pos_norm", hidden, _LAYER_NORM_EPS),
        token_norm_eps=vision.number("rms_norm_eps", 1e-6, most=1),
        projection=inventory.matrix(f"{projector}.embedding_projection", text_width, hidden, quantize=False),
    )
