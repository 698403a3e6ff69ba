"""Probe every router and every expert, most of which a short text never reaches."""

from __future__ import annotations

from collections.abc import Mapping

from quantserve.engine.ranks import RankCalls, RankControl
from quantserve.models.blocks.experts.faults import TrueReading, expert_errors, find_fault
from quantserve.replica.verification.report import Finding


def check_experts(ranks: RankControl, truths: Mapping[int, TrueReading]) -> Finding:
    """`truths` is by layer. No step may be in flight."""
    by_rank = ranks.call(RankCalls.probe_experts, {layer: truth.input_scale for layer, truth in truths.items()})
    readings = {layer: {rank: own[layer] for rank, own in enumerate(by_rank) if layer in own} for layer in truths}
    faults = {layer: fault for layer, truth in truths.items() if (fault := find_fault(truth, readings[layer]))}
    if faults:
        first = min(faults)
        others = f" {len(faults)} of {len(truths)} layers have a fault." if len(faults) > 1 else ""
        return Finding("experts", "failed", f"In layer {first}, {faults[first]}{others}")
    errors = [error for layer, truth in truths.items() for error in expert_errors(truth, readings[layer])]
    detail = (
        f"The routers agree with the reference, and all {len(errors):,} experts are within {max(errors):.1%} of it."
    )
    return Finding("experts", "passed", detail, float(max(errors)))
