"""Bring a plan's weights to this machine."""

from __future__ import annotations

import logging
from collections.abc import Collection

from quantserve.checkpoint import fetch_checkpoint
from quantserve.errors import CheckpointError, Problem
from quantserve.models.describe.tensors import Matrices, Matrix, Vector, views
from quantserve.plan.adapters import about_adapter
from quantserve.plan.plan import Plan

log = logging.getLogger(__name__)


def fetch_weights(plan: Plan, ranks: Collection[int] | None = None) -> None:
    """Download the planned commits, the draft's and the adapters' too, and point the plan at this machine's files.

    With `ranks`, only the files of their stages are downloaded. The plan may have been made on another machine.
    Raises CheckpointError if it has problems, or if the files here are damaged or are not the planned ones.
    New warnings are logged, and added to the plan's.
    """
    plan.raise_problems()
    only = None if ranks is None else _files_of_stages(plan, ranks)
    _warn(plan, fetch_checkpoint(plan.checkpoint, only))
    for name, adapter in plan.adapters.items():
        try:
            _warn(plan, about_adapter(name, fetch_checkpoint(adapter.checkpoint)))
        except CheckpointError as error:
            raise CheckpointError(about_adapter(name, error.problems)) from None
    last = len(plan.ranks) - 1  # the one that drafts
    if plan.draft is None or (ranks is not None and last not in ranks):
        return
    try:
        warnings = fetch_checkpoint(plan.draft.checkpoint)
    except CheckpointError as error:
        raise CheckpointError(_about_draft(plan.draft, error.problems)) from None
    _warn(plan, _about_draft(plan.draft, warnings))


def _files_of_stages(plan: Plan, ranks: Collection[int]) -> set[str]:
    """Of whole stages, since one rank of each computes its reference unsharded."""
    names: set[str] = set()
    for layers in {plan.ranks[rank].layers for rank in ranks}:
        for view in views(plan.model.stage(layers)):
            names |= _tensors_of(view)
    return {plan.checkpoint.tensors[name].file for name in names}


def _tensors_of(view: Matrix | Matrices | Vector) -> set[str]:
    if isinstance(view, Vector):
        return {view.name}
    if isinstance(view, Matrices):
        return {name for matrix in view.whole for part in views(matrix) for name in _tensors_of(part)}
    return set(view.stored.tensors)


def _warn(plan: Plan, warnings: list[Problem]) -> None:
    for warning in warnings:
        if warning not in plan.warnings:
            log.warning("%s", warning.message)
            plan.warnings.append(warning)


def _about_draft(draft: Plan, problems: list[Problem]) -> list[Problem]:
    return [Problem(each.code, f"The draft model {draft.options.model}: {each.message}") for each in problems]
