"""The reference's output: computing it, and naming all that it depends on."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, fields

import numpy as np

from quantserve.engine.ranks import RankCalls, RankControl
from quantserve.models.blocks.experts.faults import TrueReading
from quantserve.plan import Plan

# These only judge the result. Every other option is in the key, so that a new one cannot be forgotten.
_JUDGING_OPTIONS = ("verify", "verify_warn_only", "verify_checks", "max_kl", "max_bits_per_byte")


@dataclass(frozen=True, kw_only=True)
class Truth:
    logprobs: list[np.ndarray]  # of each text
    experts: dict[int, TrueReading]  # by layer
    residuals: dict[int, np.ndarray] = field(default_factory=dict)  # of the first text; they only locate a fault


def compute_truth(plan: Plan, ranks: RankControl, texts: list[list[int]]) -> Truth:
    residuals: dict[int, np.ndarray] = {}
    experts: dict[int, TrueReading] = {}
    hidden = None
    for stage in range(plan.pipeline):
        (part,) = filter(None, ranks.call(RankCalls.reference, stage, texts, hidden))
        hidden = part.hidden
        residuals |= part.residuals
        experts |= part.experts
    return Truth(logprobs=part.logprobs, experts=experts, residuals=residuals)


def truth_key(plan: Plan, ranks: RankControl, texts: list[list[int]]) -> str | None:
    """Equal only where `compute_truth` would give the same. None if that cannot be told."""
    stamps = ranks.call(RankCalls.stamp)
    if None in stamps:
        return None
    names = [each.name for each in fields(plan.options) if each.name not in _JUDGING_OPTIONS]
    options = {name: getattr(plan.options, name) for name in names}
    checkpoint = plan.checkpoint
    digest = hashlib.sha256(repr((checkpoint.fingerprint, stamps, options, plan.max_model_len, texts)).encode())
    for name, info in sorted(checkpoint.tensors.items()):  # an index may point to another copy of a tensor
        digest.update(repr((name, info.file, info.offset)).encode())
    return digest.hexdigest()
