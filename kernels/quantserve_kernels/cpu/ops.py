"""The native backend. Each op lists the fields of its kernel's struct in csrc/kernels, in order."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cpu import operands
from quantserve_kernels.cpu.cache_memory import CacheMemory, promised_bytes
from quantserve_kernels.cpu.packing import BLOCK, PANEL, PackedGroup, PackedHeads, PackedWeight, Packer
from quantserve_kernels.cpu.processor import TYPES, Argument, Call, Processor
from quantserve_kernels.cpu.recording import Arena, OnlyViews, Recording
from quantserve_kernels.grouped import Choices, Grouping, Member
from quantserve_kernels.host_memory import CACHE_LINE, Recycler, Slabs, as_tensor, huge_pages
from quantserve_kernels.low_rank import LowRank
from quantserve_kernels.ops import LARGEST_TOP, Batch, KVCache, LatentCache, Ops
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.routing import Routing
from quantserve_kernels.sampling import SamplingRows
from quantserve_kernels.weight import Codes, QuantWeight, Weight

_ABSENT: operands.Fields = (None, 0)  # in place of a matrix and its stride
# A fused gate reads its two halves in turn, which costs more than it saves while the memory sets the pace.
_FEWEST_FUSED_ROWS = 8
_LARGEST_FIXED_HEAD = 1024  # a query's codes must fit a row of scores


class _PerThread(threading.local):
    recording: Recording | None = None


class NativeOps(Ops):
    """Activations are always float32. The dtype asked for is that of the cache, and the widest for dense weights."""

    name = "native"
    embeds_packed = True

    def __init__(
        self, dtype: torch.dtype, threads: int, processor: Processor | None = None, *, fixed_point: bool = False
    ) -> None:
        """With `fixed_point`, a float16 cache holds int16 instead, where the processor multiplies that faster."""
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.cache_dtype = dtype
        self.processor = processor or Processor(threads)
        self._fixed_point = fixed_point and dtype == torch.float16 and self.processor.isa.startswith("avx")
        self._slabs = Slabs()
        self._packer = Packer(self.processor, self._slabs)
        self._caches = CacheMemory()
        self._activations = Recycler()
        self._arena = Arena()
        self._thread = _PerThread()

    def pack(self, weight: Weight) -> PackedWeight:
        if isinstance(weight, QuantWeight):
            return self._packer.quantized(weight)
        fits = weight.dtype in (self.cache_dtype, torch.bfloat16, torch.float16)
        return self._packer.dense(weight if fits else weight.to(self.cache_dtype))

    def pack_head(self, weight: Weight, *, may_round: bool) -> PackedWeight:
        if may_round and isinstance(weight, Tensor) and weight.dtype in TYPES and weight.shape[1] % BLOCK == 0:
            return self._packer.rounded(weight)
        return self.pack(weight)

    def pack_sensitive(self, weight: Weight) -> PackedWeight:
        if isinstance(weight, QuantWeight) and weight.kind is Codes.E4M3:
            return self.pack(weight.dequantize())
        return self.pack(weight)

    def pack_exact(self, weight: Tensor) -> PackedWeight:
        return self._packer.dense(weight)

    def pack_heads(self, weight: Tensor) -> PackedHeads:
        return self._packer.heads(weight.to(self.cache_dtype))

    def pack_group(self, members: Iterable[Member[Weight]], shape: tuple[int, int]) -> PackedGroup:
        return self._packer.group([member.holding(self.pack(member.weight)) for member in members], shape)

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        tokens, (outputs, inputs) = x.shape[0], weight.shape
        out = self.empty(tokens, outputs) if out is None else out
        matrices = (*operands.rows(x, (tokens, inputs)), *operands.rows(out, (tokens, outputs)))
        bias = None if bias is None else operands.checked(bias, (outputs,))
        self._call(weight.kernel, *weight.fields, *matrices, bias, tokens)
        return out

    def top_linear(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, out: Tensor, columns: slice, top: int
    ) -> None:
        tokens, (outputs, inputs) = x.shape[0], weight.shape
        if tokens != 1 or top > LARGEST_TOP or not weight.is_split:
            self.linear(x, weight, bias, out[:, columns])
            return
        matrices = (*operands.rows(x, (tokens, inputs)), *operands.rows(out[:, columns], (tokens, outputs)))
        bias = None if bias is None else operands.checked(bias, (outputs,))
        self._call("top_linear", *weight.fields, *matrices, bias, tokens, top, columns.start)

    def gated_linear(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: Activation | ClampedSwiglu
    ) -> Tensor:
        tokens, (outputs, inputs) = x.shape[0], weight.shape
        has_whole_tiles = weight.kernel == "quantized_linear" and outputs % (2 * self.processor.tile_width) == 0
        if tokens < _FEWEST_FUSED_ROWS or not has_whole_tiles or isinstance(activation, ClampedSwiglu):
            return super().gated_linear(x, weight, bias, activation)
        out = self.empty(tokens, outputs // 2)
        matrices = (*operands.rows(x, (tokens, inputs)), out, outputs // 2)
        bias = None if bias is None else operands.checked(bias, (outputs,))
        self._call("gated_linear", *weight.fields, *matrices, bias, tokens, int(activation))
        return out

    def head_linear(self, x: Tensor, weight: PackedHeads, out: Tensor) -> None:
        tokens, (heads, outputs, inputs) = x.shape[0], weight.shape
        matrices = (*operands.heads(x, (tokens, heads, inputs)), *operands.heads(out, (tokens, heads, outputs)))
        self._call("head_linear", *weight.fields, heads, *matrices, tokens)

    def new_adapter_pool(self, elements: int) -> Tensor:
        # Not from a slab, which would keep it when a larger pool takes its place.
        return as_tensor(huge_pages(max(elements, 1) * self.cache_dtype.itemsize), self.cache_dtype).zero_()

    def add_low_rank(self, x: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        tokens, inputs = x.shape
        matrices = (*operands.rows(x, x.shape), *operands.rows(out, (tokens, out.shape[1])))
        self._call(
            "add_low_rank", *operands.low_rank(layer), *matrices, operands.indices(slots, tokens), tokens, inputs
        )

    def look_up_low_rank(self, ids: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        tokens = out.shape[0]
        tensors = (operands.indices(ids, tokens), *operands.rows(out, out.shape), operands.indices(slots, tokens))
        self._call("look_up_low_rank", *operands.low_rank(layer), *tensors, tokens)

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None, scales: Tensor | None = None
    ) -> Choices:
        tokens, experts = logits.shape
        choices = Choices(self.empty(tokens, routing.top_k, torch.int32), self.empty(tokens, routing.top_k))
        self._call(
            "route",
            *operands.rows(logits, logits.shape),
            None if bias is None else operands.checked(bias, (experts,)),
            None if scales is None else operands.checked(scales, (experts,)),
            None if live is None else operands.indices(live, tokens),
            *operands.choices(choices),
            *(experts, int(routing.scoring), int(routing.normalize), routing.groups, routing.top_groups),
            float(routing.scale),
        )
        return choices

    def group_choices(self, chosen: Tensor, matrices: int, totals: Tensor | None = None) -> Grouping:
        tokens, top_k = chosen.shape
        pairs = self.empty(1, tokens * top_k, torch.int32)[0]
        grouping = Grouping(pairs, self.empty(1, matrices + 1, torch.int32)[0], top_k)
        totals = None if totals is None else operands.checked(totals, (matrices,), torch.int64)
        chosen = operands.whole(chosen, chosen.shape, torch.int32)
        self._call("group_choices", *operands.grouping(grouping), chosen, totals)
        return grouping

    def grouped_linear(self, x: Tensor, group: PackedGroup, grouping: Grouping) -> Tensor:
        pairs, (outputs, inputs) = grouping.pairs.shape[0], group.shape
        pairs_an_input = 1 if x.shape[0] == pairs else grouping.top_k
        out = self.empty(pairs, outputs)
        matrices = (*operands.rows(x, (pairs // pairs_an_input, inputs)), out, outputs)
        self._call(
            "grouped_linear", group.members, group.count, *operands.grouping(grouping), *matrices, pairs_an_input
        )
        return out

    def combine(
        self, x: Tensor, choices: Choices, held: range, shared: Tensor | None = None, shared_gate: Tensor | None = None
    ) -> Tensor:
        (tokens, top_k), width = choices.experts.shape, x.shape[1]
        out = self.empty(tokens, width)
        self._call(
            "combine",
            *operands.rows(x, (tokens * top_k, width)),
            *(_ABSENT if shared is None else operands.rows(shared, (tokens, width))),
            *(_ABSENT if shared_gate is None else operands.rows(shared_gate, (tokens, 1))),
            *(out, width),
            *operands.choices(choices),
            *(width, held.start, held.stop),
        )
        return out

    def embed(self, ids: Tensor, table: Tensor, first_id: int, row_scale: Tensor | None = None) -> Tensor:
        tokens, (known, width) = ids.shape[0], table.shape
        out = self.empty(tokens, width)
        row_scale = None if row_scale is None else operands.checked(row_scale, (known,))
        tensors = (operands.indices(ids, tokens), operands.checked(table, table.shape, table.dtype), row_scale)
        self._call("embed", out, width, *tensors, TYPES[table.dtype], table.stride(0), known, first_id, tokens, width)
        return out

    def embed_packed(self, ids: Tensor, weight: PackedWeight, first_id: int) -> Tensor:
        tokens, width = ids.shape[0], weight.shape[1]
        out = self.empty(tokens, width)
        self._call("embed_packed", *weight.fields, out, width, operands.indices(ids, tokens), first_id, tokens, width)
        return out

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        count, width, size = rows.shape[0], math.prod(x.shape[1:]), x.element_size()
        flat = operands.checked(x.view(x.shape[0], width), (x.shape[0], width), x.dtype)
        out, wanted = self.empty(count, width, x.dtype), operands.indices(rows, count)
        self._call("take_rows", out, flat, wanted, flat.stride(0) * size, x.shape[0], count, width * size)
        return out.view(count, *x.shape[1:])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
        return self._norm(x, _ABSENT, weight, eps, out)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = residual.shape
        return self._norm(residual, operands.rows(x, (tokens, width)), weight, eps, None)

    def _norm(self, x: Tensor, addend: operands.Fields, weight: Tensor, eps: float, out: Tensor | None) -> Tensor:
        shape = x.shape
        tokens, heads, width = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
        if out is None:
            out = self.empty(tokens, heads * width)
            if len(shape) == 3:
                out = out.view(shape)
        matrices = (*operands.heads(x, shape), *operands.heads(out, shape), *addend)
        weights = operands.rows(weight, (heads, width)) if weight.ndim == 2 else (operands.checked(weight, (width,)), 0)
        self._call("rms_norm", *matrices, *weights, tokens, heads, width, float(eps))
        return out

    def layer_norm_of_sum(self, x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        tokens, width = shape = x.shape
        out = self.empty(tokens, width)
        matrices = (*operands.rows(x, shape), *operands.rows(addend, shape), out, width)
        vectors = (operands.checked(weight, (width,)), operands.checked(bias, (width,)))
        self._call("layer_norm", *matrices, *vectors, tokens, width, float(eps))
        return out

    def add(self, total: Tensor, x: Tensor) -> None:
        self._call("add", *operands.rows(total, x.shape), *operands.rows(x, x.shape), *x.shape)

    def copy(self, out: Tensor, x: Tensor) -> None:
        self._call("copy", *operands.rows(out, x.shape), *operands.rows(x, x.shape), *x.shape)

    def activate(self, activation: Activation | ClampedSwiglu, x: Tensor, times: Tensor | None = None) -> Tensor:
        tokens, width = shape = x.shape
        out = self.empty(tokens, width)
        multiplier = _ABSENT if times is None else operands.rows(times, shape)
        fields = (*operands.rows(x, shape), *multiplier, out, width, tokens, width)
        if not isinstance(activation, ClampedSwiglu):
            self._call("activate", *fields, int(activation))
        elif times is None:
            raise ValueError("A clamped SwiGLU is a gate: give it `times` too.")
        else:
            self._call("clamped_swiglu", *fields, float(activation.alpha), float(activation.limit))
        return out

    def scale_rows(self, x: Tensor, factors: Tensor) -> None:
        tokens, width = x.shape
        self._call("scale_rows", *operands.rows(x, x.shape), *operands.rows(factors, (tokens, 1)), tokens, width)

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> None:
        self._call("scale", *operands.rows(x, x.shape), *x.shape, float(factor), float(soft_cap or 0))

    def hadamard(self, x: Tensor, size: int) -> Tensor:
        tokens, width = x.shape
        if size.bit_count() != 1 or width % size:
            raise ValueError(f"A Hadamard size must be a power of two that divides the {width} columns, not {size}.")
        out = self.empty(tokens, width)
        self._call("hadamard", *operands.rows(x, x.shape), out, width, tokens, width, size)
        return out

    def new_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int, fp8_scales: tuple[float, float] | None = None
    ) -> KVCache:
        dtype = torch.float8_e4m3fn if fp8_scales else self.cache_dtype
        if self._fixed_point and not fp8_scales and head_dim % PANEL == 0 and head_dim <= _LARGEST_FIXED_HEAD:
            dtype = torch.int16  # laid out as csrc/kernels/fixed_point.h says, within the same pages
        size = blocks * kv_heads * block_size * head_dim * dtype.itemsize
        memory = self._cache_memory(2 * size, block_size)
        keys = memory[:size].view(dtype).view(kv_heads, blocks, head_dim, block_size).transpose(0, 1)
        values = memory[size : 2 * size].view(dtype).view(kv_heads, blocks, block_size, head_dim).transpose(0, 1)
        return KVCache(keys, values, kv_heads, head_dim, block_size, *(fp8_scales or ()))

    def new_latent_cache(
        self, blocks: int, block_size: int, width: int, value_width: int, fp8_scale: float | None = None
    ) -> LatentCache:
        if not 0 < value_width <= width:
            raise ValueError(f"A latent of {width} values cannot begin with a value of {value_width}.")
        dtype = torch.float8_e4m3fn if fp8_scale else self.cache_dtype
        size = blocks * block_size * width * dtype.itemsize
        pages = self._cache_memory(size, block_size)[:size].view(dtype).view(blocks, block_size, width)
        return LatentCache(pages, width, value_width, block_size, fp8_scale or 1.0)

    def _cache_memory(self, size: int, block_size: int) -> Tensor:
        """So many bytes, and the slack that the kernels may read after them."""
        if block_size != PANEL:
            raise ValueError(f"The native kernels need cache blocks of {PANEL} tokens, not {block_size}.")
        return self._caches.take(size + 4 * CACHE_LINE)

    def touch_cache(self) -> bool:
        return self._caches.touch_next()

    def promised_bytes(self) -> int:
        return promised_bytes()

    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, adjacent: bool = False) -> None:
        tokens, heads, rotated = shape = x.shape
        if rotated % 2:
            raise ValueError(f"Dimensions are rotated in pairs, so there cannot be {rotated}.")
        matrices = (*operands.heads(x, shape), *operands.heads(out, shape), *operands.rows(angles, (tokens, rotated)))
        self._call("rotate_adjacent" if adjacent else "rotate", *matrices, tokens, heads, rotated // 2)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch
    ) -> None:
        tokens, heads = _query_shape(q, cache)
        cached = (tokens, cache.kv_heads, cache.head_dim)
        rotated, rotation = 0, _ABSENT
        if angles is not None:
            rotated = min(angles.shape[1] // 2 * 2, cache.head_dim)
            rotation = operands.rows(angles, (tokens, rotated))
        self._call(
            "rope_and_cache",
            *operands.heads(q, (tokens, heads, cache.head_dim)),
            *operands.heads(k, cached),
            *operands.heads(v, cached),
            *rotation,
            *operands.cache(cache),
            *(operands.indices(batch.slots, tokens), tokens, heads, rotated),
        )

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
        tokens, heads = _query_shape(q, cache)
        out = self.empty(tokens, heads * cache.head_dim)
        self._call(
            "attention",
            *operands.heads(q, (tokens, heads, cache.head_dim)),
            *(out, out.stride(0)),
            *operands.cache(cache),
            *operands.contexts(batch, tokens),
            *(heads, float(scale), cache.head_dim, False, window or 0),
            None if sinks is None else operands.checked(sinks, (heads,)),
            None if ahead is None else operands.indices(ahead, tokens),
            self.processor.prefers_one_run,  # such a processor gains from non-temporal reads too
        )
        return out

    def cache_latent(self, latent: Tensor, cache: LatentCache, batch: Batch) -> None:
        tokens = latent.shape[0]
        self._call(
            "cache_latent",
            *operands.rows(latent, (tokens, cache.width)),
            *operands.latent_cache(cache),
            *(operands.indices(batch.slots, tokens), tokens),
        )

    def latent_attention(self, q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> Tensor:
        tokens, heads, _ = q.shape
        out = self.empty(tokens, heads * cache.value_width)
        self._call(
            "attention",
            *operands.heads(q, (tokens, heads, cache.width)),
            *(out, out.stride(0)),
            *operands.latent_cache(cache),
            *operands.contexts(batch, tokens),
            *(heads, float(scale), cache.value_width, True),
            *(0, None, None, False),  # no window, sinks, looking ahead or non-temporal reads
        )
        return out.view(tokens, heads, cache.value_width)

    def causal_conv(
        self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch, bias: Tensor | None = None
    ) -> Tensor:
        (tokens, channels), width = x.shape, weight.shape[1]
        out = self.empty(tokens, channels)
        self._call(
            "causal_conv",
            *operands.rows(x, x.shape),
            *(out, channels),
            *operands.states(states, (width - 1, channels), batch, tokens),
            operands.whole(weight, (channels, width)),
            None if bias is None else operands.checked(bias, (channels,)),
            *(channels, width),
        )
        return out

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        tokens, (_, heads, key_dim, value_dim) = qkv.shape[0], states.shape
        key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
        if key_heads < 1 or heads % key_heads:
            raise ValueError(f"{heads} value heads cannot share {key_heads} key heads.")
        out = self.empty(tokens, heads * value_dim)
        self._call(
            "gated_delta",
            *operands.rows(qkv, (tokens, 2 * key_heads * key_dim + heads * value_dim)),
            *operands.rows(a, (tokens, heads)),
            *operands.rows(b, (tokens, heads)),
            *(out, out.stride(0)),
            *operands.states(states, states.shape[1:], batch, tokens),
            *(operands.checked(a_log, (heads,)), operands.checked(dt_bias, (heads,))),
            *(key_heads, heads, key_dim, value_dim),
        )
        return out.view(tokens, heads, value_dim)

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, a_log: Tensor, dt_bias: Tensor, skip: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        tokens, (_, heads, state_size, head_dim) = xbc.shape[0], states.shape
        groups = (xbc.shape[1] - heads * head_dim) // (2 * state_size)
        if groups < 1 or heads % groups:
            raise ValueError(f"{heads} heads cannot share {groups} groups of B and C.")
        out = self.empty(tokens, heads * head_dim)
        self._call(
            "selective_scan",
            *operands.rows(xbc, (tokens, heads * head_dim + 2 * groups * state_size)),
            *operands.rows(dt, (tokens, heads)),
            *(out, out.stride(0)),
            *operands.states(states, states.shape[1:], batch, tokens),
            *(operands.checked(parameter, (heads,)) for parameter in (a_log, dt_bias, skip)),
            *(groups, heads, state_size, head_dim),
        )
        return out

    def penalize(self, logits: Tensor, counts: Tensor, penalized: PenalizedRows) -> None:
        requests, count = counts.shape[0], penalized.rows.shape[0]
        self._call(
            "penalize",
            *operands.rows(logits, logits.shape),
            *logits.shape,
            operands.whole(counts, (requests, logits.shape[1]), torch.int32),
            requests,
            count,
            operands.indices(penalized.rows, count),
            operands.indices(penalized.request_indexes, count),
            operands.indices(penalized.new_tokens, count),
            operands.checked(penalized.repetition, (count,)),
            operands.checked(penalized.presence, (count,)),
            operands.checked(penalized.frequency, (count,)),
        )

    def sample(self, logits: Tensor, rows: SamplingRows | None) -> Tensor:
        count, vocabulary = logits.shape
        settings: operands.Fields = (None,) * 5
        if rows is not None:
            settings = (
                operands.checked(rows.temperature, (count,)),
                operands.indices(rows.top_k, count),
                operands.checked(rows.top_p, (count,)),
                operands.checked(rows.min_p, (count,)),
                operands.checked(rows.keys, (count,), torch.int64),
            )
        tokens = self.empty(1, count, torch.int32)[0]
        self._call("sample", *operands.rows(logits, logits.shape), tokens, count, vocabulary, *settings)
        return tokens

    def empty(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        if recording := self._thread.recording:
            return recording.empty(rows, columns, dtype or self.dtype)
        return self._activations.take(rows, columns, dtype or self.dtype)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        recording = self._thread.recording = Recording()
        try:
            with OnlyViews():
                result = step()
            return recording.finish(result, self.processor, self._arena)
        finally:
            self._thread.recording = None

    def _call(self, kernel: str, *arguments: Argument) -> None:
        if recording := self._thread.recording:
            recording.calls.append(Call(kernel, arguments))
        else:
            self.processor.call(Call(kernel, arguments))


def _query_shape(q: Tensor, cache: KVCache) -> tuple[int, int]:
    tokens, heads, _ = q.shape
    if heads % cache.kv_heads:
        raise ValueError(f"{heads} query heads cannot share {cache.kv_heads} cached heads.")
    return tokens, heads
