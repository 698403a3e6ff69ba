"""One rank's share of a model: the implementation of `interface.Model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantserve.errors import InvalidRequest
from quantserve.models.describe.blocks import AttentionSpec, LayerSpec
from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.model import ModelSpec, MtpSpec
from quantserve.models.describe.tensors import Norm
from quantserve.models.interface import ImageSpan, ModelInputs, Observer
from quantserve.models.run.blocks import Attention, DeltaNet, Mlp, RmsNorm
from quantserve.models.run.loader import Loader
from quantserve.models.run.rope import Rope
from quantserve.models.run.vision import VisionTower


class Layer:
    def __init__(self, spec: LayerSpec, loader: Loader) -> None:
        self.index = spec.index
        self.mixer_norm, self.mlp_norm = RmsNorm(spec.mixer_norm, loader), RmsNorm(spec.mlp_norm, loader)
        mixer = spec.mixer
        self.mixer = Attention(mixer, loader) if isinstance(mixer, AttentionSpec) else DeltaNet(mixer, loader)
        self.mlp = Mlp(spec.mlp, loader)


class Stack:
    """Consecutive layers, and the final norm if they end the model."""

    def __init__(self, layers: Sequence[LayerSpec], norm: Norm | None, rope: Rope, loader: Loader) -> None:
        self.ops, self.group, self.rope = loader.ops, loader.group, rope
        self.layers = [Layer(layer, loader) for layer in layers]
        self.cache_kinds: Sequence[CacheKind] = list(dict.fromkeys(layer.mixer.cache_kind for layer in self.layers))
        self.norm = RmsNorm(norm, loader) if norm else None

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> list[Any]:
        return [layer.mixer.new_cache(sizes[layer.mixer.cache_kind]) for layer in self.layers]

    def __call__(self, stream: Tensor, inputs: ModelInputs, caches: list[Any], observe: Observer | None) -> Tensor:
        angles = self.rope(inputs.positions)
        update = None  # the last block's output: the next norm adds it to the stream, in the same kernel
        for layer, cache in zip(self.layers, caches, strict=True):
            stream, x = layer.mixer_norm.of_sum(stream, update)
            update = self.group.all_reduce(layer.mixer(x, angles, cache, inputs.batches[layer.mixer.cache_kind]))
            stream, x = layer.mlp_norm.of_sum(stream, update)
            update = self.group.all_reduce(layer.mlp(x))
            if observe:
                observe(layer.index, stream + update)
        assert update is not None
        if self.norm:
            return self.norm.of_sum(stream, update)[1]
        self.ops.add(update, stream)
        return update


class LanguageModel:
    def __init__(self, spec: ModelSpec, loader: Loader, positions: int, *, may_round_head: bool) -> None:
        self.group, self.hidden_size, self.vocab_widths = loader.group, spec.hidden_size, spec.vocab_widths
        self.embed = loader.embedding(spec.embedding) if spec.embedding else None
        self.stack = Stack(spec.layers, spec.norm, Rope(spec.rope, positions, loader.ops), loader)
        self.cache_kinds = self.stack.cache_kinds
        tied_to = self.embed if spec.tied else None
        self.head = loader.head(spec.head, tied_to, may_round=may_round_head) if spec.head else None
        self.vision = VisionTower(spec.vision, loader) if spec.vision else None
        self.mtp: Any = MtpHead(spec.mtp, self, loader) if spec.mtp else None
        self.fallbacks = len(loader.declined)

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> list[Any]:
        return self.stack.new_cache(sizes)

    def forward(
        self, inputs: ModelInputs, cache: list[Any], hidden: Tensor | None = None, observe: Observer | None = None
    ) -> Tensor:
        return self.stack(self.embed_inputs(inputs) if hidden is None else hidden, inputs, cache, observe)

    def embed_inputs(self, inputs: ModelInputs) -> Tensor:
        assert self.embed, "a later stage takes the hidden state of the stage before"
        embedded = self.embed(inputs.token_ids)
        if inputs.image_rows is not None and inputs.image_embeddings is not None:
            embedded[inputs.image_rows] = inputs.image_embeddings
        return embedded

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head, "only the last stage has the head"
        return self.group.all_gather(self.head(hidden, torch.float32), self.vocab_widths)

    def positions(self, images: Sequence[ImageSpan], count: int) -> np.ndarray:
        """Time, height and width. An image takes up only its longer side."""
        index = np.arange(count)
        positions = np.stack([index] * 3)
        for image in images:
            offset = index - image.start
            inside = (offset >= 0) & (offset < image.length)
            row, column = np.divmod(offset[inside], image.grid[1])
            positions[:, inside] += np.stack([0 * row, row, column]) - offset[inside]
            positions[:, offset >= image.length] -= image.length - max(image.grid)
        return positions

    def encode_image(self, pixels: np.ndarray) -> Tensor:
        if self.vision is None:
            raise InvalidRequest("This model is served without a vision tower. Send text only.")
        return self.vision(*self.vision.spec.images.patches(pixels))


class MtpHead:
    """Given the target's output at position t and the token at t + 1, it predicts the token at t + 2."""

    def __init__(self, spec: MtpSpec, target: LanguageModel, loader: Loader) -> None:
        self.ops, self.hidden_size = loader.ops, target.hidden_size
        self.embed, self.logits = target.embed, target.logits
        self.embedding_norm, self.hidden_norm = RmsNorm(spec.embedding_norm, loader), RmsNorm(spec.hidden_norm, loader)
        self.join = loader.linear(spec.join)
        self.stack = Stack([spec.layer], spec.norm, target.stack.rope, loader)
        self.new_cache, self.cache_kinds = self.stack.new_cache, self.stack.cache_kinds

    def forward(
        self, inputs: ModelInputs, cache: list[Any], hidden: Tensor | None = None, observe: Observer | None = None
    ) -> Tensor:
        assert self.embed and hidden is not None
        both = self.ops.empty(len(hidden), 2 * self.hidden_size)
        self.embedding_norm(self.embed(inputs.token_ids), out=both[:, : self.hidden_size])
        self.hidden_norm(hidden, out=both[:, self.hidden_size :])
        return self.stack(self.join(both), inputs, cache, observe)
