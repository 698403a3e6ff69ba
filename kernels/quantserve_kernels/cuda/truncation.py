"""Top-k, top-p and min-p as one number a row: how far below the best a logit may be.

A program copies the few logits that could matter, and bisects among them. Nothing is sorted, and every sum has a
fixed order, so tensor ranks that hold the same logits agree.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.sampling import LEAST_TEMPERATURE, SamplingRows

_LANES = 4096
_GROUPS = tl.constexpr(256)  # a top-k up to this is quick
_INFINITY = tl.constexpr(float("inf"))
_LEAST_TEMPERATURE = tl.constexpr(LEAST_TEMPERATURE)


def find_limits(gpu: Gpu, logits: Tensor, rows: SamplingRows) -> Tensor:
    """[R, 2]. A token is kept if the first minus its logit is at most the second."""
    count, vocabulary = logits.shape
    lanes = max(_GROUPS.value, min(_LANES, power_of_two_above(vocabulary)))
    limits = gpu.empty(count, 2, dtype=torch.float32)
    stacks = gpu.empty(count, ceil_div(vocabulary, lanes), lanes, dtype=torch.float32)
    gpu.launch(
        _find_limits, (count,),
        logits, limits, stacks, vocabulary, logits.stride(0), rows.temperature, rows.top_k, rows.top_p, rows.min_p,
        LANES=lanes, num_warps=16,
    )  # fmt: skip
    return limits


@triton.jit(do_not_specialize=["logits", "vocabulary", "stride", "temperatures", "top_ks", "top_ps", "min_ps"])
def _find_limits(
    logits: tl.tensor, limits: tl.tensor, stacks: tl.tensor, vocabulary: tl.tensor, stride: tl.tensor,
    temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A gap is the best logit minus another."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    logits += row * stride
    best, widest = 0.0, float("inf")
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        temperature = tl.maximum(temperature, _LEAST_TEMPERATURE)
        maxima = tl.full((LANES,), -_INFINITY, tl.float32)
        for first in tl.range(0, vocabulary, LANES, num_stages=3):
            maxima = tl.maximum(maxima, tl.load(logits + first + lane, first + lane < vocabulary, other=-_INFINITY))
        best = tl.max(maxima)

        if (top_k > 0) | (top_p < 1):
            if top_k > 0:  # each group has a logit that is within this
                worst = tl.min(tl.max(maxima.reshape(_GROUPS, LANES // _GROUPS), 1))
                widest = tl.where(top_k <= _GROUPS, best - worst, _INFINITY)
            else:  # all the tokens beyond this weigh less than 1 - top_p together
                widest = temperature * tl.log(vocabulary / (1 - top_p))
            gaps = stacks + row * tl.cdiv(vocabulary, LANES) * LANES + lane
            depths, widest, mass = _copy_gaps(logits, vocabulary, best, widest, 1 / temperature, gaps)
            if top_k > 0:
                widest = _bisect(gaps, depths, 0.0, top_k.to(tl.float32), widest)
                mass, _, _ = _weigh(gaps, depths, 1 / temperature, widest)
            if top_p < 1:
                widest = _bisect(gaps, depths, 1 / temperature, top_p * mass, widest)
        if min_p > 0:
            widest = tl.minimum(widest, -temperature * tl.log(min_p))
    tl.store(limits + 2 * row, best)
    tl.store(limits + 2 * row + 1, widest)


@triton.jit
def _copy_gaps(
    logits: tl.tensor, vocabulary: tl.tensor, best: tl.tensor, widest: tl.tensor, rate: tl.tensor, gaps: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each lane stacks its own gaps up to `widest`. Gives the stacks' depths, their widest gap, and the row's mass."""
    LANES: tl.constexpr = gaps.shape[0]
    lane = tl.arange(0, LANES)
    depths, found, mass = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    for first in tl.range(0, vocabulary, LANES, num_stages=3):
        gap = best - tl.load(logits + first + lane, first + lane < vocabulary, other=-_INFINITY)
        matters = (gap >= 0) & (gap <= widest) & (gap < _INFINITY)  # and is not NaN, so bisection ends
        tl.store(gaps + depths * LANES, gap, matters)
        depths += matters.to(tl.int32)
        found = tl.maximum(found, tl.where(matters, gap, 0.0))
        mass += tl.exp(-rate * gap)
    tl.debug_barrier()
    return depths, tl.max(found), tl.sum(mass)


@triton.jit
def _bisect(gaps: tl.tensor, depths: tl.tensor, rate: tl.tensor, wanted: tl.tensor, widest: tl.tensor) -> tl.tensor:
    """The narrowest gap within which the tokens weigh `wanted`, or else `widest`.

    Floats from zero up are ordered as their bits are. Halving those takes 31 rounds at most, whatever the logits.
    """
    low, high = 0, widest.to(tl.int32, bitcast=True)
    while low < high:
        middle = (low + (high - low) // 2).to(tl.float32, bitcast=True)
        weight, within, beyond = _weigh(gaps, depths, rate, middle)
        if weight >= wanted:
            high = within.to(tl.int32, bitcast=True)
        else:
            low = beyond.to(tl.int32, bitcast=True)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _weigh(gaps: tl.tensor, depths: tl.tensor, rate: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, ...]:
    """The weight within `limit`, and the nearest gap on each side of it. At a rate of 0, each token weighs 1."""
    LANES: tl.constexpr = gaps.shape[0]
    weight, within = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    beyond = tl.full((LANES,), _INFINITY, tl.float32)
    for depth in range(tl.max(depths)):
        gap = tl.load(gaps + depth * LANES, depth < depths, other=_INFINITY)
        weight += tl.where(gap <= limit, tl.exp(-rate * tl.minimum(gap, limit)), 0.0)
        within = tl.maximum(within, tl.where(gap <= limit, gap, 0.0))
        beyond = tl.minimum(beyond, tl.where(gap <= limit, _INFINITY, gap))
    return tl.sum(weight), tl.max(within), tl.min(beyond)
