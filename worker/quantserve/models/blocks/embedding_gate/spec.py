"""Describe the block that adds a per-layer embedding to the residual."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import split_width
from quantserve.models.describe.tensors import Matrix
from quantserve_kernels.activations import Activation

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class EmbeddingGateSpec(BlockSpec):
    """`down(activation(gate(x)) * embedding)`."""

    gate: Matrix
    down: Matrix
    activation: Activation
    first_column: int  # of its embedding, among all layers'

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + len(self.gate.rows))

    @property
    def most_ranks(self) -> int:
        return len(self.gate.rows)

    @property
    def shared_units(self) -> str:
        return "columns of a per-layer embedding"

    def shard(self, rank: int, ranks: int) -> EmbeddingGateSpec:
        shares = split_width(len(self.gate.rows), ranks, self.down.stored.group_size)
        return replace(
            self,
            gate=self.gate.take(shares[rank]),
            down=self.down.take_inputs(shares, rank),
            first_column=self.first_column + shares[rank].start,
        )

    @property
    def workspace_elements(self) -> int:
        return 2 * len(self.gate.rows)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.embedding_gate.layer import EmbeddingGate

        return EmbeddingGate(self, loader)
