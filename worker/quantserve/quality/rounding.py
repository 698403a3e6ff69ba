"""Round a matrix so that its outputs change least: GPTQ's error feedback, with a search for each group's scale."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from quantserve.models.reference_weights import matmul
from quantserve.quality.schemes import Scheme
from quantserve_kernels.weight import Codes, QuantWeight, standard_table

_DAMPING = 0.01  # of the Hessian's mean diagonal, as in GPTQ
_PRIOR_TOKENS = 1.5  # with so many tokens for each input, correlations count half
_BLOCK = 128  # inputs whose errors are fed back at once, where a whole row shares a scale
_ROWS_AT_ONCE = 4096
_LARGEST_E4M3 = 448
_SMALLEST_SCALE = 1e-30
# The search maps a group's largest weight to each of these multiples of the largest code. Above 1, it is clipped.
_STRETCHES = (0.88, 0.92, 0.96, 1.0, 1.03, 1.06, 1.1, 1.15)


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """The inputs' Hessian, as (I + shares) diag(costs) (I + shares)^T with its rows and columns in `order`."""

    order: Tensor  # in which inputs are rounded. A group's stay together
    shares: Tensor  # [i, j], for i < j: how much of input i's error input j makes up for
    costs: Tensor  # of a squared error in each input, once the later ones have made up for it


def hessian_of(inputs: Tensor) -> Tensor:
    """Few tokens show correlations that are only chance, so those are trusted as far as the tokens warrant."""
    tokens, width = inputs.shape
    columns = inputs.T.contiguous()
    hessian = matmul(columns, columns)
    diagonal = hessian.diagonal().clone()
    hessian *= tokens / (tokens + _PRIOR_TOKENS * width)
    if not diagonal.any():  # an expert that no token chose
        diagonal += 1
    hessian.diagonal().copy_(diagonal + _DAMPING * diagonal.mean())
    return hessian


def plan_feedback(hessian: Tensor, group_size: int | None) -> Feedback:
    """The inputs that matter most go first, while most others are left to make up for them."""
    by_group = hessian.diagonal().view(-1, group_size or len(hessian))
    inside = by_group.argsort(dim=1, descending=True, stable=True)
    groups = by_group.amax(1).argsort(descending=True, stable=True)
    order = (groups[:, None] * by_group.shape[1] + inside[groups]).flatten()
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
    pivots = upper.diagonal().clone()
    return Feedback(order=order, shares=upper.div_(pivots), costs=pivots.square())


def round_with_feedback(weight: Tensor, scheme: Scheme, feedback: Feedback) -> QuantWeight:
    parts = [_round_rows(rows.float(), scheme, feedback) for rows in weight.split(_ROWS_AT_ONCE)]
    return _as_weight(torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts]), scheme)


def round_to_nearest(weight: Tensor, scheme: Scheme) -> QuantWeight:
    """For integers, where nothing is known of the inputs."""
    codes = []
    scales = []
    for rows in weight.split(_ROWS_AT_ONCE // 8):
        groups = rows.float().reshape(-1, scheme.group_size or rows.shape[1]).T
        tried = _scales_to_try(groups, scheme)
        errors = [(_nearest(groups / scale, scheme) * scale - groups).square_().sum(0) for scale in tried]
        best = tried.gather(0, torch.stack(errors).argmin(0, keepdim=True))
        codes.append(_to_codes(_nearest(groups / best, scheme), scheme).T.reshape(rows.shape))
        scales.append(best.view(len(rows), -1))
    return _as_weight(torch.cat(codes), torch.cat(scales), scheme)


def _round_rows(weight: Tensor, scheme: Scheme, feedback: Feedback) -> tuple[Tensor, Tensor]:
    values = weight.T[feedback.order]  # [inputs, rows], so that each step reads consecutive memory
    errors = torch.empty_like(values)
    levels = torch.empty_like(values)
    size = scheme.group_size or _BLOCK
    scales = values.new_empty(len(values) // size if scheme.group_size else 1, len(weight))
    row_scales = None if scheme.group_size else _scales_to_try(values, scheme)
    for start in range(0, len(values), size):
        block = slice(start, start + size)
        targets = values[block].addmm(feedback.shares[:start, block].T, errors[:start])
        tried = _scales_to_try(targets, scheme) if row_scales is None else row_scales
        levels[block], scale = _round_block(values[block], targets, tried, scheme, feedback, block)
        errors[block] = values[block] - levels[block] * scale
        scales[feedback.order[start] // size if scheme.group_size else 0] = scale
    return _to_codes(levels, scheme)[feedback.order.argsort()].T, scales.T


def _round_block(
    values: Tensor, targets: Tensor, scales: Tensor, scheme: Scheme, feedback: Feedback, block: slice
) -> tuple[Tensor, Tensor]:
    """Rounds it under all the `scales` [tries, rows] at once. Each row keeps the try that costs least."""
    shares = feedback.shares[block, block].T.contiguous()
    levels = values.new_empty(len(values), *scales.shape)
    errors = torch.empty_like(levels)
    cost = torch.zeros_like(scales)
    for index, price in enumerate(feedback.costs[block].tolist()):
        target = (shares[index, :index] @ errors[:index].flatten(1)).view_as(scales).add_(targets[index])
        levels[index] = _nearest(target / scales, scheme)
        rounded = levels[index] * scales
        torch.sub(values[index], rounded, out=errors[index])
        cost.add_(target.sub_(rounded).square_(), alpha=price)
    best = cost.argmin(0, keepdim=True)
    return levels.gather(1, best.expand(len(values), 1, -1))[:, 0], scales.gather(0, best)[0]


def _scales_to_try(values: Tensor, scheme: Scheme) -> Tensor:
    """[tries, groups], from [a group's inputs, groups]. Each is exact in the type that it is stored in."""
    largest = values.abs().amax(0, keepdim=True).clamp_(min=_SMALLEST_SCALE)
    if scheme.group_size is None:
        return largest / (_LARGEST_E4M3 if scheme.is_float else 2 ** (scheme.bits - 1) - 1)
    # The sign gives the largest weight the lowest code, which has no opposite.
    extreme = torch.where(values.amax(0) + values.amin(0) > 0, -largest, largest)
    narrowing = 2 ** ((4 - scheme.bits) / 2)  # the finer the steps, the less clipping can pay
    stretches = 1 + (values.new_tensor(_STRETCHES)[:, None] - 1) * narrowing
    return (extreme / (2 ** (scheme.bits - 1) * stretches)).bfloat16().float()


def _nearest(scaled: Tensor, scheme: Scheme) -> Tensor:
    """It may overwrite `scaled`."""
    if scheme.is_float:
        return scaled.clamp_(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn).float()
    return scaled.round_().clamp_(-(2 ** (scheme.bits - 1)), 2 ** (scheme.bits - 1) - 1)


def _to_codes(levels: Tensor, scheme: Scheme) -> Tensor:
    if scheme.is_float:
        return levels.to(torch.float8_e4m3fn).view(torch.uint8)
    return (levels + 2 ** (scheme.bits - 1)).to(torch.uint8)


def _as_weight(codes: Tensor, scales: Tensor, scheme: Scheme) -> QuantWeight:
    kind = Codes.E4M3 if scheme.is_float else Codes.INTEGER
    return QuantWeight(
        codes=codes.contiguous(),
        bits=scheme.bits,
        kind=kind,
        table=standard_table(kind, scheme.bits).to(codes.device),
        scales=scales.bfloat16() if scheme.group_size else scales,
        group_size=scheme.group_size or codes.shape[1],
    )
