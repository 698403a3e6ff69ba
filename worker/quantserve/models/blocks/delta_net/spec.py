"""Describe a Gated DeltaNet, and share it among ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import RECURRENT, CacheKind
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import scale, split_heads
from quantserve.models.describe.tensors import Matrix, Norm, Vector

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader

Runs = tuple[Matrix, ...]  # one projection, whose rows may lie apart in the stored matrix


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(BlockSpec):
    heads: int  # of values
    key_heads: int
    key_dim: int
    value_dim: int
    qkv: tuple[Runs, ...]
    convolution: tuple[Vector, ...]  # [channels, 1, width] for q, k and v
    z: Runs  # gates the output
    a: Runs  # with a_log and dt_bias, sets how fast the state decays
    b: Runs  # sets how strongly a token is written
    a_log: Vector
    dt_bias: Vector
    norm: Norm
    out: Matrix

    def __post_init__(self) -> None:
        keys, values = self.key_heads * self.key_dim, self.value_width
        if list(map(_rows, self.qkv)) != [keys, keys, values]:
            raise ValueError(f"{self.qkv[0][0].stored.module} does not fit its heads.")

    @property
    def channels(self) -> int:
        return sum(map(_rows, self.qkv))

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def history_shape(self) -> tuple[int, int]:
        """Of the convolution's earlier inputs."""
        return self.convolution[0].shape[-1] - 1, self.channels

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_dim, self.value_dim

    @property
    def most_ranks(self) -> int:
        return self.heads

    def shard(self, rank: int, ranks: int) -> DeltaNetSpec:
        shares = split_heads(self.heads, self.key_heads, ranks)
        heads, key_heads = shares[rank]
        keys, values = scale(key_heads, self.key_dim), scale(heads, self.value_dim)
        return replace(
            self,
            heads=len(heads),
            key_heads=len(key_heads),
            qkv=tuple(map(_take, self.qkv, (keys, keys, values))),
            convolution=tuple(map(Vector.take, self.convolution, (keys, keys, values))),
            z=_take(self.z, values),
            a=_take(self.a, heads),
            b=_take(self.b, heads),
            a_log=self.a_log.take(heads),
            dt_bias=self.dt_bias.take(heads),
            out=self.out.take_inputs([scale(share, self.value_dim) for share, _ in shares], rank),
        )

    @property
    def cache_kind(self) -> CacheKind:
        return RECURRENT

    @property
    def cache_elements(self) -> int:
        return math.prod(self.history_shape) + math.prod(self.state_shape)

    @property
    def workspace_elements(self) -> int:
        # q, k and v before and after the convolution; z, and the output before and after z gates it.
        return 2 * self.channels + 3 * self.value_width

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"DeltaNet heads": self.heads}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.delta_net.layer import DeltaNet

        return DeltaNet(self, loader)


def _rows(runs: Runs) -> int:
    return sum(len(run.rows) for run in runs)


def _take(runs: Runs, rows: range) -> Runs:
    taken, before = [], 0
    for run in runs:
        inside = range(max(rows.start - before, 0), min(rows.stop - before, len(run.rows)))
        if inside:
            taken.append(run.take(inside))
        before += len(run.rows)
    return tuple(taken)
