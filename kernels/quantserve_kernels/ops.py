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

from quantserve_kernels.activations import Activation
from quantserve_kernels.grouped import Choices, Grouping, Member
from quantserve_kernels.penalties import PenalizedRows, penalize
from quantserve_kernels.routing import Routing
from quantserve_kernels.sampling import SamplingRows, sample
from quantserve_kernels.weight import Weight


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

    Rows that pad a captured step are one-token sequences with slot -1, context length 0 and no
    state. What is computed for them is never read.
    """

    slots: Tensor  # [T] block * block_size + offset, where each token's key and value go
    query_starts: Tensor  # [S + 1] each sequence's first row
    context_lengths: Tensor  # [S] cached tokens, this step's included
    block_tables: Tensor  # [S, most blocks]; entries past the context or before a window hold any valid block
    state_reads: Tensor  # [S] the recurrent state to start from; -1 for zeros
    state_writes: Tensor  # [T] where the state after each token is kept; -1 for nowhere
    longest_query: int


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


class Ops(ABC):
    name: str
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype  # of a KV cache that is not fp8

    @abstractmethod
    def pack(self, weight: Weight) -> Packed:
        """Lay a weight out for `linear`, or raise `Declined`."""

    def pack_head(self, weight: Weight, *, may_round: bool) -> Packed:
        """As `pack`, for the output head. With `may_round` it may be narrowed within the accuracy bound."""
        return self.pack(weight)

    @abstractmethod
    def pack_exact(self, weight: Tensor) -> Packed:
        """As `pack`, for a router: `linear` then rounds neither the matrix nor its inputs, and sums in float32."""

    @abstractmethod
    def pack_group(self, members: Iterable[Member[Weight]], shape: tuple[int, int]) -> Packed:
        """Lay matrices of one shape out for `grouped_linear`, or raise `Declined`.

        The members come in order of index and output, and are decoded as they are asked for: keep few at a time.
        """

    @abstractmethod
    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x [T, K] @ weight.T + bias`. `out` may be a column slice, and may be float32."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None) -> Choices:
        """Choose from float32 logits [T, experts]. A row whose `live` [T] is zero chooses none.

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

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, in x's dtype."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
        """Normalize the last dimension of x [T, H] or [T, heads, D]. `out` may be x."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add x to `residual` in place, and return the sum's norm."""

    @abstractmethod
    def add(self, total: Tensor, x: Tensor) -> None:
        """`total += x`, both [T, H]."""

    @abstractmethod
    def activate(self, activation: Activation, x: Tensor, times: Tensor | None = None) -> Tensor:
        """`activation(x)`, or as a gate `activation(x) * times`. Both are [T, H]."""

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> None:
        """Multiply x [T, H] in place, and then make it `soft_cap * tanh(x / soft_cap)`. It may be float32."""
        if soft_cap is None:
            x.mul_(factor)
        else:
            x.mul_(factor / soft_cap).tanh_().mul_(soft_cap)

    @abstractmethod
    def hadamard(self, x: Tensor, size: int) -> Tensor:
        """Multiply each run of `size` columns by the Sylvester Hadamard matrix over sqrt(size)."""

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, fp8_scales: tuple[float, float] | None = None
    ) -> KVCache:
        """Pages of `cache_dtype`, or of float8_e4m3fn when given the scales of keys and values."""
        dtype = torch.float8_e4m3fn if fp8_scales else self.cache_dtype
        keys, values = torch.zeros(2, blocks, kv_heads, block_size, head_dim, dtype=dtype, device=self.device)
        return KVCache(keys, values, kv_heads, head_dim, block_size, *(fp8_scales or ()))

    @abstractmethod
    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch
    ) -> None:
        """Rotate q [T, heads, D] in place, and store v and the rotated k [T, kv_heads, D].

        `angles` [T, R] holds R/2 cosines and then R/2 sines. Of a head's first R dimensions,
        i pairs with i + R/2; the others are not rotated. Without angles, none is.
        """

    @abstractmethod
    def attention(self, q: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None) -> Tensor:
        """Causal attention, [T, heads * D]. A token sees `window` tokens at most, itself included.

        A block that lies wholly before the window of a sequence's first query may be another's, and hold NaN.
        """

    @abstractmethod
    def causal_conv(self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """SiLU of the depthwise convolution of x [T, C] with float32 `weight` [C, W].

        `states` [slots, W - 1, C] holds earlier inputs, oldest first. A sequence may write the slot it reads.
        """

    @abstractmethod
    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule, [T, value heads, Dv], over `states` [slots, value heads, Dk, Dv].

        `qkv` holds the query heads, as many key heads, then the value heads; a and b are [T, value heads].
        """

    def penalize(self, logits: Tensor, counts: Tensor, penalized: PenalizedRows) -> None:
        """As `penalties.penalize` defines it."""
        penalize(logits, counts, penalized)

    def sample(self, logits: Tensor, rows: SamplingRows | None) -> Tensor:
        """One token for each row of float32 logits, as `sampling.sample` defines it."""
        return sample(logits, rows)

    def empty(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for an activation. A step that may be captured allocates in no other way."""
        return torch.empty(rows, columns, dtype=dtype or self.dtype, device=self.device)

    def prepare(self, largest_step: int) -> None:  # noqa: B027
        """Called once, when every weight is packed and before the first step."""

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """Record `step` and return a function that runs it again, or None if this backend cannot.

        The step consists of these ops and of views (on CUDA, of collectives too), and reads its
        inputs from tensors that stay where they are. It may be run while it is recorded.
        Recordings share their memory, so a result is good until the next one is replayed.
        """
        return None
