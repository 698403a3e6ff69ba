"""Describe attention, and read it from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.describe.caches import CacheKind
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.split import scale, split_heads
from quantserve.models.describe.tensors import Matrix, Norm

if TYPE_CHECKING:
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader

_LARGEST_HEAD = 4096


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    module: str  # where a checkpoint keeps the scales of an fp8 cache
    heads: int
    kv_heads: int
    head_dim: int
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    scale: float  # multiplies the scores
    rope: RopeSpec | None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    norms_span_heads: bool = False  # q_norm and k_norm each take all heads as one vector, not a head at a time
    kv_copies: int = 1  # how many ranks hold these KV heads; `shard` sets it
    window: int | None = None  # how many tokens a token sees, its own included
    gated: bool = False  # each head's rows of q are followed by as many that gate its output

    def __post_init__(self) -> None:
        kv_rows = self.kv_heads * self.head_dim
        if (
            len(self.q.rows) != self.heads * self._q_rows_per_head
            or len(self.k.rows) != kv_rows
            or len(self.v.rows) != kv_rows
        ):
            raise ValueError(f"The projections of {self.module} do not fit its heads.")
        if not self._norms_fit:
            raise ValueError(f"The q and k norms of {self.module} do not fit its heads.")
        if self.rope and 2 * len(self.rope.frequencies) > self.head_dim:
            raise ValueError(f"The RoPE of {self.module} is wider than its heads.")
        if self.window is not None and self.window < 1:
            raise ValueError(f"The window of {self.module} holds no token.")

    @property
    def _norms_fit(self) -> bool:
        widths = [len(norm.weight.rows) for norm in (self.q_norm, self.k_norm) if norm]
        if self.norms_span_heads:
            return widths == [self.heads * self.head_dim, self.kv_heads * self.head_dim]
        return all(width == self.head_dim for width in widths)

    @property
    def _q_rows_per_head(self) -> int:
        return 2 * self.head_dim if self.gated else self.head_dim

    @property
    def most_ranks(self) -> int:
        return self.heads

    def shard(self, rank: int, ranks: int) -> AttentionSpec:
        shares = split_heads(self.heads, self.kv_heads, ranks)
        heads, kv_heads = shares[rank]
        return replace(
            self,
            heads=len(heads),
            kv_heads=len(kv_heads),
            q=self.q.take(scale(heads, self._q_rows_per_head)),
            k=self.k.take(scale(kv_heads, self.head_dim)),
            v=self.v.take(scale(kv_heads, self.head_dim)),
            out=self.out.take_inputs([scale(share, self.head_dim) for share, _ in shares], rank),
            q_norm=self._norm_of(self.q_norm, heads),
            k_norm=self._norm_of(self.k_norm, kv_heads),
            kv_copies=[share for _, share in shares].count(kv_heads),
        )

    def _norm_of(self, norm: Norm | None, heads: range) -> Norm | None:
        if norm is None or not self.norms_span_heads:
            return norm
        return replace(norm, weight=norm.weight.take(scale(heads, self.head_dim)))

    @property
    def cache_kind(self) -> CacheKind:
        return CacheKind(window=self.window)

    @property
    def cache_elements(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    @property
    def workspace_elements(self) -> int:
        # The output, and its gated copy if there is one, take as much as q.
        return 2 * len(self.q.rows) + len(self.k.rows) + len(self.v.rows)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"Heads": self.heads, "KV heads": self.kv_heads}

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.attention.layer import Attention

        return Attention(self, loader)


def read_head_dim(config: Config) -> int:
    implied = config.size("hidden_size") // config.size("num_attention_heads")
    return config.size("head_dim", min(max(implied, 1), _LARGEST_HEAD), most=_LARGEST_HEAD)


def read_window(config: Config) -> int | None:
    return config.size("sliding_window") if config.has("sliding_window") else None


def read_windows(decoder: Decoder, window: int | None = None, first_windowed: int = 0) -> list[int | None]:
    """Each layer's window. Those from `first_windowed` on have `window`, unless the config lists the layers' types."""
    usual = ["full_attention"] * decoder.depth
    if window is not None:
        for index in range(first_windowed, decoder.depth):
            usual[index] = "sliding_attention"
    kinds = decoder.layer_types(("full_attention", "sliding_attention"), usual)
    if window is None and "sliding_attention" in kinds:
        why = "this model has no sliding window in use. Correct layer_types, or the model_type"
        decoder.config.refuse("layer_types", why)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def read_attention(
    decoder: Decoder,
    module: str,
    *,
    rope: RopeSpec | None,
    window: int | None = None,
    scale: float | None = None,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: bool = False,
    norms_span_heads: bool = False,
    gated: bool = False,
) -> AttentionSpec:
    """Without a `scale`, scores are divided by the square root of the head size."""
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    head_dim = read_head_dim(config)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    config.require(heads % kv_heads == 0, "num_key_value_heads", "a divisor of num_attention_heads")
    inventory.use_kv_scales(module)

    def projection(name: str, count: int) -> Matrix:
        return inventory.matrix(f"{module}.{name}", count * head_dim, hidden, bias=qkv_bias)

    def norm(name: str, count: int) -> Norm:
        return decoder.norm(f"{module}.{name}", count * head_dim if norms_span_heads else head_dim)

    return AttentionSpec(
        module=module,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        q=projection("q_proj", 2 * heads if gated else heads),
        k=projection("k_proj", kv_heads),
        v=projection("v_proj", kv_heads),
        out=inventory.matrix(f"{module}.o_proj", hidden, heads * head_dim, bias=out_bias),
        scale=head_dim**-0.5 if scale is None else scale,
        rope=rope,
        q_norm=norm("q_norm", heads) if qk_norm else None,
        k_norm=norm("k_norm", kv_heads) if qk_norm else None,
        norms_span_heads=norms_span_heads,
        window=window,
        gated=gated,
    )
