"""Give decode steps' attention to FlashInfer's XQA kernel, at the batch sizes where it is right and faster.

XQA reads our pages as they are and needs no plan from the host, so a graph can replay it. FlashInfer's other paged
kernels need such a plan, or download their code as they run.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from quantserve_kernels.cuda import attention
from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.guard import Guard
from quantserve_kernels.cuda.libraries import give_folders
from quantserve_kernels.cuda.timing import BEYOND_CACHE, NOTABLE, Timer, seconds_each
from quantserve_kernels.ops import Batch, KVCache
from quantserve_kernels.reference import ReferenceOps

log = logging.getLogger(__name__)

_CHIPS = (9, 10, 12)  # major versions
_BUCKETS = tuple(2**power for power in range(9))  # of sequences
_WORKSPACE_BYTES = 128 * 2**20
_TOLERANCE = 0.02  # of the largest result
_SHORT, _USUAL, _LONG = 512, 2048, 32768  # contexts that are timed

Attend = Callable[[Tensor, KVCache, Batch, float, Tensor], None]  # q, cache, batch, scale, out


class AttentionSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int


class DecodeSelector:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, guard: Guard, timer: Timer = seconds_each) -> None:
        self._gpu, self._dtype, self._guard, self._timer = gpu, dtype, guard, timer
        self.expected: set[AttentionSizes] = set()
        self._wins: set[tuple[AttentionSizes, int]] = set()

    def takes(self, q: Tensor, cache: KVCache, batch: Batch) -> bool:
        """Of a layer with no window, sinks or pictures. Row s must be sequence s's."""
        rows, heads, head_dim = q.shape
        is_decode = batch.longest_query == 1 and rows == batch.context_lengths.shape[0]
        if not (self._wins and is_decode and cache.keys.dtype == q.dtype and batch.block_tables.is_contiguous()):
            return False
        sizes = AttentionSizes(heads, cache.kv_heads, head_dim, cache.block_size)
        return (sizes, power_of_two_above(rows)) in self._wins

    def attend(self, q: Tensor, cache: KVCache, batch: Batch, scale: float, out: Tensor) -> None:
        lengths = batch.context_lengths.clamp(min=1)  # a padding row sees one key, so that its result is finite
        self._xqa(
            query=q.contiguous(),
            kv_cache=(cache.keys, cache.values),
            workspace_buffer=self._workspace,
            block_tables=batch.block_tables,
            seq_lens=lengths,
            max_seq_len=batch.block_tables.shape[1] * cache.block_size,
            bmm1_scale=scale,
            out=out.view(q.shape),
            kv_layout="HND",
            enable_pdl=False,  # the check at start could not show a race with the kernel before
        )

    def measure(self, largest_step: int) -> None:
        if self._gpu.capability // 10 not in _CHIPS:
            return
        buckets = [bucket for bucket in _BUCKETS if bucket < 2 * largest_step]
        for sizes in sorted(self.expected):
            if reason := self._guard.why_wrong("flashinfer", partial(self._error, sizes, buckets), _TOLERANCE):
                log.warning("Dropped kernel 'flashinfer' for %s: %s", sizes, reason)
                self._workspace.zero_()  # its counters may be half counted
                continue
            with self._guard.watching("flashinfer"):
                won = self._faster_buckets(sizes, buckets)
            self._wins |= {(sizes, bucket) for bucket in won}
            log.info("For %s, FlashInfer is faster at these batch sizes: %s.", sizes, won)
        if not self._wins:
            vars(self).pop("_workspace", None)

    @cached_property
    def _xqa(self) -> Callable[..., object]:
        give_folders("flashinfer")
        from flashinfer.decode import xqa_batch_decode_with_kv_cache

        return xqa_batch_decode_with_kv_cache

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self._gpu.device)

    def _error(self, sizes: AttentionSizes, buckets: list[int]) -> float:
        """With a context to split, a row of padding, and NaN after each context, as a reused page may have."""
        reference, errors = ReferenceOps(self._gpu.device, torch.float32), []
        for bucket in buckets:
            lengths = [_USUAL + 1, *(1 + 37 * index % 200 for index in range(1, bucket))]
            counts = [ceil_div(length, sizes.block_size) for length in lengths]
            q, cache, batch = self._step(sizes, lengths, blocks=sum(counts))
            for table, count, length in zip(batch.block_tables.tolist(), counts, lengths, strict=True):
                for pages in cache.keys, cache.values:
                    pages[table[count - 1], :, length - (count - 1) * sizes.block_size :] = torch.nan
            if bucket > 1:
                batch.context_lengths[-1:].zero_()
            scale, out = 2 * sizes.head_dim**-0.5, torch.full_like(q, torch.nan).flatten(1)
            self.attend(q, cache, batch, scale, out)
            expected, is_real = reference.attention(q, cache, batch, scale), batch.context_lengths[:, None] > 0
            error = ((out - expected) * is_real).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-3)
            errors.append(float(error.nan_to_num(torch.inf).max()))
        return max(errors)

    def _faster_buckets(self, sizes: AttentionSizes, buckets: list[int]) -> list[int]:
        """It must win on even contexts, and not lose when one is long: it does not split them by their length."""
        blocks = ceil_div(BEYOND_CACHE, 4 * sizes.kv_heads * sizes.block_size * sizes.head_dim)

        def slowdown(lengths: list[int]) -> float:
            q, cache, batch = self._step(sizes, lengths, blocks)
            out = torch.empty_like(q).flatten(1)
            # Each call reads other pages, as each layer does.
            batches = [replace(batch, block_tables=(batch.block_tables + i * blocks // 4) % blocks) for i in range(4)]
            contenders: list[Attend] = [self.attend, partial(attention.attend, self._gpu)]
            theirs, ours = (
                self._timer(self._gpu.device, [partial(attend, q, cache, each, 0.1, out) for each in batches])
                for attend in contenders
            )
            return theirs / ours

        return [
            bucket
            for bucket in buckets
            if slowdown([_USUAL] * bucket) * NOTABLE < 1 and slowdown([_LONG] + [_SHORT] * (bucket - 1)) < 1
        ]

    def _step(self, sizes: AttentionSizes, lengths: list[int], blocks: int) -> tuple[Tensor, KVCache, Batch]:
        """Random queries and pages. Contexts share none unless there are too few."""
        device, generator = self._gpu.device, torch.Generator(self._gpu.device).manual_seed(0)
        random = partial(torch.randn, generator=generator, dtype=self._dtype, device=device)
        keys, values = random(2, blocks, sizes.kv_heads, sizes.block_size, sizes.head_dim)
        counts = torch.tensor([ceil_div(length, sizes.block_size) for length in lengths])
        tables = (counts.cumsum(0) - counts)[:, None] + torch.arange(int(counts.max()))
        unused = torch.empty(0, dtype=torch.int32, device=device)
        batch = Batch(
            slots=torch.zeros(len(lengths), dtype=torch.int32, device=device),
            query_starts=torch.arange(len(lengths) + 1, dtype=torch.int32, device=device),
            context_lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
            block_tables=(blocks - 1 - tables % blocks).to(device, torch.int32),
            state_reads=unused,
            state_writes=unused,
            longest_query=1,
        )
        cache = KVCache(keys, values, sizes.kv_heads, sizes.head_dim, sizes.block_size)
        return random(len(lengths), sizes.heads, sizes.head_dim), cache, batch
