"""The op interface on NVIDIA GPUs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.cuda import (
    attention,
    grouped,
    low_rank,
    mamba,
    noise_keys,
    recurrent,
    rope,
    router,
    rowwise,
    sampling,
    vendor,
)
from quantserve_kernels.cuda.bank_selection import BankSelector
from quantserve_kernels.cuda.banks import PackedGroup, pack_group
from quantserve_kernels.cuda.choices import choices_file
from quantserve_kernels.cuda.decode_selection import AttentionSizes, DecodeSelector
from quantserve_kernels.cuda.embedding import embed_packed
from quantserve_kernels.cuda.gpu import INTERPRETED, Gpu, find_gpu
from quantserve_kernels.cuda.graphs import Graphs
from quantserve_kernels.cuda.guard import Guard
from quantserve_kernels.cuda.layout_selection import LayoutSelector
from quantserve_kernels.cuda.libraries import find_libraries
from quantserve_kernels.cuda.methods import Method, Methods
from quantserve_kernels.cuda.packing import Layout, PackedWeight, aligned_input, kernel_input, pack
from quantserve_kernels.cuda.selection import Selector
from quantserve_kernels.grouped import Choices, Grouping, Member
from quantserve_kernels.low_rank import LowRank
from quantserve_kernels.ops import Batch, KVCache, LatentCache, Ops, Unusable
from quantserve_kernels.penalties import PenalizedRows
from quantserve_kernels.routing import Routing
from quantserve_kernels.sampling import SamplingRows
from quantserve_kernels.weight import Weight

log = logging.getLogger(__name__)


class TritonOps(Ops):
    name = "triton"
    embeds_packed = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu | None = None) -> None:
        if dtype == torch.float32:
            raise Unusable(
                "The Triton kernels multiply 16-bit floats, so they cannot honour --dtype float32. "
                "Leave --dtype out, or add --kernels reference."
            )
        self.gpu = gpu or find_gpu(device)
        self.device = self.gpu.device
        if dtype == torch.bfloat16 and not self.gpu.has_bfloat16:
            log.warning("%s has no bfloat16, so activations are float16.", self.gpu.name)
            dtype = torch.float16
        self.dtype = self.cache_dtype = dtype
        self.guard = Guard(self.gpu)
        self.methods = Methods(self.gpu, self.guard)
        self.selector = Selector(self.gpu, self.methods, self.guard)
        self.bank_selector = BankSelector(self.gpu, self.methods, self.guard)
        self.libraries = find_libraries(self.gpu, self.guard)
        self._choices = choices_file(self.gpu, *sorted(self.guard.excluded), *self.libraries.values())
        self.layout_selector = LayoutSelector(self.gpu, dtype, self.methods, self.guard, self._choices)
        self.decode_selector = DecodeSelector(self.gpu, dtype, self.guard)
        self._graphs = Graphs(self.device) if self.device.type == "cuda" and not INTERPRETED else None

    def pack(self, weight: Weight) -> Layout | Tensor:
        if isinstance(weight, Tensor):
            return weight.to(self.device, self.dtype).contiguous()
        packed = pack(self.gpu, weight, self.dtype)
        if "humming" in self.libraries and (better := self.layout_selector.better_layout(weight, packed)):
            return better
        self.selector.add(weight, packed)
        return packed

    def pack_head(self, weight: Weight, *, may_round: bool) -> Layout | Tensor:
        if isinstance(weight, Tensor):
            return self.pack(weight)
        packed = replace(pack(self.gpu, weight, self.dtype), is_head=True)
        self.selector.add(weight, packed)
        return packed

    def pack_embedding(self, weight: Weight) -> Layout | Tensor:
        return self.pack_head(weight, may_round=False)

    def pack_exact(self, weight: Tensor) -> Tensor:
        # Tensor cores multiply 16-bit floats exactly, so a matrix of the activations' type can stay in it.
        dtype = self.dtype if weight.dtype == self.dtype else torch.float32
        return weight.to(self.device, dtype).contiguous()

    def pack_heads(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype).contiguous()

    def pack_group(self, members: Iterable[Member[Weight]], shape: tuple[int, int]) -> PackedGroup:
        group, truths = pack_group(self.gpu, members, shape, self.dtype)
        self.bank_selector.add(group, truths)
        return group

    def prepare(self, largest_step: int) -> None:
        if not INTERPRETED:  # whose times mean nothing
            self.bank_selector.check()
            self.selector.measure(largest_step, self._choices)
            if "flashinfer" in self.libraries:
                self.decode_selector.measure(largest_step)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        return None if self._graphs is None else self._graphs.capture(step)

    def linear(
        self, x: Tensor, weight: Layout | Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        rows = x.shape[0]
        out = self.empty(rows, weight.shape[0]) if out is None else out
        if isinstance(weight, Tensor):
            vendor.dense(x, weight, bias, out)
        elif rows:
            self._method(weight, rows).run(kernel_input(self.gpu, x, weight), weight, bias, out)
        return out

    def head_linear(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        torch.bmm(x.transpose(0, 1), weight.transpose(1, 2), out=out.transpose(0, 1))  # cuBLAS takes the strides

    def add_low_rank(self, x: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        low_rank.add_low_rank(self.gpu, x, out, layer, slots)

    def look_up_low_rank(self, ids: Tensor, out: Tensor, layer: LowRank, slots: Tensor) -> None:
        low_rank.look_up_low_rank(self.gpu, ids, out, layer, slots)

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None, scales: Tensor | None = None
    ) -> Choices:
        return router.route(self.gpu, logits, routing, bias, live, scales)

    def group_choices(self, chosen: Tensor, matrices: int, totals: Tensor | None = None) -> Grouping:
        return router.group_choices(self.gpu, chosen, matrices, totals)

    def grouped_linear(self, x: Tensor, group: PackedGroup, grouping: Grouping) -> Tensor:
        group.check_operands(x, grouping)
        out = self.empty(grouping.pairs.shape[0], group.shape[0])
        if x.shape[0]:
            x = aligned_input(self.gpu, x, self.dtype)
            for bank in group.banks:
                tile, splits = self.bank_selector.choose(bank, grouping)
                grouped.multiply(self.gpu, x, bank, grouping, out, tile, splits, self.methods.arrivals)
        return out

    def combine(
        self, x: Tensor, choices: Choices, held: range, shared: Tensor | None = None, shared_gate: Tensor | None = None
    ) -> Tensor:
        out = self.empty(choices.experts.shape[0], x.shape[1])
        router.combine(self.gpu, x, choices, held, shared, shared_gate, out)
        return out

    def embed(self, ids: Tensor, table: Tensor, first_id: int, row_scale: Tensor | None = None) -> Tensor:
        out = self.empty(ids.shape[0], table.shape[1])
        rowwise.embed(self.gpu, ids, table, first_id, row_scale, out)
        return out

    def embed_packed(self, ids: Tensor, weight: PackedWeight, first_id: int) -> Tensor:
        out = self.empty(ids.shape[0], weight.shape[1])
        embed_packed(self.gpu, ids, weight, first_id, out)
        return out

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
        out = self._like(x) if out is None else out
        rowwise.rms_norm(self.gpu, x, None, weight, eps, out)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._like(x)
        rowwise.rms_norm(self.gpu, x, residual, weight, eps, out)
        return out

    def layer_norm_of_sum(self, x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._like(x)
        rowwise.layer_norm(self.gpu, x, addend, weight, bias, eps, out)
        return out

    def add(self, total: Tensor, x: Tensor) -> None:
        total.add_(x)

    def activate(self, activation: Activation | ClampedSwiglu, x: Tensor, times: Tensor | None = None) -> Tensor:
        out = self._like(x)
        rowwise.activate(self.gpu, activation, x, times, out)
        return out

    def hadamard(self, x: Tensor, size: int) -> Tensor:
        out = self._like(x)
        rowwise.hadamard(self.gpu, x, size, out)
        return out

    def expect_attention(self, heads: int, kv_heads: int, head_dim: int, block_size: int) -> None:
        self.decode_selector.expected.add(AttentionSizes(heads, kv_heads, head_dim, block_size))

    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, adjacent: bool = False) -> None:
        rope.rotate(self.gpu, x, angles, out, adjacent)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, cache: KVCache, batch: Batch
    ) -> None:
        if angles is None:
            angles = self.empty(q.shape[0], 0, torch.float32)
        rope.rope_and_cache(self.gpu, q, k, v, angles, cache, batch.slots)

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
        out = self.empty(q.shape[0], q.shape[1] * q.shape[2])
        is_plain = window is None and sinks is None and ahead is None
        if is_plain and self.decode_selector.takes(q, cache, batch):
            self.decode_selector.attend(q, cache, batch, scale, out)
        else:
            attention.attend(self.gpu, q, cache, batch, scale, out, window=window, sinks=sinks, ahead=ahead)
        return out

    def cache_latent(self, latent: Tensor, cache: LatentCache, batch: Batch) -> None:
        rope.cache_latent(self.gpu, latent, cache, batch.slots)

    def latent_attention(self, q: Tensor, cache: LatentCache, batch: Batch, scale: float) -> Tensor:
        out = self.gpu.empty(q.shape[0], q.shape[1], cache.value_width, dtype=self.dtype)
        attention.attend(self.gpu, q, cache, batch, scale, out)
        return out

    def causal_conv(
        self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch, bias: Tensor | None = None
    ) -> Tensor:
        out = self._like(x)
        recurrent.causal_conv(self.gpu, x, weight, bias, states, batch, out)
        return out

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        out = self.gpu.empty(qkv.shape[0], states.shape[1], states.shape[3], dtype=self.dtype)
        recurrent.gated_delta(self.gpu, qkv, a, b, a_log, dt_bias, states, batch, out)
        return out

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, a_log: Tensor, dt_bias: Tensor, skip: Tensor, states: Tensor, batch: Batch
    ) -> Tensor:
        out = self.empty(xbc.shape[0], states.shape[1] * states.shape[3])
        mamba.selective_scan(self.gpu, xbc, dt, a_log, dt_bias, skip, states, batch, out)
        return out

    def penalize(self, logits: Tensor, counts: Tensor, penalized: PenalizedRows) -> None:
        sampling.penalize(self.gpu, logits, counts, penalized)

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        sampling.forbid(self.gpu, logits, rows, allowed)

    def noise_keys(self, counters: Tensor) -> Tensor:
        return noise_keys.noise_keys(self.gpu, counters)

    def sample(self, logits: Tensor, rows: SamplingRows | None) -> Tensor:
        return sampling.sample(self.gpu, logits, rows)

    def _method(self, weight: Layout, rows: int) -> Method:
        if isinstance(weight, PackedWeight):
            return self.selector.method(weight, rows)
        return self.layout_selector.humming.method

    def _like(self, x: Tensor) -> Tensor:
        return self.gpu.empty(*x.shape, dtype=self.dtype)
