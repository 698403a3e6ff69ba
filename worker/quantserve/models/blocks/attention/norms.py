"""The norms of queries and keys. Each takes q [T, heads, D] and k [T, kv_heads, D], and changes them in place."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.describe.tensors import Norm
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm


def build_norms(spec: AttentionSpec, loader: Loader) -> Callable[[Tensor, Tensor], None]:
    q_norm, k_norm = spec.q_norm, spec.k_norm
    if q_norm and k_norm and len(q_norm.weight.rows) < q_norm.weight.shape[0]:
        return SplitNorms(q_norm, k_norm, spec.kv_copies, loader)
    return WholeNorms(spec, loader)


class WholeNorms:
    """This rank has all that a norm spans."""

    def __init__(self, spec: AttentionSpec, loader: Loader) -> None:
        self.norms = [RmsNorm(norm, loader) if norm else None for norm in (spec.q_norm, spec.k_norm)]
        self.span_heads = spec.norms_span_heads

    def __call__(self, q: Tensor, k: Tensor) -> None:
        for norm, heads in zip(self.norms, (q, k), strict=True):
            if norm:
                x = heads.flatten(1) if self.span_heads else heads
                norm(x, out=x)


class SplitNorms:
    """The norms span other ranks' heads too. One all-reduce of two numbers a token gives both mean squares.

    It may use torch's ops, since only a CUDA graph records a step that has collectives.
    """

    def __init__(self, q_norm: Norm, k_norm: Norm, kv_copies: int, loader: Loader) -> None:
        self.group = loader.group
        self.weights = [loader.norm_weight(q_norm), loader.norm_weight(k_norm)]
        self.eps = torch.tensor([q_norm.eps, k_norm.eps], device=loader.ops.device)
        # A KV head that several ranks hold is in the sum that many times.
        terms = [q_norm.weight.shape[0], k_norm.weight.shape[0] * kv_copies]
        self.terms = torch.tensor(terms, device=loader.ops.device)

    def __call__(self, q: Tensor, k: Tensor) -> None:
        both = q.flatten(1), k.flatten(1)
        lengths = torch.stack([torch.linalg.vector_norm(x, dim=1, dtype=torch.float32) for x in both], 1)
        mean_squares = self.group.all_reduce(lengths.square_().div_(self.terms))
        factors = mean_squares.add_(self.eps).rsqrt_().split(1, 1)
        for x, factor, weight in zip(both, factors, self.weights, strict=True):
            torch.mul(x * factor, weight, out=x)
