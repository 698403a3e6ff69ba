"""A whole model, or the share of it that one rank holds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.layer import BlockSpec, LayerSpec
from quantserve.models.describe.layer_embeddings import LayerEmbeddingsSpec
from quantserve.models.describe.learned_positions import LearnedPositionsSpec
from quantserve.models.describe.mtp import MtpSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import split_width
from quantserve.models.describe.tensors import Matrix, Norm, bytes_of
from quantserve.models.pooling.spec import PoolerSpec
from quantserve.models.vision.spec import VisionSpec

MMPROJ = "mmproj"  # the `unserved_tower` of every GGUF model: if it has a tower, that is a file of this name


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    hidden_size: int
    vocab_size: int
    max_positions: int
    embedding: Matrix | None
    embedding_scale: float = 1.0  # of tokens' embeddings, not of images'
    learned_positions: LearnedPositionsSpec | None = None
    layer_embeddings: LayerEmbeddingsSpec | None = None
    carried_width: int = 0  # of the per-layer embeddings, which pass from stage to stage beside the residual
    layers: tuple[LayerSpec, ...]
    norm: Norm | None
    head: Matrix | None
    pooler: PoolerSpec | None = None  # in place of the head
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None  # the scaled logits become cap * tanh(logits / cap)
    mtp: MtpSpec | None = None
    vision: VisionSpec | None = None
    unserved_tower: str | None = None  # the name of a vision tower that the model has and we do not run
    vocab_widths: tuple[int, ...] = ()  # of every rank's share of the head

    def __post_init__(self) -> None:
        for table in (self.embedding, self.head):
            if table and table.stored.shape != (self.vocab_size, self.hidden_size):
                raise ValueError(f"{table.stored.module} is not {self.vocab_size} x {self.hidden_size}.")
        if table := self.embedding:
            stored = table.stored
            if table.bias or stored.hadamard_size or stored.has_low_rank:
                raise ValueError(f"{stored.module} is a lookup table, which takes no bias, rotation or adaptor.")
        if self.layer_embeddings and len(self.layer_embeddings.table.columns) != self.carried_width:
            raise ValueError(f"{self.layer_embeddings.table.stored.module} is not {self.carried_width} wide.")
        if self.head and self.pooler:
            raise ValueError("A model has a head or a pooler, not both.")
        if self.is_encoder and not self._shares_one_cache:
            raise ValueError("Attention that is two-way must be so in every layer, with the same heads.")
        self._loans()  # it raises if a block has no cache to borrow
        if self.logit_soft_cap is not None and self.logit_soft_cap <= 0:
            raise ValueError(f"A soft cap must be positive, not {self.logit_soft_cap}.")

    @property
    def tied(self) -> bool:
        return self.embedding is not None and self.head is not None and self.embedding.stored is self.head.stored

    @property
    def blocks(self) -> list[BlockSpec]:
        """Those of the MTP head too."""
        layers = (*self.layers, self.mtp.layer) if self.mtp else self.layers
        return [block for layer in layers for block in layer.blocks]

    @property
    def short_context(self) -> int:
        """A sequence that outgrows so many tokens must be computed again from its start. 0 if none must."""
        return max((rope.short_context for rope in self._ropes), default=0)

    def rope_bytes(self, positions: int) -> int:
        """Of the tables of cosines and sines, which are float32."""
        return sum((positions + rope.short_context) * 2 * len(rope.frequencies) * 4 for rope in self._ropes)

    @cached_property
    def _ropes(self) -> set[RopeSpec]:
        return {block.rope_table for block in self.blocks if block.rope_table}

    @property
    def looks_ahead(self) -> bool:
        """Whether a step must hold all that is left of any image that it shows."""
        return self.vision is not None and any(block.looks_ahead for block in self.blocks)

    @cached_property
    def is_encoder(self) -> bool:
        return any(block.sees_whole_prompts for block in self.blocks)

    @property
    def _shares_one_cache(self) -> bool:
        keepers = [block for block in self.blocks if block.cache_kind is not None]
        return all(block.sees_whole_prompts and block.sizes == keepers[0].sizes for block in keepers)

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether each prompt must be computed in one step, from its first token."""
        return self.is_encoder or (self.pooler is not None and self.pooler.reads_every_row)

    @property
    def uncut_runs(self) -> list[range]:
        """The layers, in runs that must each be on one stage: a cache and an image's features stay on theirs."""
        starts = set(range(len(self.layers)))
        starts -= set(range(1, self.vision.deep_layers if self.vision else 0))
        for lender, borrower in self._loans():
            starts -= set(range(lender + 1, borrower + 1))
        return [range(start, stop) for start, stop in pairwise([*sorted(starts), len(self.layers)])]

    def _loans(self) -> list[tuple[int, int]]:
        """For each block that borrows a cache, the place of the lender's layer and of its own."""
        loans = []
        keepers: dict[CacheKind | None, tuple[int, BlockSpec]] = {}
        for place, layer in enumerate(self.layers):
            for block in layer.blocks:
                keeper = keepers.get(block.cache_kind)
                if not block.borrows_cache:
                    keepers[block.cache_kind] = place, block
                elif keeper and block.can_read_cache_of(keeper[1]):
                    loans.append((keeper[0], place))
                else:
                    raise ValueError(f"Layer {layer.index} has no cache to read.")
        return loans

    @property
    def most_tensor_ranks(self) -> int:
        return min(block.most_ranks for block in self.blocks)

    @property
    def cache_elements(self) -> dict[CacheKind, int]:
        """For each kind of cache, the values of one token, or of one recurrent state, over all layers."""
        elements: Counter[CacheKind] = Counter()
        for block in self.blocks:
            if block.cache_kind is not None and not (block.sees_whole_prompts and elements):
                elements[block.cache_kind] += block.cache_elements
        return dict(elements)

    @property
    def workspace_elements(self) -> int:
        """About the most activations that a token of a step needs at once."""
        return 4 * self.hidden_size + 2 * self.carried_width + max(block.workspace_elements for block in self.blocks)

    @property
    def weight_bytes(self) -> int:
        layers = sum(layer.weight_bytes for layer in self.layers)
        if self.layer_embeddings:
            layers += self.layer_embeddings.weight_bytes
        others = (self.learned_positions, self.norm, self.head, self.pooler, self.mtp, self.vision)
        return self._embedding_bytes + layers + bytes_of(others)

    @property
    def _embedding_bytes(self) -> int:
        if self.embedding is None or self.tied:  # a tied one is counted as the head
            return 0
        return self.embedding.nbytes

    def stage(self, layers: range) -> ModelSpec:
        """A pipeline stage: these layers, and what comes before the first layer or after the last."""
        stage = replace(self, layers=self.layers[layers.start : layers.stop])
        if layers.stop < len(self.layers):
            stage = replace(stage, norm=None, head=None, pooler=None, mtp=None)
        if layers.start > 0:
            embedding = self.embedding if stage.mtp else None  # an MTP head embeds the tokens that it drafts
            stage = replace(stage, vision=None, learned_positions=None, layer_embeddings=None, embedding=embedding)
        return stage

    def shard(self, rank: int, ranks: int) -> ModelSpec:
        if self.vocab_widths:
            raise ValueError("This model is sharded already.")
        vocabulary = split_width(self.vocab_size, ranks)
        return replace(
            self,
            layers=tuple(layer.shard(rank, ranks) for layer in self.layers),
            embedding=self.embedding and self.embedding.take(vocabulary[rank]),
            layer_embeddings=self.layer_embeddings and self.layer_embeddings.shard(rank, ranks),
            head=self.head and self.head.take(vocabulary[rank]),
            mtp=self.mtp and self.mtp.shard(rank, ranks),
            vision=self.vision and self.vision.shard(rank, ranks),
            vocab_widths=tuple(map(len, vocabulary)),
        )
