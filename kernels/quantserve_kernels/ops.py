"""The operations that a model is written in. Each backend implements them once.

Activations have the backend's `dtype`. Any of them may be a strided view, so long as its last
dimension is contiguous. Norm weights, biases, rotary angles and recurrent state are float32.
Indices are int32.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.grouped import Choices, Grouping, Member
from quantserve_kernels.low_rank import LowRank
from quantserve_kernels.penalties import PenalizedRows, penalize
from quantserve_kernels.routing import Routing
from quantserve_kernels.sampling import SamplingRows, forbid, noise_keys, sample
from quantserve_kernels.weight import Weight

LARGEST_TOP = 64  # for `top_linear`. With more, finding them would read most of the weight anyway


class Declined(Exception):
    """A backend has no kernel for a weight. The message says why."""


class Unusable(RuntimeError):
    """A backend cannot run here at all. The message names the cause and the remedy."""


class Packed(Protocol):
    """A weight in a backend's own layout, the only copy that stays in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Where one step's T tokens, from S sequences, sit in the caches.

    Rows that pad a captured step have slot -1 and no state. What is computed for them is finite, and never read.
    Each may be a one-token sequence with context length 0. Except for the C kernels, they may also follow the last
    sequence and belong to none, and a sequence may have no rows.
    """

    slots: Tensor  # [T] block * block_size + offset, where each token's key and value go
    query_starts: Tensor  # [S + 1] each sequence's first row
    context_lengths: Tensor  # [S] cached tokens, this step's included
    block_tables: Tensor  # [S, most blocks]; entries past the context or before a window hold any valid block
    state_reads: Tensor  # [S] the recurrent state to start from; -1 for zeros
    state_writes: Tensor  # [T] where the state after each token is kept; -1 for nowhere
    longest_query: int  # no sequence has more rows


@dataclass(frozen=True)
class KVCache:
    """One layer's pages. Only the backend that made them knows their layout, blocks first."""

    keys: Tensor
    values: Tensor
    kv_heads: int
    head_dim: int
    block_size: int
    key_scale: float = 1.0  # an fp8 cache holds key / key_scale, clamped to its range
    value_scale: float = 1.0


@dataclass(frozen=True)
class LatentCache:
    """One layer's pages of latent attention: `width` values a token, held once. Blocks come first."""

    pages: Tensor
    width: int  # all of them are the token's key, for every head
    value_width: int  # the first so many are its value too
    block_size: int
    scale: float = 1.0  # as a KVCache's


class Ops(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype  # of a KV cache that is not fp8
    embeds_packed = False  # whether it has `embed_packed`; if not, a quantized embedding is held in 16 bits

    @abstractmethod
    def pack(self, weight: Weight) -> Packed:
        """Lay a weight out for `linear`, or raise `Declined`."""

    def pack_head(self, weight: Weight, *, may_round: bool) -> Packed:
        """As `pack`, for the output head. With `may_round` it may be narrowed within the accuracy bound."""
        return self.pack(weight)

    def pack_embedding(self, weight: Weight) -> Packed:
        """As `pack`, for `embed_packed`. A tied head multiplies by it too."""
        return self.pack(weight)

    def pack_sensitive(self, weight: Weight) -> Packed:
        """As `pack`, for a small matrix whose errors count most. A backend that would round it again does not."""
        return self.pack(weight)

    @abstractmethod
    def pack_exact(self, weight: Tensor) -> Packed:
        """As `pack`, for a router: `linear` then rounds neither the matrix nor its inputs, and sums in float32.

        Its inputs may be float32.
        """

    @abstractmethod
    def pack_heads(self, weight: Tensor) -> Packed:
        """Lay float32 matrices [heads, N, K] out for `head_linear`. They may be rounded to 16 bits."""

    @abstractmethod
    def pack_group(self, members: Iterable[Member[Weight]], shape: tuple[int, int]) -> Packed:
        """Lay matrices of one shape out for `grouped_linear`, or raise `Declined`.

        The members come in order of index and output, and are decoded as they are asked for: keep few at a time.
        """

    @abstractmethod
    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x [T, K] @ weight.T + bias`. `out` may be a column slice, and may be float32."""

    def top_linear(self, x: Tensor, weight: Any, bias: Tensor | None, out: Tensor, columns: slice, top: int) -> None:
        """`linear` into `out[:, columns]`, whose earlier columns are filled.

        An output that is not among its row's `top` largest so far may be -inf instead.
        """
        self.linear(x, weight, bias, out[:, columns])

    def gated_linear(
        self, x: Tensor, weight: Any, bias: Tensor | None, activation: Activation | ClampedSwiglu
    ) -> Tensor:
        """`linear`, and then `activate` with the first half of its outputs as the gate of the second."""
        return self.activate(activation, *self.linear(x, weight, bias).chunk(2, 1))

    @abstractmethod
    def head_linear(self, x: Tensor, weight: Any, out: Tensor) -> None:
        """Each head of x [T, heads, K] times its own matrix, into `out` [T, heads, N]."""

    def new_adapter_pool(self, elements: int) -> Tensor:
        """Zeros, for `LowRank.pool`. They take up their memory at once."""
        return torch.zeros(elements, dtype=self.cache_dtype, device=self.device)

    @abstractmethod
    def add_low_rank(self, x: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        """Change a layer's `out` as each row's adapter does. `slots` [T] is -1 in a row that has none."""

    @abstractmethod
    def look_up_low_rank(self, ids: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        """Write each token's row of its adapter's `lookup` to the start of its row of `out`. The rest is left."""

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None, scales: Tensor | None = None
    ) -> Choices:
        """Choose from float32 logits [T, experts]. A row whose `live` [T] is zero chooses none.

        Each weight is multiplied by its expert's entry in float32 `scales` [experts].
        A row of NaN still chooses experts that exist, with weights of NaN.
        """

    @abstractmethod
    def group_choices(self, chosen: Tensor, matrices: int, totals: Tensor | None = None) -> Grouping:
        """Sort the pairs of `chosen` [T, k], leaving out those of -1. Add their counts to int64 `totals` [matrices]."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, group: Any, grouping: Grouping) -> Tensor:
        """[T * k, N]: each pair's input times the matrix that it chose. x has a row for each token, or for each pair.

        The row of a pair whose matrix is not in the group may hold anything, and its input is not read.
        """

    @abstractmethod
    def combine(
        self, x: Tensor, choices: Choices, held: range, shared: Tensor | None = None, shared_gate: Tensor | None = None
    ) -> Tensor:
        """[T, H]: the weighted sum of each token's rows of x [T * k, H] whose experts are `held`, in order of choice.

        It adds `shared` [T, H] too, times the sigmoid of float32 `shared_gate` [T, 1].
        """

    @abstractmethod
    def embed(self, ids: Tensor, table: Tensor, first_id: int, row_scale: Tensor | None = None) -> Tensor:
        """Rows `ids - first_id` of a float or int8 table, times their scale; zeros for ids outside it."""

    def embed_packed(self, ids: Tensor, weight: Any, first_id: int) -> Tensor:
        """As `embed`, from what `pack_embedding` made of a `QuantWeight`."""
        raise NotImplementedError

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, in x's dtype."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
        """Normalize the last dimension of x [T, H] or [T, heads, D]. `out` may be x, or float32.

        A `weight` of [heads, D] gives each head its own.
        """

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add x to `residual` in place, and return the sum's norm."""

    @abstractmethod
    def layer_norm_of_sum(self, x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """The LayerNorm of `x + addend`, which are [T, H] and stay as they are."""

    @abstractmethod
    def add(self, total: Tensor, x: Tensor) -> None:
        """`total += x`, both [T, H]."""

    def copy(self, out: Tensor, x: Tensor) -> None:
        """Both are [T, H]."""
        out.copy_(x)

    @abstractmethod
    def activate(self, activation: Activation | ClampedSwiglu, x: Tensor, times: Tensor | None = None) -> Tensor:
        """`activation(x)`, or as a gate `activation(x) * times`. Both are [T, H]. A ClampedSwiglu needs both."""

    def scale_rows(self, x: Tensor, factors: Tensor) -> None:
        """Multiply x [T, H] in place by float32 `factors` [T, 1]."""
        x.mul_(factors)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> None:
        """Multiply x [T, H] in place, and then make it `soft_cap * tanh(x / soft_cap)`. It may be float32."""
        if soft_cap is None:
            x.mul_(factor)
        else:
            x.mul_(factor / soft_cap).tanh_().mul_(soft_cap)

    @abstractmethod
    def hadamard(self, x: Tensor, size: int) -> Tensor:
        """Multiply each run of `size` columns by the Sylvester Hadamard matrix over sqrt(size)."""

    def expect_attention(self, heads: int, kv_heads: int, head_dim: int, block_size: int) -> None:  # noqa: B027
        """Says, before `prepare`, that a layer has these sizes, a 16-bit cache, and neither a window nor sinks."""

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, fp8_scales: tuple[float, float] | None = None
    ) -> KVCache:
        """Pages of `cache_dtype`, or of float8_e4m3fn when given the scales of keys and values."""
        dtype = torch.float8_e4m3fn if fp8_scales else self.cache_dtype
        keys, values = torch.zeros(2, blocks, kv_heads, block_size, head_dim, dtype=dtype, device=self.device)
        return KVCache(keys, values, kv_heads, head_dim, block_size, *(fp8_scales or ()))

    def new_latent_cache(
        self, blocks: int, block_size: int, width: int, value_width: int, fp8_scale: float | None = None
    ) -> LatentCache:
        """As `new_cache`."""
        dtype = torch.float8_e4m3fn if fp8_scale else self.cache_dtype
        pages = torch.zeros(blocks, block_size, width, dtype=dtype, device=self.device)
        return LatentCache(pages, width, value_width, block_size, fp8_scale or 1.0)

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, adjacent: bool = False) -> None:
        """Rotate x [T, heads, R] into `out`, which may be x. `angles` [T, R] holds R/2 cosines and then R/2 sines.

        Dimension i pairs with i + R/2, or if `adjacent`, 2i with 2i + 1. Each keeps its place.
        """

    @abstractmethod
    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch
    ) -> None:
        """Rotate q [T, heads, D] in place, and store v and the rotated k [T, kv_heads, D].

        `angles` [T, R] holds R/2 cosines and then R/2 sines. Of a head's first R dimensions,
        i pairs with i + R/2; the others are not rotated. Without angles, none is.
        """

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
        *,
        sinks: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, [T, heads * D]. A token sees back `window` tokens at most, itself included.

        float32 `sinks` [heads] is one more logit in each softmax, which is not scaled and has no value.
        `ahead` [T] lets a token see so many later ones too. They are in this step, and a later token sees no less far.
        A block that lies wholly before the window of a sequence's first query may be another's, and hold NaN.
        """

    @abstractmethod
    def cache_latent(self, latent: Tensor, cache: LatentCache, batch: Batch) -> None:
        """Store `latent` [T, width]."""

    @abstractmethod
    def latent_attention(self, q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> Tensor:
        """Causal attention of q [T, heads, width] on the latents, [T, heads, value_width]."""

    @abstractmethod
    def causal_conv(
        self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch, bias: Tensor | None = None
    ) -> Tensor:
        """SiLU of the depthwise convolution of x [T, C] with float32 `weight` [C, W] and `bias` [C].

        `states` [slots, W - 1, C] holds earlier inputs, oldest first. A sequence may write the slot it reads.
        """

    @abstractmethod
    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule, [T, value heads, Dv], over `states` [slots, value heads, Dk, Dv].

        `qkv` holds the query heads, as many key heads, then the value heads; a and b are [T, value heads].
        """

    @abstractmethod
    def selective_scan(
        self, xbc: Tensor, dt: Tensor, a_log: Tensor, dt_bias: Tensor, skip: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        """Mamba-2's recurrence, [T, heads * P], over `states` [slots, heads, N, P].

        `xbc` holds x [heads, P], then B and C [groups, N]; consecutive heads share a group. dt is [T, heads].
        With d = softplus(dt + dt_bias): state = exp(-exp(a_log) d) state + d B x, and the output is C state + skip x.
        """

    def penalize(self, logits: Tensor, counts: Tensor, penalized: PenalizedRows) -> None:
        """As `penalties.penalize` defines it."""
        penalize(logits, counts, penalized)

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """As `sampling.forbid` defines it."""
        forbid(logits, rows, allowed)

    def noise_keys(self, counters: Tensor) -> Tensor:
        """As `sampling.noise_keys` defines them."""
        return noise_keys(counters)

    def sample(self, logits: Tensor, rows: SamplingRows | None) -> Tensor:
        """One token for each row of float32 logits, as `sampling.sample` defines it."""
        return sample(logits, rows)

    def empty(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for an activation. A step that may be captured allocates in no other way."""
        return torch.empty(rows, columns, dtype=dtype or self.dtype, device=self.device)

    def prepare(self, largest_step: int) -> None:  # noqa: B027
        """Called once, when every weight is packed and before the first step."""

    def touch_cache(self) -> bool:
        """Make a little more of the caches resident, on any thread. False when all is."""
        return False

    def promised_bytes(self) -> int:
        """Of host memory that this process's caches hold but have not touched, so that the system counts it as free."""
        return 0

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """Record `step` and return a function that runs it again, or None if this backend cannot.

        The step consists of these ops and of views (on CUDA, of collectives too), and reads its
        inputs from tensors that stay where they are. It may be run while it is recorded.
        Recordings share their memory, so a result is good until the next one is replayed.
        """
        return None
