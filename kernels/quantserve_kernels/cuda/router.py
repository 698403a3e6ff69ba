"""The kernels around the experts' matmuls: choose experts, sort the choices, and add up the results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantserve_kernels.cuda.gpu import Gpu, ceil_div, power_of_two_above
from quantserve_kernels.cuda.numerics import load, store
from quantserve_kernels.grouped import Choices, Grouping
from quantserve_kernels.routing import Routing

_EXPERTS_A_WARP = 512  # within one warp, a reduction needs no barrier
_FEW_PAIRS = 2048  # up to here, sorting takes small programs, so that those of all matrices run at once
_COLUMNS = 1024
_INFINITY = tl.constexpr(float("inf"))


def route(
    gpu: Gpu, logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None, scales: Tensor | None
) -> Choices:
    tokens, experts = logits.shape
    shape = tokens, routing.top_k
    choices = Choices(gpu.empty(*shape, dtype=torch.int32), gpu.empty(*shape, dtype=torch.float32))
    groups = routing.groups if routing.top_groups < routing.groups else 1
    group_size = experts // groups
    GROUPS, GROUP_SIZE = power_of_two_above(groups), power_of_two_above(group_size)
    # Steps with and without padding share one kernel, so that neither is compiled while serving.
    live_rows = choices.experts if live is None else live
    gpu.launch(
        _route, (tokens,),
        logits, bias, scales, live_rows, *choices, logits.stride(0), int(live is not None), groups, group_size,
        routing.top_groups, routing.top_k, float(routing.scale),
        SCORING=routing.scoring.name, NORMALIZE=routing.normalize, GROUPS=GROUPS, GROUP_SIZE=GROUP_SIZE,
        CHOICES=power_of_two_above(routing.top_k), num_warps=min(8, ceil_div(GROUPS * GROUP_SIZE, _EXPERTS_A_WARP)),
    )  # fmt: skip
    return choices


def group_choices(gpu: Gpu, chosen: Tensor, matrices: int, totals: Tensor | None) -> Grouping:
    count = chosen.numel()
    pairs, starts = gpu.empty(count, dtype=torch.int32), gpu.empty(matrices + 1, dtype=torch.int32)
    at_once, warps = (512, 4) if count <= _FEW_PAIRS else (4096, 8)
    gpu.launch(
        _sort_pairs, (matrices,), chosen.contiguous(), pairs, starts, totals, count, PAIRS=at_once, num_warps=warps
    )
    return Grouping(pairs, starts, chosen.shape[1])


def combine(
    gpu: Gpu, x: Tensor, choices: Choices, held: range, shared: Tensor | None, shared_gate: Tensor | None, out: Tensor
) -> None:
    tokens, width = out.shape
    strides = [0 if operand is None else operand.stride(0) for operand in (x, shared, shared_gate)]
    gpu.launch(
        _combine_experts, (tokens, ceil_div(width, _COLUMNS)),
        x, shared, shared_gate, *choices, out, held.start, held.stop, width, *strides,
        TOP_K=choices.experts.shape[1], COLUMNS=_COLUMNS, maxnreg=128,  # left to itself, ptxas takes 46 and spills
    )  # fmt: skip


@triton.jit(do_not_specialize=["live", "has_live", "top_groups", "top_k"])
def _route(
    logits: tl.tensor, bias: tl.tensor, scales: tl.tensor, live: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    logits_stride: tl.tensor, has_live: tl.tensor, groups: tl.tensor, group_size: tl.tensor, top_groups: tl.tensor,
    top_k: tl.tensor, scale: tl.tensor,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each token, which holds its experts as [group, place in the group]."""
    token = tl.program_id(0).to(tl.int64)
    group, place = tl.arange(0, GROUPS)[:, None], tl.arange(0, GROUP_SIZE)[None, :]
    expert = group * group_size + place
    exists = (group < groups) & (place < group_size)
    values = tl.load(logits + token * logits_stride + expert, exists, other=-_INFINITY)
    if SCORING == "SOFTMAX":
        powers = tl.exp(values - tl.max(values))
        scores = powers / tl.sum(powers)
    else:
        tl.static_assert(SCORING == "SIGMOID")
        scores = tl.sigmoid(values)

    ranking = scores if bias is None else scores + tl.load(bias + expert, exists, other=0.0)
    ranking = tl.where(ranking != ranking, _INFINITY, ranking)  # NaN ranks first, as in torch
    ranking = tl.where(exists, ranking, -_INFINITY)
    if GROUPS > 1:
        ranking = tl.where(_is_top_group(ranking, top_groups)[:, None], ranking, -_INFINITY)

    choice = tl.arange(0, CHOICES)
    chosen, chosen_scores = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    is_free = exists
    for turn in range(top_k):
        best = tl.max(tl.where(is_free, ranking, -_INFINITY))
        winner = tl.min(tl.where(is_free & (ranking == best), expert, GROUPS * GROUP_SIZE))
        is_winner = is_free & (expert == winner)
        chosen = tl.where(choice == turn, winner, chosen)
        chosen_scores = tl.where(choice == turn, tl.sum(tl.where(is_winner, scores, 0.0)), chosen_scores)
        is_free &= ~is_winner
    if NORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    if scales is not None:
        chosen_scores *= tl.load(scales + chosen)

    is_live = tl.load(live + token, has_live != 0, other=1) != 0
    tl.store(experts + token * top_k + choice, tl.where(is_live, chosen, -1), choice < top_k)
    tl.store(weights + token * top_k + choice, chosen_scores * scale, choice < top_k)


@triton.jit
def _is_top_group(ranking: tl.tensor, top_groups: tl.tensor) -> tl.tensor:
    """Whether fewer than `top_groups` groups beat each one, by the sum of their best two experts."""
    group, place = tl.arange(0, ranking.shape[0]), tl.arange(0, ranking.shape[1])[None, :]
    best = tl.max(ranking, 1)
    best_place = tl.min(tl.where(ranking == best[:, None], place, ranking.shape[1]), 1)
    sums = best + tl.max(tl.where(place == best_place[:, None], -_INFINITY, ranking), 1)
    ours, theirs = sums[:, None], sums[None, :]
    is_beaten = (theirs > ours) | ((theirs == ours) & (group[None, :] < group[:, None]))
    return tl.sum(is_beaten.to(tl.int32), 1) < top_groups


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(
    chosen: tl.tensor, pairs: tl.tensor, starts: tl.tensor, totals: tl.tensor, count: tl.tensor, PAIRS: tl.constexpr
) -> None:
    """A stable counting sort in one launch: each matrix's program reads all the choices."""
    matrix, offsets = tl.program_id(0), tl.arange(0, PAIRS)
    earlier, own = tl.zeros((PAIRS,), tl.int32), tl.zeros((PAIRS,), tl.int32)
    for first in range(0, count, PAIRS):
        wanted = tl.load(chosen + first + offsets, first + offsets < count, other=-1)
        earlier += ((wanted >= 0) & (wanted < matrix)).to(tl.int32)
        own += (wanted == matrix).to(tl.int32)
    start, size = tl.sum(earlier), tl.sum(own)
    tl.store(starts + matrix, start)
    tl.store(starts + matrix + 1, start + size, matrix == tl.num_programs(0) - 1)
    if size == 0:
        return
    if totals is not None:
        tl.atomic_add(totals + matrix, size.to(tl.int64), sem="relaxed")
    for first in range(0, count, PAIRS):
        is_own = tl.load(chosen + first + offsets, first + offsets < count, other=-1) == matrix
        tl.store(pairs + start + tl.cumsum(is_own.to(tl.int32)) - 1, first + offsets, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit(do_not_specialize=["first_held", "held_stop"])
def _combine_experts(
    x: tl.tensor, shared: tl.tensor, shared_gate: tl.tensor, experts: tl.tensor, weights: tl.tensor, out: tl.tensor,
    first_held: tl.tensor, held_stop: tl.tensor, width: tl.tensor, x_stride: tl.tensor, shared_stride: tl.tensor,
    gate_stride: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):  # unrolled, so that all the rows are loaded at once
        pair = token * TOP_K + choice
        expert = tl.load(experts + pair)
        is_held = (expert >= first_held) & (expert < held_stop)
        total += load(weights + pair, is_held) * load(x + pair * x_stride + column, inside & is_held)
    if shared is not None:
        values = load(shared + token * shared_stride + column, inside)
        if shared_gate is not None:
            values *= tl.sigmoid(tl.load(shared_gate + token * gate_stride))
        total += values
    store(out + token * width + column, total, inside)
