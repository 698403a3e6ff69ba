"""Describe a Mamba-2 block, and share it among ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import RECURRENT, CacheKind
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import scale, split_evenly
from quantserve.models.describe.tensors import Matrix, Norm, Vector

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class MambaSpec(BlockSpec):
    """Ranks divide the groups, since a group's heads share B, C and a norm."""

    heads: int
    groups: int
    xbc: tuple[Matrix, ...]  # the input to scan; B, which writes the state; and C, which reads it
    convolution: tuple[Vector, ...]  # [channels, 1, width] for each of those
    convolution_bias: tuple[Vector, ...]  # likewise, or empty
    z: Matrix  # gates the output
    dt: Matrix  # with dt_bias, sets each head's time step
    dt_bias: Vector
    a_log: Vector  # sets how fast the state decays in that time
    skip: Vector  # multiplies the input that goes round the scan
    norm: Norm  # of the gated output, a group at a time
    out: Matrix

    def __post_init__(self) -> None:
        if len(self.dt.rows) != self.heads or self.heads % self.groups or len(self.xbc[1].rows) % self.groups:
            raise ValueError(f"{self.dt.stored.module} does not fit its heads and groups.")

    @property
    def width(self) -> int:
        return len(self.z.rows)

    @property
    def channels(self) -> int:
        return sum(len(part.rows) for part in self.xbc)

    @property
    def history_shape(self) -> tuple[int, int]:
        """Of the convolution's earlier inputs."""
        return self.convolution[0].shape[-1] - 1, self.channels

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """Heads, the state's size and a head's."""
        return self.heads, len(self.xbc[1].rows) // self.groups, self.width // self.heads

    @property
    def most_ranks(self) -> int:
        return self.groups

    @property
    def shared_units(self) -> str:
        return "groups of Mamba heads"

    def shard(self, rank: int, ranks: int) -> MambaSpec:
        shares = split_evenly(self.groups, ranks)
        widths = [scale(share, self.width // self.groups) for share in shares]
        heads = scale(shares[rank], self.heads // self.groups)
        states = scale(shares[rank], self.state_shape[1])
        channels = widths[rank], states, states
        return replace(
            self,
            heads=len(heads),
            groups=len(shares[rank]),
            xbc=tuple(map(Matrix.take, self.xbc, channels)),
            convolution=tuple(map(Vector.take, self.convolution, channels)),
            convolution_bias=tuple(map(Vector.take, self.convolution_bias, channels)),
            z=self.z.take(widths[rank]),
            dt=self.dt.take(heads),
            dt_bias=self.dt_bias.take(heads),
            a_log=self.a_log.take(heads),
            skip=self.skip.take(heads),
            norm=replace(self.norm, weight=self.norm.weight.take(widths[rank])),
            out=self.out.take_inputs(widths, rank),
        )

    @property
    def cache_kind(self) -> CacheKind:
        return RECURRENT

    @property
    def cache_elements(self) -> int:
        return math.prod(self.history_shape) + math.prod(self.state_shape)

    @property
    def workspace_elements(self) -> int:
        # x, B and C before and after the convolution; z, and the output before and after z gates it.
        return 2 * self.channels + 3 * self.width + self.heads

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"Mamba heads": self.heads}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.mamba.layer import Mamba

        return Mamba(self, loader)
