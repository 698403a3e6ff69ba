"""One rank's share of a model: the implementation of `interface.Model`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantserve.errors import InvalidRequest
from quantserve.models.interface import ModelInputs
from quantserve.models.layers.blocks import Attention, DeltaNet, Mlp, RmsNorm
from quantserve.models.layers.loader import Loader
from quantserve.models.layers.rope import Rope
from quantserve.models.layers.vision import VisionTower
from quantserve.models.spec.blocks import AttentionSpec, LayerSpec
from quantserve.models.spec.model import ModelSpec, MtpSpec
from quantserve.models.spec.tensors import Norm

Observer = Callable[[int, Tensor], None]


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
        self.norm = RmsNorm(norm, loader) if norm else None

    def new_cache(self, blocks: int, block_size: int, state_slots: int) -> list[Any]:
        return [layer.mixer.new_cache(blocks, block_size, state_slots) for layer in self.layers]

    def __call__(self, stream: Tensor, inputs: ModelInputs, caches: list[Any], observe: Observer | None) -> Tensor:
        angles = self.rope(inputs.positions)
        update = None  # the last block's output: the next norm adds it to the stream, in the same kernel
        for layer, cache in zip(self.layers, caches, strict=True):
            stream, x = layer.mixer_norm.of_sum(stream, update)
            update = self.group.all_reduce(layer.mixer(x, angles, cache, inputs.batch))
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
        tied_to = self.embed if spec.tied else None
        self.head = loader.head(spec.head, tied_to, may_round=may_round_head) if spec.head else None
        self.vision = VisionTower(spec.vision, loader) if spec.vision else None
        self.mtp: Any = MtpHead(spec.mtp, self, loader) if spec.mtp else None
        self.fallbacks = len(loader.declined)

    def new_cache(self, blocks: int, block_size: int, state_slots: int) -> list[Any]:
        return self.stack.new_cache(blocks, block_size, state_slots)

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

    def encode_image(self, patches: Any, grid: tuple[int, int]) -> Tensor:
        if self.vision is None:
            raise InvalidRequest("This model is served without a vision tower. Send text only.")
        return self.vision(patches, grid)


class MtpHead:
    """Given the target's output at position t and the token at t + 1, it predicts the token at t + 2."""

    mtp = None
    fallbacks = 0  # the target counts them

    def __init__(self, spec: MtpSpec, target: LanguageModel, loader: Loader) -> None:
        self.ops, self.hidden_size = loader.ops, target.hidden_size
        self.embed, self.logits, self.encode_image = target.embed, target.logits, target.encode_image
        self.embedding_norm, self.hidden_norm = RmsNorm(spec.embedding_norm, loader), RmsNorm(spec.hidden_norm, loader)
        self.join = loader.linear(spec.join)
        self.stack = Stack([spec.layer], spec.norm, target.stack.rope, loader)
        self.new_cache = self.stack.new_cache

    def forward(
        self, inputs: ModelInputs, cache: list[Any], hidden: Tensor | None = None, observe: Observer | None = None
    ) -> Tensor:
        assert self.embed and hidden is not None
        both = self.ops.empty(len(hidden), 2 * self.hidden_size)
        self.embedding_norm(self.embed(inputs.token_ids), out=both[:, : self.hidden_size])
        self.hidden_norm(hidden, out=both[:, self.hidden_size :])
        return self.stack(self.join(both), inputs, cache, observe)
