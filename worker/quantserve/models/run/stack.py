"""Consecutive layers over one residual."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.layer import LayerSpec, SublayerSpec
from quantserve.models.describe.tensors import Norm
from quantserve.models.interface import ModelInputs, Observer
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm
from quantserve.models.run.rope import StepAngles


class Sublayer:
    def __init__(self, spec: SublayerSpec, loader: Loader) -> None:
        self.norm_before = RmsNorm(spec.norm_before, loader)
        self.block = spec.block.build(loader)
        self.norm_after = RmsNorm(spec.norm_after, loader) if spec.norm_after else None
        self.residual_scale = spec.residual_scale
        self.cache_kind = spec.block.cache_kind

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> Any:
        if self.cache_kind is None:
            return None
        return self.block.new_cache(sizes[self.cache_kind])


class Stack:
    """The layers' sublayers in one list, and the final norm if they end the model."""

    def __init__(self, layers: Sequence[LayerSpec], norm: Norm | None, loader: Loader) -> None:
        self.ops = loader.ops
        self.group = loader.group
        self.sublayers: list[Sublayer] = []
        self.layer_ends: dict[Sublayer, int] = {}  # the index of the layer that a sublayer completes
        self.blocks: list[tuple[int, Block]] = []  # each with its layer's index
        for layer in layers:
            sublayers = [Sublayer(sublayer, loader) for sublayer in layer.sublayers]
            self.sublayers += sublayers
            self.blocks += [(layer.index, sublayer.block) for sublayer in sublayers]
            self.layer_ends[self.sublayers[-1]] = layer.index
        self.norm = RmsNorm(norm, loader) if norm else None
        kinds = [sublayer.cache_kind for sublayer in self.sublayers if sublayer.cache_kind is not None]
        self.cache_kinds: Sequence[CacheKind] = list(dict.fromkeys(kinds))

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> list[Any]:
        return [sublayer.new_cache(sizes) for sublayer in self.sublayers]

    def __call__(self, residual: Tensor, inputs: ModelInputs, caches: list[Any], observe: Observer | None) -> Tensor:
        step = StepContext(batches=inputs.batches, angles=StepAngles(inputs.positions))
        update = None  # the last block's output: the next norm adds it to the residual, in the same kernel
        for sublayer, cache in zip(self.sublayers, caches, strict=True):
            residual, x = sublayer.norm_before.of_sum(residual, update)
            update = self.group.all_reduce(sublayer.block(x, cache, step))
            if sublayer.norm_after:
                sublayer.norm_after(update, out=update)
            if sublayer.residual_scale != 1:
                self.ops.scale(update, sublayer.residual_scale)
            if observe and sublayer in self.layer_ends:
                observe(self.layer_ends[sublayer], residual + update)
        assert update is not None
        if self.norm:
            return self.norm.of_sum(residual, update)[1]
        self.ops.add(update, residual)
        return update
