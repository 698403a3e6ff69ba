"""Describe a Gated DeltaNet, and read it from a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import RECURRENT, CacheKind
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import scale, split_heads
from quantserve.models.describe.tensors import Matrix, Norm, Vector

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(BlockSpec):
    heads: int  # of values
    key_heads: int
    key_dim: int
    value_dim: int
    qkv: tuple[Matrix, ...]
    convolution: tuple[Vector, ...]  # [channels, 1, width] for q, k and v
    z: Matrix  # gates the output
    a: Matrix  # with a_log and dt_bias, sets how fast the state decays
    b: Matrix  # sets how strongly a token is written
    a_log: Vector
    dt_bias: Vector
    norm: Norm
    out: Matrix

    def __post_init__(self) -> None:
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        if [len(part.rows) for part in self.qkv] != [keys, keys, values]:
            raise ValueError(f"{self.qkv[0].stored.module} does not fit its heads.")

    @property
    def channels(self) -> int:
        return sum(len(part.rows) for part in self.qkv)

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
            qkv=tuple(map(Matrix.take, self.qkv, (keys, keys, values))),
            convolution=tuple(map(Vector.take, self.convolution, (keys, keys, values))),
            z=self.z.take(values),
            a=self.a.take(heads),
            b=self.b.take(heads),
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
        return 2 * self.channels + 3 * len(self.z.rows)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"DeltaNet heads": self.heads}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.delta_net.layer import DeltaNet

        return DeltaNet(self, loader)


def read_delta_net(decoder: Decoder, module: str) -> DeltaNetSpec:
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    config.choice("hidden_act", ("silu", "swish"), "unsupported_activation")  # it follows the convolution too
    heads = config.size("linear_num_value_heads", 32)
    key_heads = config.size("linear_num_key_heads", 16)
    config.require(heads % key_heads == 0, "linear_num_key_heads", "a divisor of linear_num_value_heads")
    key_dim = config.size("linear_key_head_dim", 128)
    value_dim = config.size("linear_value_head_dim", 128)
    kernel_width = config.size("linear_conv_kernel_dim", 4, least=2)

    keys, values = key_heads * key_dim, heads * value_dim
    channels = 2 * keys + values
    parts = range(keys), range(keys, 2 * keys), range(2 * keys, channels)
    qkv = inventory.matrix(f"{module}.in_proj_qkv", channels, hidden)
    convolution = inventory.vector(f"{module}.conv1d.weight", channels, 1, kernel_width)
    return DeltaNetSpec(
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        qkv=tuple(map(qkv.take, parts)),
        convolution=tuple(map(convolution.take, parts)),
        z=inventory.matrix(f"{module}.in_proj_z", values, hidden),
        a=inventory.matrix(f"{module}.in_proj_a", heads, hidden, quantize=False),
        b=inventory.matrix(f"{module}.in_proj_b", heads, hidden, quantize=False),
        a_log=inventory.vector(f"{module}.A_log", heads),
        dt_bias=inventory.vector(f"{module}.dt_bias", heads),
        norm=replace(decoder.norm(f"{module}.norm", value_dim), offset=0.0),
        out=inventory.matrix(f"{module}.out_proj", hidden, values),
    )
