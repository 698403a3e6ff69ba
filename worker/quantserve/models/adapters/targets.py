"""The modules of a model that an adapter may change, under names that do not depend on the class that was trained."""

from __future__ import annotations

import re
from dataclasses import dataclass

from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import Matrix, Norm

EMBEDDING = "embed_tokens"
HEAD = "lm_head"

# A language model is trained alone, or inside a class that also holds a vision tower.
_OUTER = re.compile(r"^((base_model|model|language_model|backbone)\.)+")


@dataclass(frozen=True)
class Target:
    """A whole module, of which `view` is some part."""

    view: Matrix | Norm

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.stored.shape if isinstance(self.view, Matrix) else self.view.weight.shape


def key_of(module: str) -> str:
    key = _OUTER.sub("", module)
    return EMBEDDING if key == "embeddings" else key


def key_of_view(view: Matrix | Norm) -> str:
    """Not for the embedding or the head, which may be one matrix."""
    return key_of(view.stored.module if isinstance(view, Matrix) else view.weight.name.removesuffix(".weight"))


def targets_of(model: ModelSpec) -> dict[str, Target]:
    views = [view for layer in model.layers for view in _views_of(layer)]
    if model.layer_embeddings:
        views.append(model.layer_embeddings.projection)
    targets = {key_of_view(view): Target(view) for view in (*views, model.norm) if view}
    if model.embedding and model.layers[0].index == 0:  # a later stage has one only for its MTP head
        targets[EMBEDDING] = Target(model.embedding)
    if model.head:
        targets[HEAD] = Target(model.head)
    return targets


def _views_of(layer: LayerSpec) -> list[Matrix | Norm | None]:
    views: list[Matrix | Norm | None] = [matrix for block in layer.blocks for matrix in block.adaptable]
    for sublayer in layer.sublayers:
        views += (sublayer.norm_before, sublayer.norm_after)
        if sublayer.branch:
            views += (sublayer.branch.norm_after, sublayer.branch.norm_of_sum)
    return views
