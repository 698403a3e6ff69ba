"""Routing and the grouped matmul, plainly."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve_kernels.grouped import Choices, Grouping, Member
from quantserve_kernels.routing import Routing, Scoring


@dataclass(frozen=True)
class DenseGroup:
    shape: tuple[int, int]
    members: list[Member[Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(member.weight.nbytes for member in self.members)


def route(logits: Tensor, routing: Routing, bias: Tensor | None, live: Tensor | None, scales: Tensor | None) -> Choices:
    scores = logits.softmax(1) if routing.scoring is Scoring.SOFTMAX else logits.sigmoid()
    ranking = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        by_group = ranking.unflatten(1, (routing.groups, -1))
        best_groups = _best(by_group.topk(2).values.sum(2), routing.top_groups)
        kept = torch.zeros_like(by_group[:, :, 0], dtype=torch.bool).scatter_(1, best_groups, True)
        ranking = by_group.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    experts = _best(ranking, routing.top_k)
    weights = scores.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if scales is not None:
        weights = weights * scales[experts]
    if live is not None:
        experts = experts.masked_fill(live[:, None] == 0, -1)
    return Choices(experts.int().contiguous(), weights * routing.scale)


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def group_choices(chosen: Tensor, matrices: int, totals: Tensor | None) -> Grouping:
    ordered, pairs = chosen.flatten().remainder(matrices + 1).sort(stable=True)  # -1 goes last
    starts = torch.searchsorted(ordered, torch.arange(matrices + 1, device=chosen.device, dtype=torch.int32))
    if totals is not None:
        totals += starts.diff()
    return Grouping(pairs.int(), starts.int(), chosen.shape[1])


def grouped_linear(x: Tensor, group: DenseGroup, grouping: Grouping) -> Tensor:
    out = torch.zeros(len(grouping.pairs), group.shape[0], device=x.device)
    starts = grouping.starts.tolist()
    for member in group.members:
        pairs = grouping.pairs[starts[member.index] : starts[member.index + 1]].long()
        if len(pairs):
            inputs = x[pairs if len(x) == len(out) else pairs // grouping.top_k]
            outputs = slice(member.first_output, member.first_output + len(member.weight))
            out[pairs, outputs] = F.linear(inputs.float(), member.weight.float(), member.bias)
    return out


def combine(x: Tensor, choices: Choices, held: range, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    is_held = (choices.experts >= held.start) & (choices.experts < held.stop)
    terms = x.float().unflatten(0, choices.experts.shape) * choices.weights[:, :, None]
    total = torch.where(is_held[:, :, None], terms, 0).sum(1)
    if shared is None:
        return total
    return total + (shared if shared_gate is None else shared * shared_gate.sigmoid())
