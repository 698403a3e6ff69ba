"""Describe an MLP, and read it from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import split_width
from quantserve.models.describe.tensors import Matrix
from quantserve_kernels.activations import Activation, ClampedSwiglu

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    gate: Matrix | None = None
    up: Matrix
    down: Matrix
    activation: Activation | ClampedSwiglu

    @property
    def width(self) -> int:
        return len(self.up.rows)

    @property
    def most_ranks(self) -> int:
        return self.width

    @property
    def shared_units(self) -> str:
        return "rows of an MLP"

    def shard(self, rank: int, ranks: int) -> MlpSpec:
        shares = split_width(self.width, ranks, self.down.stored.group_size)
        return replace(
            self,
            gate=self.gate and self.gate.take(shares[rank]),
            up=self.up.take(shares[rank]),
            down=self.down.take_inputs(shares, rank),
        )

    @property
    def workspace_elements(self) -> int:
        return 3 * self.width if self.gate else 2 * self.width

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"MLP width": self.width}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.mlp.layer import Mlp

        return Mlp(self, loader)


def read_mlp(
    decoder: Decoder, module: str, *, bias: bool = False, width: int | None = None, gated: bool = True
) -> MlpSpec:
    inventory, hidden = decoder.inventory, decoder.hidden_size
    width = width or decoder.config.size("intermediate_size")
    return MlpSpec(
        gate=inventory.matrix(f"{module}.gate_proj", width, hidden, bias=bias) if gated else None,
        up=inventory.matrix(f"{module}.up_proj", width, hidden, bias=bias),
        down=inventory.matrix(f"{module}.down_proj", hidden, width, bias=bias),
        activation=decoder.activation,
    )
