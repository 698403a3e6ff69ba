"""A whole model, or the share of it that one rank holds."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

from quantserve.models.describe.blocks import AttentionSpec, DeltaNetSpec, LayerSpec
from quantserve.models.describe.caches import RECURRENT, CacheKind
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import split_width
from quantserve.models.describe.tensors import Matrix, Norm, views
from quantserve.models.describe.vision import VisionSpec


@dataclass(frozen=True)
class MtpSpec:
    """A multi-token-prediction head: one more layer, which shares the model's embedding and output head."""

    embedding_norm: Norm
    hidden_norm: Norm
    join: Matrix
    layer: LayerSpec
    norm: Norm


@dataclass(frozen=True)
class ModelSpec:
    hidden_size: int
    vocab_size: int
    rope: RopeSpec
    layers: tuple[LayerSpec, ...]
    embedding: Matrix | None
    norm: Norm | None
    head: Matrix | None
    mtp: MtpSpec | None = None
    vision: VisionSpec | None = None
    vocab_widths: tuple[int, ...] = ()  # of every rank's share of the head

    @property
    def tied(self) -> bool:
        return self.embedding is not None and self.head is not None and self.embedding.stored is self.head.stored

    @property
    def mixers(self) -> list[AttentionSpec | DeltaNetSpec]:
        return [layer.mixer for layer in (*self.layers, *([self.mtp.layer] if self.mtp else []))]

    @property
    def most_tensor_ranks(self) -> int:
        """Every rank needs a head of every layer."""
        return min(mixer.heads for mixer in self.mixers)

    @property
    def cache_elements(self) -> dict[CacheKind, int]:
        """For each kind of cache, the values of one token, or of one recurrent state, over all layers."""
        elements: Counter[CacheKind] = Counter()
        for mixer in self.mixers:
            if isinstance(mixer, AttentionSpec):
                elements[CacheKind(mixer.window)] += 2 * mixer.kv_heads * mixer.head_dim
            else:
                elements[RECURRENT] += math.prod(mixer.history_shape) + math.prod(mixer.state_shape)
        return dict(elements)

    @property
    def kv_elements_per_token(self) -> int:
        return sum(elements for kind, elements in self.cache_elements.items() if not kind.recurrent)

    @property
    def state_bytes_per_slot(self) -> int:
        return 4 * self.cache_elements.get(RECURRENT, 0)

    @property
    def workspace_elements(self) -> int:
        """About the most activations that a token of a step needs at once."""
        return 4 * self.hidden_size + 3 * len(self.layers[0].mlp.up.rows)

    @property
    def weight_bytes(self) -> int:
        total = sum(view.nbytes for view in views(self))
        if self.embedding is None:
            return total
        if self.embedding.stored.resident_bits < 8:  # a lookup table of narrower codes is held in 16 bits
            return total - self.embedding.nbytes + 2 * len(self.embedding.rows) * self.hidden_size
        return total - self.embedding.nbytes * self.tied

    def stage(self, layers: range) -> ModelSpec:
        first, last = layers.start == 0, layers.stop == len(self.layers)
        return replace(
            self,
            layers=self.layers[layers.start : layers.stop],
            embedding=self.embedding if first or (last and self.mtp) else None,
            vision=self.vision if first else None,
            norm=self.norm if last else None,
            head=self.head if last else None,
            mtp=self.mtp if last else None,
        )

    def shard(self, rank: int, ranks: int) -> ModelSpec:
        vocabulary = split_width(self.vocab_size, ranks)
        return replace(
            self,
            layers=tuple(layer.shard(rank, ranks) for layer in self.layers),
            embedding=self.embedding and self.embedding.take(vocabulary[rank]),
            head=self.head and self.head.take(vocabulary[rank]),
            mtp=self.mtp and replace(self.mtp, layer=self.mtp.layer.shard(rank, ranks)),
            vision=self.vision and self.vision.shard(rank, ranks),
            vocab_widths=tuple(map(len, vocabulary)),
        )
