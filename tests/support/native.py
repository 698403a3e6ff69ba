"""Inputs for the native kernels' tests."""

import itertools

import torch

from quantserve_kernels.ops import Batch


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def strided(*shape):
    """Random values in a view with gaps along every dimension, as a slice of a fused projection has."""
    return torch.randn(*(size + 3 for size in shape))[tuple(slice(3, None) for _ in shape)]


def make_batch(tables, done, new, reads=None, writes=None):
    """Sequence s has `done[s]` tokens in the blocks `tables[s]`, and `new[s]` more in this step."""
    spans = [range(first, first + count) for first, count in zip(done, new, strict=True)]
    return Batch(
        slots=int32([int(tables[s][p // 16]) * 16 + p % 16 for s, span in enumerate(spans) for p in span]),
        query_starts=int32([0, *itertools.accumulate(new)]),
        context_lengths=int32([span.stop for span in spans]),
        block_tables=torch.as_tensor(tables).int(),
        state_reads=int32(reads or [-1] * len(new)),
        state_writes=int32(writes or [-1] * sum(new)),
        longest_query=max(new),
    )
