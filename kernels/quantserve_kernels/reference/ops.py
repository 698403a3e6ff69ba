"""The reference backend. It computes in float32 and rounds each result to the activation dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.grouped import Choices, Grouping, Member
from quantserve_kernels.low_rank import LowRank
from quantserve_kernels.ops import Batch, KVCache, LatentCache, Ops
from quantserve_kernels.reference import experts, low_rank
from quantserve_kernels.routing import Routing
from quantserve_kernels.weight import QuantWeight, Weight

_E4M3_MAX = 448.0

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU_SQUARED: lambda x: x.relu().square(),
}


class ReferenceOps(Ops):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.cache_dtype = dtype

    def pack(self, weight: Weight) -> Tensor:
        dense = weight.to(self.device).dequantize() if isinstance(weight, QuantWeight) else weight
        return dense.to(self.device, self.dtype)

    def pack_exact(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32)

    def pack_heads(self, weight: Tensor) -> Tensor:
        return self.pack(weight)

    def pack_group(self, members: Iterable[Member[Weight]], shape: tuple[int, int]) -> experts.DenseGroup:
        return experts.DenseGroup(shape, [member.holding(self.pack(member.weight)) for member in members])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self._result(F.linear(x.float(), weight.float(), bias), out)

    def head_linear(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        out.copy_(torch.einsum("thk,hnk->thn", x.float(), weight.float()))

    def add_low_rank(self, x: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        low_rank.add_low_rank(x, out, layer, slots)

    def look_up_low_rank(self, ids: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        low_rank.look_up_low_rank(ids, out, layer, slots)

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None, scales: Tensor | None = None
    ) -> Choices:
        return experts.route(logits, routing, bias, live, scales)

    def group_choices(self, chosen: Tensor, matrices: int, totals: Tensor | None = None) -> Grouping:
        return experts.group_choices(chosen, matrices, totals)

    def grouped_linear(self, x: Tensor, group: experts.DenseGroup, grouping: Grouping) -> Tensor:
        return self._result(experts.grouped_linear(x, group, grouping))

    def combine(
        self, x: Tensor, choices: Choices, held: range, shared: Tensor | None = None, shared_gate: Tensor | None = None
    ) -> Tensor:
        return self._result(experts.combine(x, choices, held, shared, shared_gate))

    def embed(self, ids: Tensor, table: Tensor, first_id: int, row_scale: Tensor | None = None) -> Tensor:
        wanted = ids.long() - first_id
        rows = wanted.clamp(0, len(table) - 1)
        found = table[rows].float() if row_scale is None else table[rows] * row_scale[rows, None]
        return self._result(torch.where((rows == wanted)[:, None], found, 0))

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
        return self._result(F.rms_norm(x.float(), x.shape[-1:], eps=eps) * weight, out)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def layer_norm_of_sum(self, x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._result(F.layer_norm(x.float() + addend.float(), x.shape[-1:], weight, bias, eps))

    def add(self, total: Tensor, x: Tensor) -> None:
        total.add_(x)

    def activate(self, activation: Activation | ClampedSwiglu, x: Tensor, times: Tensor | None = None) -> Tensor:
        if isinstance(activation, ClampedSwiglu):
            assert times is not None
            gate = x.float().clamp(max=activation.limit)
            up = times.float().clamp(-activation.limit, activation.limit)
            return self._result(gate * torch.sigmoid(activation.alpha * gate) * (up + 1))
        activated = ACTIVATIONS[activation](x.float())
        return self._result(activated if times is None else activated * times)

    def hadamard(self, x: Tensor, size: int) -> Tensor:
        mixed = x.float()
        for level in range(size.bit_length() - 1):
            low, high = mixed.reshape(-1, 2, 1 << level).unbind(1)
            mixed = torch.stack([low + high, low - high], 1)
        return self._result(mixed.reshape(x.shape) * size**-0.5)

    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, adjacent: bool = False) -> None:
        if not adjacent:
            out.copy_(rotate(x, angles))
            return
        halves = rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1), angles)
        out.copy_(torch.stack(halves.chunk(2, -1), -1).flatten(-2))

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch
    ) -> None:
        if angles is not None:
            q.copy_(rotate(q, angles))
            k = rotate(k, angles)
        _store(cache.keys, k, cache.key_scale, batch)
        _store(cache.values, v, cache.value_scale, batch)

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
        out = torch.zeros(*q.shape[:2], cache.values.shape[-1], device=self.device)
        lengths = batch.context_lengths.tolist()
        for sequence, rows in _sequences(batch):
            length = lengths[sequence]
            if length == 0:
                continue
            first_query = length - (rows.stop - rows.start)
            first_key = max(first_query - window + 1, 0) if window else 0
            positions = torch.arange(first_key, length, device=self.device)
            blocks = batch.block_tables[sequence, positions // cache.block_size].long()
            offsets = positions % cache.block_size
            keys = cache.keys[blocks, :, offsets].float() * cache.key_scale
            values = cache.values[blocks, :, offsets].float() * cache.value_scale
            distance = positions[first_query - first_key :, None] - positions
            nearest = 0 if ahead is None else -ahead[rows, None]
            visible = (distance >= nearest) & (distance < (window or length))
            out[rows] = _attend(q[rows].float(), keys, values, visible, scale, sinks)
        return self._result(out.flatten(1))

    def cache_latent(self, latent: Tensor, cache: LatentCache, batch: Batch) -> None:
        _store(cache.pages[:, None], latent[:, None], cache.scale, batch)

    def latent_attention(self, q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> Tensor:
        keys = cache.pages[:, None]
        values = keys[..., : cache.value_width]
        one_head = KVCache(keys, values, 1, cache.width, cache.block_size, cache.scale, cache.scale)
        return self.attention(q, one_head, batch, scale).unflatten(1, (-1, cache.value_width))

    def causal_conv(
        self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch, bias: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros(x.shape, device=self.device)
        width, writes = weight.shape[1], batch.state_writes.tolist()
        for sequence, rows in _sequences(batch):
            history = torch.cat([_initial_state(states, batch, sequence), x[rows].float()])
            mixed = (history.unfold(0, width, 1) * weight).sum(-1)
            out[rows] = F.silu(mixed if bias is None else mixed + bias)
            for done, slot in enumerate(writes[rows], 1):
                if slot >= 0:
                    states[slot] = history[done : done + width - 1]
        return self._result(out)

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        _, heads, key_dim, value_dim = states.shape
        qk = qkv[:, : -heads * value_dim].float().unflatten(1, (2, -1, key_dim))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(heads // qk.shape[2], 2)[..., None].unbind(1)
        v = qkv[:, -heads * value_dim :].float().unflatten(1, (heads, 1, value_dim))
        decay = (-a_log.exp() * F.softplus(a.float() + dt_bias)).exp()[..., None, None]
        beta = b.float().sigmoid()[..., None, None]
        out = torch.zeros(len(qkv), heads, value_dim, device=self.device)
        writes = batch.state_writes.tolist()
        for sequence, rows in _sequences(batch):
            state = _initial_state(states, batch, sequence)
            for t in range(rows.start, rows.stop):
                state = state * decay[t]
                state = state + k[t] * beta[t] * (v[t] - (state * k[t]).sum(1, keepdim=True))
                out[t] = (state * q[t]).sum(1) * key_dim**-0.5
                if writes[t] >= 0:
                    states[writes[t]] = state
        return self._result(out)

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, a_log: Tensor, dt_bias: Tensor, skip: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        _, heads, state_size, head_dim = states.shape
        x = xbc[:, : heads * head_dim].float().unflatten(1, (heads, 1, head_dim))
        bc = xbc[:, heads * head_dim :].float().unflatten(1, (2, -1, state_size))
        b, c = bc.repeat_interleave(heads // bc.shape[2], 2)[..., None].unbind(1)
        step = F.softplus(dt.float() + dt_bias)[..., None, None]
        decay = (-a_log.exp()[:, None, None] * step).exp()
        out = torch.zeros(len(xbc), heads, head_dim, device=self.device)
        writes = batch.state_writes.tolist()
        for sequence, rows in _sequences(batch):
            state = _initial_state(states, batch, sequence)
            for t in range(rows.start, rows.stop):
                state = state * decay[t] + step[t] * b[t] * x[t]
                out[t] = (state * c[t]).sum(1) + x[t, :, 0] * skip[:, None]
                if writes[t] >= 0:
                    states[writes[t]] = state
        return self._result(out.flatten(1))

    def _result(self, value: Tensor, out: Tensor | None = None) -> Tensor:
        return value.to(self.dtype) if out is None else out.copy_(value)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Half-split rotary embedding of x [T, heads, D], in float32."""
    cos, sin = angles[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _store(pages: Tensor, new: Tensor, scale: float, batch: Batch) -> None:
    """Write `new` [T, heads, D] into `pages` [blocks, heads, block size, D]."""
    real = batch.slots >= 0
    slots, block_size = batch.slots[real].long(), pages.shape[2]
    if pages.dtype == torch.float8_e4m3fn:
        new = (new.float() / scale).clamp(-_E4M3_MAX, _E4M3_MAX)
    pages[slots // block_size, :, slots % block_size] = new[real].to(pages.dtype)


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """q, keys and values are [tokens, heads, D]."""
    mask = visible
    if sinks is not None:  # a sink is a key and a value of zeros, whose score the mask gives
        keys, values = (F.pad(states, (0, 0, 0, 0, 0, 1)) for states in (keys, values))
        mask = F.pad(torch.where(visible, 0.0, -torch.inf), (0, 1)).repeat(len(sinks), 1, 1)
        mask[:, :, -1] = sinks[:, None]
    q, keys, values = (states.transpose(0, 1)[None] for states in (q, keys, values))
    return F.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def _sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    starts = batch.query_starts.tolist()
    return ((sequence, slice(start, end)) for sequence, (start, end) in enumerate(pairwise(starts)) if start < end)


def _initial_state(states: Tensor, batch: Batch, sequence: int) -> Tensor:
    slot = int(batch.state_reads[sequence])
    return states[slot] if slot >= 0 else torch.zeros_like(states[0])
