"""What `inspect` finds, as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from quantserve.formats.stored import StoredWeight
from quantserve.models.describe.model import ModelSpec
from quantserve.plan.capacity import fit_capacity
from quantserve.plan.memory import Fit, cache_costs, kv_bytes_per_token, wanted_by
from quantserve.plan.plan import Plan

_SUMMARY_BYTES = 4000  # Kubernetes cuts a termination message at 4096


def bits_per_weight(weights: Collection[StoredWeight]) -> float:
    count = sum(math.prod(weight.shape) for weight in weights)
    return round(sum(math.prod(weight.shape) * weight.bits_per_weight for weight in weights) / max(count, 1), 2)


def kv_bytes_past_window(plan: Plan, spec: ModelSpec) -> int:
    """What a token still takes once it has left every window that is shorter than the context."""
    sliding = [size for kind, size in spec.cache_elements.items() if kind.window and kind.window < plan.max_model_len]
    return kv_bytes_per_token(plan, spec) - sum(sliding) * plan.cache_value_bytes


def full_report(plan: Plan, fit: Fit | None) -> dict[str, Any]:
    ranks = [
        {
            "layers": list(rank.layers),
            "weight_bytes": rank.weight_bytes,
            "kv_bytes_per_token": kv_bytes_per_token(plan, rank.spec),
            "kv_bytes_past_window": kv_bytes_past_window(plan, rank.spec),
        }
        for rank in plan.ranks
    ]
    report = {
        **_findings(plan),
        "architecture": plan.architecture,
        "parameters": plan.parameters,
        "active_parameters": plan.active_parameters,
        "bits_per_weight": bits_per_weight(plan.weights.values()),
        "plan": {"tensor": plan.tensor, "pipeline": plan.pipeline, "ranks": ranks},
        "adapters": {name: {"rank": each.rank, "modules": len(each.changes)} for name, each in plan.adapters.items()},
        "modules": {module: weight.format for module, weight in plan.weights.items()},
    }
    if fit:
        report["fit"] = {"fits": fit.fits, "cache_tokens": fit.cache_tokens, "smallest_layout": _layout(fit)}
    return report


def short_report(plan: Plan, fit: Fit | None, tokenizer_commit: str | None) -> str:
    """For the operator, which reads it from the inspect Job's termination message."""
    report = {
        **_findings(plan),
        "commits": {"model": _commit(plan), "tokenizer": tokenizer_commit, "draft": _commit(plan.draft)},
        "tensor": plan.tensor,
        "pipeline": plan.pipeline,
        "smallest_layout": _layout(fit),
        "weight_bytes": max((rank.weight_bytes for rank in plan.ranks), default=0) + plan.adapter_bytes,
        "cache_bytes": _cpu_cache_bytes(plan),
        "download_bytes": _download_bytes(plan) + _download_bytes(plan.draft),
    }
    problems, warnings = report["problems"], report["warnings"]
    for finding in problems + warnings:
        finding["message"] = finding["message"].encode("ascii", "backslashreplace").decode()[:600]
    report["formats"] = dict(list(report["formats"].items())[:16])
    while len(text := json.dumps(report)) > _SUMMARY_BYTES:
        (warnings or problems).pop()
    return text


def _cpu_cache_bytes(plan: Plan) -> int:
    """What the largest rank takes where memory is no limit. A GPU's cache is not in the pod's memory."""
    if plan.options.device != "cpu" or not plan.ranks:
        return 0
    costs = cache_costs(plan, plan.ranks)
    capacity = fit_capacity(wanted_by(plan, costs), costs, [2**60] * len(costs), plan.options)
    return max(rank.of(capacity.cache, capacity.max_requests) for rank in costs)


def _download_bytes(plan: Plan | None) -> int:
    if plan is None or plan.opened is None or plan.opened.commit is None:
        return 0
    return sum(tensor.nbytes for tensor in plan.opened.tensors.values())


def _findings(plan: Plan) -> dict[str, Any]:
    return {
        "ok": not plan.problems,
        "problems": [asdict(problem) for problem in plan.problems],
        "warnings": [asdict(warning) for warning in plan.warnings],
        "formats": plan.formats,
    }


def _layout(fit: Fit | None) -> dict[str, int] | None:
    return dict(zip(("tensor", "pipeline"), fit.smallest_layout, strict=True)) if fit and fit.smallest_layout else None


def _commit(plan: Plan | None) -> str | None:
    """Of what MODEL names."""
    if plan and plan.default_adapter in plan.adapters:
        return plan.adapters[plan.default_adapter].checkpoint.commit
    return plan.opened.commit if plan and plan.opened else None
