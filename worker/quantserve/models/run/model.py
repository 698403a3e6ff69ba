"""One rank's share of a model: the implementation of `interface.Model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantserve.errors import InvalidRequest
from quantserve.models.adapters.targets import EMBEDDING, HEAD, targets_of
from quantserve.models.describe.caches import FULL, CacheKind
from quantserve.models.describe.model import ModelSpec
from quantserve.models.interface import ImageSpan, ModelInputs, Observer, Stage
from quantserve.models.pooling.layer import Pooler
from quantserve.models.run.layer_embeddings import LayerEmbeddings
from quantserve.models.run.learned_positions import LearnedPositions
from quantserve.models.run.loader import Loader
from quantserve.models.run.mtp import MtpHead
from quantserve.models.run.stack import Stack
from quantserve.models.vision.spec import VisionSpec

_TEXT_ONLY = "This model is served without a vision tower. Send text only."


class LanguageModel:
    def __init__(
        self, spec: ModelSpec, loader: Loader, *, may_round_head: bool, vision: VisionSpec | None = None
    ) -> None:
        """`vision` is the whole model's: a later stage holds no tower, but needs its positions."""
        self.spec = spec
        self.ops = loader.ops
        self.group = loader.group
        self.input_width = spec.hidden_size + spec.carried_width
        self.embedding = loader.embedding(spec.embedding) if spec.embedding else None
        self.learned_positions = LearnedPositions(spec.learned_positions, loader) if spec.learned_positions else None
        self.layer_embeddings = LayerEmbeddings(spec.layer_embeddings, loader) if spec.layer_embeddings else None
        self.stack = Stack(spec.layers, spec.norm, loader)
        self.cache_kinds = self.stack.cache_kinds
        tied_to = self.embedding if spec.tied else None
        self.head = loader.head(spec.head, tied_to, may_round=may_round_head) if spec.head else None
        self.pooler = Pooler(spec.pooler, loader) if spec.pooler else None
        self.vision = vision or spec.vision
        self.tower = spec.vision.build(loader) if spec.vision else None
        self.mtp: Stage | None = MtpHead(spec.mtp, loader, self._embed_tokens, self.logits) if spec.mtp else None
        self.fallbacks = len(loader.declined)

        self.adapters = loader.adapters
        self._adapt_embedding = self.adapters.table(EMBEDDING, spec.embedding) if spec.embedding else None
        self._adapt_head = self.adapters.table(HEAD, spec.head) if spec.head else None
        self.adapters.allocate(targets_of(spec))

    def new_cache(self, sizes: Mapping[CacheKind, int]) -> list[Any]:
        return self.stack.new_cache(sizes)

    def forward(
        self, inputs: ModelInputs, cache: list[Any], hidden: Tensor | None = None, observe: Observer | None = None
    ) -> Tensor:
        with self.adapters.for_rows(inputs.adapter_slots):
            return self._forward(inputs, cache, hidden, observe)

    def _forward(
        self, inputs: ModelInputs, cache: list[Any], hidden: Tensor | None, observe: Observer | None
    ) -> Tensor:
        width = self.spec.hidden_size
        carried = None
        deep_features: list[Tensor] = []
        if self.spec.is_encoder:
            inputs = replace(inputs, ahead=_rest_of_prompts(inputs))
        if hidden is None:
            hidden = self._embed_tokens(inputs.token_ids)
            if self.learned_positions:
                hidden = self.learned_positions(inputs, hidden)
            if inputs.image_rows is not None and inputs.image_embeddings is not None:
                hidden[inputs.image_rows], *deep_features = inputs.image_embeddings.split(width, 1)
            if self.layer_embeddings:
                carried = self.layer_embeddings(inputs, hidden)
        elif self.spec.carried_width:
            hidden, carried = hidden[:, :width], hidden[:, width:]

        hidden = self.stack(hidden, inputs, cache, observe, layer_embeddings=carried, deep_features=deep_features)
        if carried is None or self.head or self.pooler:
            return hidden
        both = self.ops.empty(len(hidden), self.input_width)
        self.ops.copy(both[:, :width], hidden)
        self.ops.copy(both[:, width:], carried)
        return both

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None, *, top: int = 0) -> Tensor:
        assert self.head, "only the last stage has the head"
        spec = self.spec
        logits = self.head.top(hidden, top) if top and adapter_slots is None else self.head(hidden, torch.float32)
        if self._adapt_head:
            with self.adapters.for_rows(adapter_slots):
                self._adapt_head(hidden, logits)
        if spec.logit_scale != 1 or spec.logit_soft_cap:
            self.ops.scale(logits, spec.logit_scale, spec.logit_soft_cap)
        return self.group.all_gather(logits, spec.vocab_widths)

    def positions(self, images: Sequence[ImageSpan], count: int) -> np.ndarray:
        if self.vision is None:
            raise InvalidRequest(_TEXT_ONLY)
        return self.vision.positions(images, count)

    def position_offset(self, length: int) -> int:
        short_context = self.spec.short_context
        return short_context if length > short_context else 0

    def encode_image(self, pixels: np.ndarray) -> Tensor:
        if self.tower is None:
            raise InvalidRequest(_TEXT_ONLY)
        return self.tower(pixels)

    def _embed_tokens(self, token_ids: Tensor) -> Tensor:
        assert self.embedding, "a later stage takes the hidden state of the stage before"
        embedded = self.embedding(token_ids)
        if self._adapt_embedding:
            self._adapt_embedding.embed(token_ids, embedded)
        if self.spec.embedding_scale != 1:
            self.ops.scale(embedded, self.spec.embedding_scale)
        return embedded


def _rest_of_prompts(inputs: ModelInputs) -> Tensor:
    """How many tokens follow each. An encoder's step is never recorded, so plain torch may compute it."""
    batch = inputs.batches[FULL]
    lengths = batch.context_lengths.repeat_interleave(batch.query_starts.diff(), output_size=len(inputs.positions))
    return lengths - 1 - inputs.positions
