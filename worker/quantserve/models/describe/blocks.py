"""The blocks of a decoder layer. A block's `shard` is a smaller block of the same kind."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantserve.models.describe.split import scale, split_heads, split_width
from quantserve.models.describe.tensors import Matrix, Norm, Vector


@dataclass(frozen=True)
class AttentionSpec:
    module: str
    heads: int
    kv_heads: int
    head_dim: int
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    window: int | None = None
    gated: bool = False  # each head's rows of q are followed by as many that gate its output

    def shard(self, rank: int, ranks: int) -> AttentionSpec:
        shares = split_heads(self.heads, self.kv_heads, ranks)
        heads, kv_heads = shares[rank]
        return replace(
            self,
            heads=len(heads),
            kv_heads=len(kv_heads),
            q=self.q.take(scale(heads, len(self.q.rows) // self.heads)),
            k=self.k.take(scale(kv_heads, self.head_dim)),
            v=self.v.take(scale(kv_heads, self.head_dim)),
            out=self.out.take_inputs([scale(share, self.head_dim) for share, _ in shares], rank),
        )


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet: a short convolution and then a recurrence, with a state of fixed size in place of a KV cache."""

    heads: int  # of values
    key_heads: int
    key_dim: int
    value_dim: int
    qkv: tuple[Matrix, ...]
    convolution: tuple[Vector, ...]  # [channels, 1, width] for q, k and v
    z: Matrix
    a: Matrix
    b: Matrix
    a_log: Vector
    dt_bias: Vector
    norm: Norm
    out: Matrix

    @property
    def history_shape(self) -> tuple[int, int]:
        return self.convolution[0].shape[-1] - 1, sum(len(part.rows) for part in self.qkv)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_dim, self.value_dim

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


@dataclass(frozen=True)
class MlpSpec:
    """`down(silu(gate(x)) * up(x))`, or without a gate `down(gelu(up(x)))`."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    gelu_approximation: str = "none"

    def shard(self, rank: int, ranks: int) -> MlpSpec:
        shares = split_width(len(self.up.rows), ranks, self.down.stored.group_size)
        return replace(
            self,
            gate=self.gate and self.gate.take(shares[rank]),
            up=self.up.take(shares[rank]),
            down=self.down.take_inputs(shares, rank),
        )


@dataclass(frozen=True)
class LayerSpec:
    index: int
    mixer_norm: Norm
    mixer: AttentionSpec | DeltaNetSpec
    mlp_norm: Norm
    mlp: MlpSpec

    def shard(self, rank: int, ranks: int) -> LayerSpec:
        return replace(self, mixer=self.mixer.shard(rank, ranks), mlp=self.mlp.shard(rank, ranks))
