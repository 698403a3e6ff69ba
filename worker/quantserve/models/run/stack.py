"""Consecutive layers over one residual."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.layer import BranchSpec, LayerSpec, SublayerSpec
from quantserve.models.describe.tensors import Norm
from quantserve.models.interface import ModelInputs, Observer
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import LayerNormOfSum, RmsNorm
from quantserve.models.run.rope import StepRows
from quantserve_kernels.ops import Ops


class Branch:
    def __init__(self, spec: BranchSpec, loader: Loader) -> None:
        self.group = loader.group
        self.block = spec.block.build(loader)
        self.norm_after = RmsNorm(spec.norm_after, loader)
        self.norm_of_sum = RmsNorm(spec.norm_of_sum, loader)

    def __call__(self, residual: Tensor, update: Tensor, step: StepContext) -> Tensor:
        own = self.group.all_reduce(self.block(residual, None, step))
        self.norm_after(own, out=own)
        return self.norm_of_sum.of_sum(update, own)[1]


class Sublayer:
    def __init__(self, spec: SublayerSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.group = loader.group
        self.spec = spec
        self.norm_before = RmsNorm(spec.norm_before, loader) if spec.norm_before else None
        self.block = spec.block.build(loader)
        self.norm_after = RmsNorm(spec.norm_after, loader) if spec.norm_after else None
        self.branch = Branch(spec.branch, loader) if spec.branch else None
        self.residual_norm = LayerNormOfSum(spec.residual_norm, loader) if spec.residual_norm else None

    def __call__(
        self, residual: Tensor, update: Tensor | None, cache: Any, step: StepContext
    ) -> tuple[Tensor, Tensor | None]:
        """An update is left for the next norm to add to the residual, in the same kernel."""
        if self.norm_before:
            residual, x = self.norm_before.of_sum(residual, update)
        else:
            residual = x = _settled(self.ops, residual, update)
        update = self.group.all_reduce(self.block(x, cache, step))
        if self.norm_after:
            self.norm_after(update, out=update)
        if self.branch:
            update = self.branch(residual, update, step)
        if self.spec.residual_scale != 1:
            self.ops.scale(update, self.spec.residual_scale)
        if self.residual_norm:
            return self.residual_norm(residual, update), None
        return residual, update


class Layer:
    def __init__(self, spec: LayerSpec, loader: Loader) -> None:
        self.index = spec.index
        self.sublayers = [Sublayer(sublayer, loader) for sublayer in spec.sublayers]
        self.output_scale = loader.number(spec.output_scale) if spec.output_scale else 1.0


class Stack:
    """The layers, and the final norm if they end the model."""

    def __init__(self, layers: Sequence[LayerSpec], norm: Norm | None, loader: Loader) -> None:
        self.ops = loader.ops
        self.layers = [Layer(layer, loader) for layer in layers]
        self.sublayers = [sublayer for layer in self.layers for sublayer in layer.sublayers]
        self.norm = RmsNorm(norm, loader) if norm else None
        kinds = [sublayer.spec.block.cache_kind for sublayer in self.sublayers]
        self.cache_kinds: Sequence[CacheKind] = [kind for kind in dict.fromkeys(kinds) if kind is not None]

    @property
    def blocks(self) -> list[tuple[int, Block]]:
        """Each with its layer's index."""
        blocks = []
        for layer in self.layers:
            for sublayer in layer.sublayers:
                blocks.append((layer.index, sublayer.block))
                if sublayer.branch:
                    blocks.append((layer.index, sublayer.branch.block))
        return blocks

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> list[Any]:
        """One for each sublayer."""
        caches = []
        latest: dict[CacheKind | None, Any] = {None: None}
        for sublayer in self.sublayers:
            block = sublayer.spec.block
            reuses = block.borrows_cache or (block.sees_whole_prompts and block.cache_kind in latest)
            if block.cache_kind is not None and not reuses:
                latest[block.cache_kind] = sublayer.block.new_cache(sizes[block.cache_kind])
            caches.append(latest[block.cache_kind])
        return caches

    def __call__(
        self,
        residual: Tensor,
        inputs: ModelInputs,
        caches: list[Any],
        observe: Observer | None,
        *,
        layer_embeddings: Tensor | None = None,
        deep_features: Sequence[Tensor] = (),
    ) -> Tensor:
        """`deep_features` are added to the images' rows, one after each of the first layers."""
        step = StepContext(
            batches=inputs.batches,
            at_positions=StepRows(inputs.positions),
            live=inputs.live,
            ahead=inputs.ahead,
            layer_embeddings=layer_embeddings,
        )
        remaining_caches = iter(caches)
        update = None
        for place, layer in enumerate(self.layers):
            for sublayer in layer.sublayers:
                residual, update = sublayer(residual, update, next(remaining_caches), step)
            takes_features = place < len(deep_features)
            if layer.output_scale != 1 or takes_features or observe:
                residual = _settled(self.ops, residual, update)
                update = None
            if layer.output_scale != 1:
                self.ops.scale(residual, layer.output_scale)
            if takes_features:
                residual[inputs.image_rows] += deep_features[place]
            if observe:
                observe(layer.index, residual)
        if self.norm:
            return self.norm.of_sum(residual, update)[1]
        return _settled(self.ops, residual, update)


def _settled(ops: Ops, residual: Tensor, update: Tensor | None) -> Tensor:
    """Their sum, which overwrites the update."""
    if update is None:
        return residual
    ops.add(update, residual)
    return update
